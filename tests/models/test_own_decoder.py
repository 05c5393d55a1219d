"""A decoder of the user's own."""

import keras
import numpy as np
import pytest
from helpers import assert_close, least_model, needs_tensorflow, numpy, separable, tiny_model

import keras_capsules as kc

SHAPE = (34, 6, 1)  # longer than the dense decoder reconstructs


def class_blind(shape=SHAPE):
    poses = keras.Input((4, 6))
    x = keras.layers.BatchNormalization(name="norm")(keras.ops.sum(poses, axis=1))
    x = keras.layers.Dense(int(np.prod(shape)), "sigmoid", name="pixels")(x)
    return keras.Model(poses, keras.layers.Reshape(shape)(x))


def classifier(decoder, weight=0.01):
    return least_model("stm", SHAPE, decoder=decoder, reconstruction_weight=weight)


def test_it_gives_the_loss_learns_and_is_saved(tmp_path):
    model, (x, y) = classifier(class_blind()), separable(8, SHAPE, 4)
    model.compile()
    before = model.decoder.get_weights()
    model.fit(x, y, batch_size=8, verbose=0)
    assert all((a != b).any() for a, b in zip(before, model.decoder.get_weights(), strict=True))

    kept = model.poses(x) * np.eye(4, dtype="float32")[y][:, :, None]
    error = np.square(numpy(model.decoder(kept)) - x / 255).sum() / len(x)
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert logs["reconstruction_loss"] == pytest.approx(0.01 * error, rel=1e-4)

    model.save(tmp_path / "m.keras")
    assert_close(kc.load_model(tmp_path / "m.keras").reconstruct(x), model.reconstruct(x))


@needs_tensorflow
def test_an_export_leaves_it_out(tmp_path):
    import tensorflow as tf

    kc.export_saved_model(classifier(class_blind()), tmp_path / "saved", verbose=False)
    stored = tf.train.list_variables(str(tmp_path / "saved/variables/variables"))
    assert [6, 34 * 6] not in [shape for _, shape in stored]
    assert [3, 3, 1, 8] in [shape for _, shape in stored]


def test_a_network_with_an_own_squash_is_saved(tmp_path):
    def unit(x):
        return keras.ops.tanh(x) / 3

    model, x = tiny_model("stm", activation=unit), separable(2, (20, 19, 3), 4)[0]
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", custom_objects={"unit": unit})
    assert loaded.activation is unit
    assert_close(loaded(x), numpy(model(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: classifier(class_blind((6, 34, 1))), r"but gives \(None, 6, 34, 1\)"),
        (lambda: classifier(class_blind(), weight=0), "above 0"),
        (lambda: classifier(class_blind), "a Keras model or layer"),
    ],
)
def test_one_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
