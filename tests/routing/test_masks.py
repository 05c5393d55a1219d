"""Padding changes nothing: each routing gives what it gives on the same input without it."""

import keras
import numpy as np
import pytest
from helpers import assert_close, normal, randomize

from keras_capsules import layers, ops, routing

COUNTS = (4, 7)
MASK = np.arange(7) < np.array(COUNTS)[:, None]
VECTOR = {
    "dynamic": lambda: routing.Dynamic(),
    "leaky": lambda: routing.Dynamic(leaky=True),
    "sharp": lambda: routing.Dynamic(sharpness=2, anneal=False),
    "inverted": lambda: routing.InvertedAttention(),
}
MATRIX = {
    "em": lambda: routing.EM(),
    "published em": lambda: routing.EM(normalize_cost=False),
    "variational": lambda: routing.VariationalBayes(),
}
ONES, ZEROS = np.ones(16, "float32"), np.zeros(3, "float32")
FUNCTIONS = {
    "dynamic": lambda v, a, **k: ops.dynamic_routing(v, return_couplings=True, **k),
    "attention": lambda v, a, **k: ops.self_attention_routing(v, return_couplings=True, **k),
    "inverted": lambda v, a, **k: ops.inverted_attention_routing(v, ONES, ONES, **k),
    "em": lambda v, a, **k: ops.em_routing(v, a, ZEROS, ZEROS, return_assignments=True, **k),
    "variational": lambda v, a, **k: ops.variational_bayes_routing(v, a, **k),
}
ACTIVE = 1 / (1 + np.exp(normal(2, 7, seed=3)))


def padded(x):
    return np.where(MASK.reshape(2, 7, *[1] * (x.ndim - 2)), x, np.float32(np.nan))


def assert_ignores_padding(route, *arrays):
    tensor = keras.ops.convert_to_tensor
    together = keras.tree.flatten(route(*(tensor(padded(x)) for x in arrays), mask=tensor(MASK)))
    for row, count in enumerate(COUNTS):
        alone = keras.tree.flatten(route(*(tensor(x[row : row + 1, :count]) for x in arrays)))
        for actual, expected in zip(together, alone, strict=True):
            actual, expected = (keras.ops.convert_to_numpy(x) for x in (actual, expected))
            gaps = [(0, a - b) for a, b in zip(actual.shape[1:], expected.shape[1:], strict=True)]
            assert_close(actual[row], np.pad(expected[0], gaps), 5e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_ignore_padding(name):
    assert_ignores_padding(FUNCTIONS[name], 0.3 * normal(2, 7, 3, 16), ACTIVE)


@pytest.mark.parametrize("method", ["__call__", "couplings"])
@pytest.mark.parametrize("name", [*VECTOR, *MATRIX])
def test_the_routings_ignore_padding(name, method):
    route, arrays = (
        (VECTOR | MATRIX)[name](),
        [0.3 * normal(2, 7, 3, 16), *[ACTIVE] * (name in MATRIX)],
    )
    route(*arrays)
    assert_ignores_padding(getattr(route, method), *arrays)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("name", [*VECTOR, "attention", "prior"])
def test_a_layer_ignores_padding(name, algorithm, training):
    others = {
        "attention": routing.SelfAttention,
        "prior": lambda: routing.Dynamic(learn_prior=True),
    }
    layer = layers.SharedCapsule(
        3, 5, num_shared_matrices=1, routing=(VECTOR | others)[name](), algorithm=algorithm
    )
    layer(keras.Input((None, 6)))
    randomize(layer)
    assert_ignores_padding(lambda x, **k: layer(x, training=training, **k), normal(2, 7, 6))


@pytest.mark.parametrize("name", MATRIX)
def test_the_fast_forms_for_matrix_capsules_ignore_padding(name):
    route, kernel = MATRIX[name](), keras.ops.convert_to_tensor(0.3 * normal(7, 3, 4, 4))
    route(normal(2, 7, 3, 16), ACTIVE)

    def fast(children, activations, mask=None):
        matrices = kernel[: children.shape[1]]
        return route.fast_call(
            routing.Votes(children=children, kernel=matrices, activations=activations, mask=mask)
        )

    assert_ignores_padding(fast, normal(2, 7, 16), ACTIVE)


def test_a_layer_that_takes_no_mask_says_so():
    with pytest.raises(ValueError, match="ConvCapsule takes no `mask`"):
        layers.ConvCapsule(2, 3, 2).couplings(normal(2, 7, 2, 4), mask=MASK)
