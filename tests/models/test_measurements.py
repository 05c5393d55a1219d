"""A model's calibration and value scale hold for its weights, and for samples like its own."""

import keras
import numpy as np
import pytest
from helpers import needs_tensorflow, normal, separable, tiny_model

import keras_capsules as kc

pytestmark = pytest.mark.eager

SHAPE = (8, 7, 1)
X, Y = separable(12, SHAPE, 4)


def small(shape=SHAPE, **options):
    model = tiny_model("stm", shape, routing_iterations=1, reconstruction_weight=0, **options)
    model.compile()
    return model


def plain():
    model = kc.models.plain_cnn(SHAPE, 4, stem_filters=2, head_filters=2)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("make", [small, plain])
def test_new_weights_drop_the_calibration(make, tmp_path):
    model = make()
    model.fit(X, Y, verbose=0)
    model.save_weights(file := tmp_path / "m.weights.h5")
    for change in (
        lambda: model.set_weights(model.get_weights()),
        lambda: model.load_weights(file),
        lambda: model.train_on_batch(X, Y),
        lambda: model.fit(X, Y, verbose=0),
    ):
        kc.evaluation.calibrate(model, X, Y)
        assert model.calibration
        change()
        assert model.calibration is None


def test_class_weight_and_several_labels_need_the_right_model():
    labels = np.eye(4)[Y] + np.eye(4)[(Y + 1) % 4]
    with pytest.raises(ValueError, match="multi_label=True"):
        small().fit(X, labels)
    model = small(multi_label=True)
    for train in (model.fit, model.train_on_batch):
        with pytest.raises(ValueError, match=r"`class_weight`.*`sample_weight`"):
            train(X, labels, class_weight={0: 1, 1: 1, 2: 50, 3: 1})


@pytest.mark.parametrize(
    ("x", "others"),
    [
        (X.astype("f"), [X / 255, X * 16.0, (X - 120.0) / 60]),
        (300 + normal(12, 20, 2), [normal(12, 20, 2), (300 + normal(12, 20, 2)) / 1000]),
        (normal(12, 20, 2), [normal(12, 20, 2) * 10, normal(12, 20, 2) / 10]),
    ],
)
def test_a_trained_model_refuses_samples_on_another_scale(x, others, tmp_path):
    model = small(x.shape[1:])
    model.fit(x, Y, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded, mean = keras.saving.load_model(tmp_path / "m.keras"), x.mean()
    for usual in (x[:1], mean + (x - mean) / 2, mean + (x - mean) * 2, np.full_like(x, mean)):
        assert loaded.poses(usual).shape[:2] == (len(usual), 4)
    for other in others:
        for use in (
            loaded.predict,
            lambda x: loaded.evaluate(x, Y),
            lambda other: model.fit(x, Y, validation_data=(other, Y)),
        ):
            with pytest.raises(ValueError, match=r"trained on values from.*value_scale = None"):
                use(other)


@needs_tensorflow
def test_datasets_are_held_to_the_scale_too():
    import tensorflow as tf

    model = small()
    model.fit(X, Y, verbose=0)
    assert model.predict(X[:1] // 40, verbose=0).shape == (1, 4)  # a dark photo
    batches = tf.data.Dataset.from_tensor_slices(X.astype("f")).batch(5)
    assert model.predict(batches, verbose=0).shape == (12, 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="trained on values from"):
        model.predict(batches.map(lambda x: x / 255), verbose=0)


def test_a_fit_that_is_refused_keeps_the_calibration():
    model = tiny_model("stm", SHAPE)
    model.calibration = (1.0, 0.5)
    with pytest.raises(ValueError, match="compile"):
        model.fit(X, Y, verbose=0)
    assert model.calibration == (1.0, 0.5)
