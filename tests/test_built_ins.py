"""A built-in part gets nothing that a user's own does not: a copy of its file works the same."""

import inspect
import sys
import types

import keras
import numpy as np
import pytest
from helpers import compute, normal

from keras_capsules import layers, models, routing

ONE_OF_EACH = {"capsule_types": (2, 3, 2)}
NETWORKS = {
    models.CapsNet: {"stem_filters": 2, "primary_types": 2, "sharpness": 1.0},
    models.STMCapsNet: {"stem_filters": 2, "primary_types": 2, "l2_weight": 0.5},
    models.EfficientCapsNet: {"stem_filters": 2, "class_dim": 5},
    models.MatrixCapsNet: {**ONE_OF_EACH, "conv_filters": 2, "routing_iterations": 1},
    models.InvertedCapsNet: {**ONE_OF_EACH, "stem_filters": 2, "routing_iterations": 1},
    models.VariationalCapsNet: {**ONE_OF_EACH, "conv_filters": 2, "routing_iterations": 1},
}


@pytest.fixture
def copied(monkeypatch):
    """The class as its file defines it in a module of the user's, without its registration."""

    def copy(cls):
        module = types.ModuleType("users_own")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(inspect.getsource(inspect.getmodule(cls)).replace("@register\n", ""), vars(module))
        return getattr(module, cls.__name__)

    return copy


@pytest.mark.parametrize("network", NETWORKS, ids=lambda cls: cls.__name__)
def test_a_copied_network_stores_all_of_its_arguments(network, copied):
    arguments = {"stem": "compact", "name": "model", **NETWORKS[network]}
    ours, theirs = (cls((8, 7, 1), 3, **arguments) for cls in (network, copied(network)))
    config = theirs.get_config()
    assert config == ours.get_config()
    assert set(inspect.signature(network.__init__).parameters) - {"self", "kwargs"} <= set(config)
    assert {name: config[name] for name in ("stem", "name")} == {"stem": "compact", "name": "model"}
    rebuilt = type(theirs).from_config(config)
    rebuilt.set_weights(ours.get_weights())
    x = 100 * np.abs(normal(2, 8, 7, 1))
    np.testing.assert_array_equal(compute(rebuilt, x), compute(ours, x))


def test_a_copied_routing_is_told_the_length_of_the_run(copied):
    own = copied(routing.Dynamic)(sharpness=1.0, iterations=1)
    encoder = keras.Sequential(
        [layers.PrimaryCapsule(2, 3, 3), layers.DenseCapsule(2, 4, routing=own)]
    )
    model = models.CapsuleClassifier((4, 5, 1), 2, encoder=encoder, reconstruction_weight=0)
    model.compile(schedule_steps=14)
    assert keras.ops.convert_to_numpy(own.steps).tolist() == [0, 7]
