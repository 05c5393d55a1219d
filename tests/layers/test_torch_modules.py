"""The layers inside a user's `torch.nn.Module`."""

import keras
import pytest

from keras_capsules import layers

pytestmark = pytest.mark.skipif(keras.config.backend() != "torch", reason="needs PyTorch")


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: keras.Sequential([layer])])
def test_the_sharpness_rises_in_training_mode_and_only_there(wrap):
    import torch

    layer, x = layers.DenseCapsule(3, 4, sharpness=2.0), torch.ones(2, 6, 5)
    (inner := wrap(layer))(x)
    module = torch.nn.Sequential(inner)

    def steps_after(call):
        call(x)
        return int(layer.routing.steps.numpy()[0])

    assert steps_after(inner) == 0
    assert steps_after(module) == 1
    assert steps_after(module.eval()) == 1
    assert steps_after(module.train()) == 2
    assert steps_after(inner) == 2
