"""Default settings must learn, whatever the number of classes and the size of the images."""

import keras
import numpy as np
import pytest
from helpers import ROOT, compute, needs_tensorflow, separable, tensorflow_only

import keras_capsules as kc
from keras_capsules import training
from keras_capsules.task import Task

pytestmark = [pytest.mark.slow, pytest.mark.as_installed]


def accuracy_after_fit(model, x, y, steps, batch_size=16):
    model.compile()
    held_out = len(x) // 5
    epochs = -(-steps * batch_size // (len(x) - held_out))
    model.fit(x[held_out:], y[held_out:], batch_size=batch_size, epochs=epochs, verbose=0)
    scores, y = compute(model, x[:held_out]), y[:held_out]
    right = ((scores > 0.5) == y).all(axis=1) if model.multi_label else scores.argmax(axis=1) == y
    return right.mean()


@needs_tensorflow  # these depend on the maths, which the other tests check on each backend
@pytest.mark.parametrize(("classes", "steps", "seed"), [(2, 40, 1), (26, 60, 0), (100, 120, 2)])
def test_any_number_of_classes(classes, steps, seed):
    keras.utils.set_random_seed(seed)
    x, y = separable(max(8 * classes, 101), (4, 6, 3), classes, seed)
    model = (kc.CapsNet if seed == 1 else kc.STMCapsNet)((4, 6, 3), classes, stem="compact")
    assert accuracy_after_fit(model, x, y, steps) > 0.9


@needs_tensorflow
def test_two_classes_with_many_children_do_not_saturate():
    x, y = separable(100, (16, 16, 1), 2)
    assert accuracy_after_fit(kc.STMCapsNet((16, 16, 1), 2, stem="compact"), x, y, 30) > 0.9


@needs_tensorflow
@pytest.mark.eager
@pytest.mark.parametrize(
    ("stem", "classes", "loss"),
    [
        *(("paper", 2, "cross_entropy"), ("paper", 1000, "margin")),
        *(("compact", 100, "cross_entropy"), ("compact", 2, "margin")),
        *(("pooled", 1000, "cross_entropy"), ("pooled", 10, "margin")),
        *(("residual", 10, "cross_entropy"), ("residual", 100, "margin")),
        *(("whitened", 2, "cross_entropy"), ("whitened", 1000, "margin")),
        *(("wide", 1000, "cross_entropy"), ("wide", 2, "margin")),
    ],
)
def test_class_capsules_neither_saturate_nor_vanish_in_the_first_steps(stem, classes, loss):
    """With the commands' rate and loss, and without the L2 term that would hold them down."""
    x = np.load(ROOT / "keras_capsules/data/sample/fashion_mnist.npz")["x_train"][:192]
    x, y = x.reshape(-1, 28, 28, 1), np.random.default_rng(0).integers(classes, size=len(x))
    arguments = {"stem": stem, "stem_filters": 8, "loss": loss, "l2_weight": 0}
    arguments |= {"reconstruction_weight": 0, "primary_types": 4 if classes == 1000 else None}
    recipe, builder = training.resolve_model(training.Recipe(arguments=arguments))
    settings = training.complete_model_settings(recipe, builder, "image", False)
    names = list(map(str, range(classes)))
    model = training.build_model(settings, builder, Task(x.shape[1:], names, (0, 255), False))
    model.fit(x, y, batch_size=16, verbose=0)
    lengths = np.asarray(model(x[:16], training=True))
    assert 0.01 < lengths.mean() < 0.85


@needs_tensorflow
@pytest.mark.parametrize("shape", [(40, 56, 3), (224, 224, 3)])
def test_any_image_size(shape):
    x, y = separable(60, shape, 3)
    model = kc.STMCapsNet(shape, 3, stem="compact")
    assert accuracy_after_fit(model, x, y, 60, batch_size=8) > 0.9
    assert max(model.reconstruct(x[:1]).shape) <= 32


@needs_tensorflow
def test_the_published_capsnet():
    x, y = separable(60, (21, 22, 1), 3)
    assert accuracy_after_fit(kc.CapsNet((21, 22, 1), 3), x, y, 36, batch_size=8) > 0.9


@pytest.mark.parametrize("shape", [(20, 26, 1), tensorflow_only((60, 90, 3))])
def test_matrix_capsules_on_oblong_and_large_images(shape):
    x, y = separable(60, shape, 3)
    model = kc.MatrixCapsNet(shape, 3, conv_filters=8, capsule_types=(4, 4, 4))
    assert accuracy_after_fit(model, x, y, 80, batch_size=8) > 0.9


def test_multi_hot_labels():
    y = np.random.default_rng(0).integers(2, size=(100, 3))
    x = (y[:, None, None, :] * np.full((6, 6, 1), 200)).astype("uint8")
    model = kc.STMCapsNet((6, 6, 3), 3, stem="compact", multi_label=True)
    assert accuracy_after_fit(model, x, y, 80) > 0.9


@needs_tensorflow
def test_the_published_stm_network_does_not_stall_on_real_images():
    """Its 32 types share each matrix, in which they soon cancel each other under Adam alone."""
    sample = np.load(ROOT / "keras_capsules/data/sample/fashion_mnist.npz")
    x, y = sample["x_train"][:2400].reshape(-1, 28, 28, 1), sample["y_train"][:2400]
    model = kc.STMCapsNet((28, 28, 1), 10, stem_filters=32, reconstruction_weight=0)
    assert accuracy_after_fit(model, x, y, 60, batch_size=32) > 0.65
    assert isinstance(model.optimizer, kc.optimizers.ScheduledMuon)
