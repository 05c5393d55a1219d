"""The layers in models that users put together."""

import keras
import numpy as np
import pytest
from helpers import assert_close, normal, numpy, separable

from keras_capsules import layers, losses


def assert_learns(stack, x, y, rate=0.01):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
    model.compile(keras.optimizers.Adam(rate), losses.MarginLoss(), metrics=["accuracy"])
    assert model.fit(x, y, batch_size=16, epochs=12, verbose=0).history["accuracy"][-1] > 0.9


@pytest.mark.parametrize(("rank", "shape"), [(1, (48, 4)), (2, (8, 8, 3)), (3, (4, 4, 6, 2))])
@pytest.mark.slow
def test_stacked_capsules_learn_after_any_convolution(rank, shape):
    x, y = separable(96, (8, 8, 3), 3)
    stack = [
        getattr(keras.layers, f"Conv{rank}D")(8, 2, activation="relu"),
        layers.SAttention(),
        layers.PrimaryCapsule(3, 4, 2),
        layers.ConvCapsule(2, 4, 2, padding="same"),
        layers.DenseCapsule(6, 5),
        layers.SharedCapsule(3, 7, num_shared_matrices=2),
        layers.CapsuleLength(),
    ]
    assert_learns(stack, x.reshape(-1, *shape).astype("float32") / 255, y)


@pytest.mark.slow
def test_matrix_capsules_learn_in_a_sequential_model():
    x, y = separable(96, (5, 6, 8), 3)
    stack = [
        layers.PrimaryMatrixCapsule(4),
        layers.ConvMatrixCapsule(4, 3),
        layers.ClassMatrixCapsule(3),
    ]
    assert_learns(stack, x.astype("float32") / 255, y, 0.05)


# Keras says this as the GRU is added, before the capsule layer asks it for its mask.
gru_warning = pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")


def text_stack():
    return [
        keras.layers.Embedding(10, 6, mask_zero=True),
        keras.layers.GRU(8, return_sequences=True),
        layers.SharedCapsule(3, 5, num_shared_matrices=1),
        layers.CapsuleLength(),
    ]


@gru_warning
def test_text_is_learned():
    y = np.arange(96) % 3
    tokens = 1 + 3 * y[:, None] + np.random.default_rng(0).integers(3, size=(96, 7))
    tokens[::2, 4:] = 0
    assert_learns(text_stack(), tokens.astype("int32"), y)


@gru_warning
def test_one_shared_matrix_takes_any_length_and_ignores_padding(tmp_path):
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *text_stack()])
    model.layers[0].embeddings.assign(3 * normal(10, 6))  # so that the scores are far from zero
    short = model.predict(np.array([[3, 1, 4]]), verbose=0)
    for length in (5, 9, 11):
        padded = np.pad([[3, 1, 4]], [(0, 0), (0, length - 3)])
        assert_close(model.predict(padded, verbose=0), short, 1e-4)
    model.save(tmp_path / "text.keras")
    assert_close(keras.saving.load_model(tmp_path / "text.keras")(padded), short, 1e-4)
    assert not np.allclose(model.predict(np.array([[3, 1, 4, 1, 5]]), verbose=0), short)


@gru_warning
@pytest.mark.filterwarnings(
    "ignore:Layer '(bidirectional|forward|backward).*does not support masking"
)
@pytest.mark.eager
def test_padding_is_ignored_through_a_normalisation():
    embedding, gru, *rest = text_stack()
    stack = [embedding, keras.layers.Bidirectional(gru), layers.CapsuleNormalization(), *rest]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    short = model.predict(np.array([[3, 1, 4]]), verbose=0)
    assert_close(model.predict(np.array([[3, 1, 4, 0, 0, 0]]), verbose=0), short, 1e-4)


def test_masked_children_have_no_effect_and_no_couplings():
    x, mask = normal(2, 5, 4), np.array([[1, 1, 1, 0, 0]] * 2, bool)
    layer = layers.DenseCapsule(3, 6)
    expected = numpy(layer(x, mask=mask))
    x[:, 3:] = np.nan
    assert_close(layer(x, mask=mask), expected)
    assert_close(numpy(layer.couplings(x, mask=mask)).sum(-1), mask)
