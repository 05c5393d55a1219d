"""What a run says of its routing."""

import keras
import numpy as np
import pytest
from helpers import numpy, separable, tiny_model
from own_code import Mean

import keras_capsules as kc
from keras_capsules import layers
from keras_capsules.models._inspection import routing_effect

X, Y = separable(40, (20, 19, 3), 4)


@pytest.mark.parametrize(
    ("kind", "options"), [("stm", {"sharpness": 8, "anneal": False}), ("matrix", {})]
)
def test_switched_off_is_the_same_model_with_one_iteration(kind, options):
    model, once = tiny_model(kind, **options), tiny_model(kind, routing_iterations=1)
    once.set_weights(model.get_weights())
    labels, other = numpy(model(X)).argmax(axis=1), numpy(once(X)).argmax(axis=1)
    couplings = model.couplings(X)
    assert (labels != other).any()
    assert routing_effect(model, X, labels) == pytest.approx(
        {
            "samples": 40,
            "accuracy": 1,
            "accuracy_without_routing": (labels == other).mean(),
            "largest_coupling": couplings.max(axis=-1).mean(),
            "uniform_coupling": 0.25,
            "distance_from_uniform": np.abs(couplings - 0.25).sum(axis=-1).mean() / 2,
        },
        abs=1e-5,
    )


def test_known_scores_change_nothing():
    model, (x, y) = tiny_model("stm"), separable(300, X.shape[1:], 4)
    assert routing_effect(model, x, y, numpy(model(x))) == routing_effect(model, x, y)


def test_a_model_with_nothing_to_switch_off_says_nothing():
    encoder = keras.Sequential(
        [layers.PrimaryCapsule(2, 4, 9), layers.DenseCapsule(4, 5, routing=Mean())]
    )
    assert routing_effect(kc.CapsuleClassifier(X.shape[1:], 4, encoder=encoder), X, Y) is None
    assert routing_effect(kc.models.plain_cnn(X.shape[1:], 4, stem_filters=2), X, Y) is None
