"""Keras's habits give Keras's meaning, and a wrong argument to `fit` gets a clear error."""

import keras
import numpy as np
import pytest
from helpers import compute, least_model, needs_tensorflow, numpy, separable, tiny_model
from sklearn import metrics as scikit

import keras_capsules as kc
from keras_capsules.models import for_any_labels

SHAPE = (5, 4, 1)
X, Y = separable(48, SHAPE, 3)


def compiled(classes=3, **options):
    model = least_model("vector", SHAPE, classes)
    model.compile(**options)
    return model


@pytest.mark.parametrize("one_hot", [False, True])
def test_binary_metrics_of_two_classes_are_those_of_class_1(one_hot):
    rng, m = np.random.default_rng(0), keras.metrics
    labels, scores = (rng.random(200) < 0.3).astype(int), rng.uniform(0, 0.6, (200, 2)).astype("f")
    scores[:, 1] += 0.2 * labels
    best, share = scores.argmax(axis=1), scores[:, 1] / scores.sum(axis=1)
    for metric, expected in [
        (m.Precision(), scikit.precision_score(labels, best)),
        (m.Recall(), scikit.recall_score(labels, best)),
        (m.AUC(5000), scikit.roc_auc_score(labels, share)),
        (m.AUC(5000, from_logits=True), scikit.roc_auc_score(labels, np.diff(scores)[:, 0])),
        (m.FalseNegatives(), (labels > best).sum()),
        (m.BinaryAccuracy(), (labels == best).mean()),
        (m.Recall(class_id=0), scikit.recall_score(labels == 0, scores[:, 0] > 0.5)),
    ]:
        found = for_any_labels(metric, False)(np.eye(2)[labels] if one_hot else labels, scores)
        assert float(found) == pytest.approx(expected, abs=1e-3), metric.name


def test_two_labels_of_a_multi_label_model_stay_pooled():
    model = least_model("vector", SHAPE, 2, multi_label=True)
    model.compile(metrics=[keras.metrics.TruePositives(1e-9, name="hits")])
    assert model.test_on_batch(X[:4], np.ones((4, 2)), return_dict=True)["hits"] == 8


class Batches(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return X[:8], Y[:8] + 3 * (index == 2)


@needs_tensorflow
@pytest.mark.parametrize("form", ["dataset", "PyDataset", "generator", "batch"])
def test_a_label_out_of_range_is_refused_under_xla_too(form):
    import tensorflow as tf

    model = compiled(jit_compile=True)
    given = {
        "dataset": tf.data.Dataset.from_tensor_slices((X, Y + 1)).batch(16),
        "PyDataset": Batches(),
        "generator": (Batches()[k] for k in range(3)),
    }
    with pytest.raises(Exception, match="Labels must be whole numbers from 0 to 2"):
        model.train_on_batch(X, Y - 1) if form == "batch" else model.fit(given[form], shuffle=False)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@needs_tensorflow
@pytest.mark.parametrize("name", kc.losses.__all__)
def test_in_any_other_model_it_gives_a_loss_of_nan(name):
    import tensorflow as tf

    loss = tf.function(getattr(kc.losses, name)(), jit_compile=True)
    assert np.isnan(loss(tf.constant([1, 3]), tf.fill((2, 3), 0.5)))


@pytest.mark.eager
@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        lambda: keras.callbacks.ReduceLROnPlateau("loss"),
    ],
)
def test_a_callback_that_sets_the_rate_trains_as_with_plain_adam(callback):
    found = []
    for options in ({"learning_rate": 0.01}, {"optimizer": keras.optimizers.Adam(0.01)}):
        keras.utils.set_random_seed(0)
        model = compiled(**options)
        model.fit(X, Y, epochs=3, shuffle=False, callbacks=[callback()], verbose=0)
        found.append(compute(model, X))
    np.testing.assert_allclose(*found, atol=1e-4)


@needs_tensorflow
@pytest.mark.eager
def test_tensorboard_logs_the_rate_that_applies(tmp_path):
    import tensorflow as tf

    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
    compiled(learning_rate=0.01).fit(X, Y, epochs=2, callbacks=[board], verbose=0)
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.glob("train/events*"))))
    values = (value for event in events for value in event.summary.value)
    rates = [tf.make_ndarray(x.tensor) for x in values if x.tag == "epoch_learning_rate"]
    assert rates == pytest.approx([0.01 * (0.01 + 0.99 * 0.75), 0.01 * 0.01])


@pytest.mark.eager
@pytest.mark.parametrize("labels", [Y, np.eye(3)[Y]], ids=["integer", "one-hot"])
def test_a_validation_split_of_sorted_data_is_refused(labels):
    order, model = np.argsort(Y, kind="stable"), compiled()
    with pytest.raises(ValueError, match=r"`validation_split`.*all 16 samples of class 2.*Shuffle"):
        model.fit(X[order], labels[order], validation_split=0.34)
    with pytest.raises(ValueError, match=r"`validation_split`.*none of the 160 samples of class 0"):
        model.fit(X[order.repeat(10)], labels[order.repeat(10)], validation_split=0.1)
    assert "val_loss" in model.fit(X, labels, validation_split=0.1, verbose=0).history


def test_images_and_labels_may_change_their_form_between_calls():
    model, flat, rows = compiled(), X[..., 0], np.eye(3, dtype=Y.dtype)[Y]
    for method in (model.predict, model.predict_on_batch):
        np.testing.assert_allclose(method(X), method(flat), atol=1e-6)
    losses = [model.evaluate(x, y, verbose=0)[0] for x, y in ((X, Y), (flat, Y), (X, rows))]
    assert losses == pytest.approx([losses[0]] * 3)
    for x, y in ((X, Y), (flat, rows)):
        assert np.isfinite(model.fit(x, y, validation_data=(x, y), verbose=0).history["val_loss"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({name: "3"}, f"`{name}` must")
            for name in (
                "epochs",
                "initial_epoch",
                "batch_size",
                "steps_per_epoch",
                "validation_steps",
                "validation_batch_size",
                "validation_freq",
                "validation_split",
                "shuffle",
                "verbose",
                "callbacks",
                "class_weight",
                "x",
                "y",
                "sample_weight",
            )
        ),
        ({"epochs": 2.5}, "`epochs` must"),
        ({"validation_split": 20}, "from 0 to 1"),
        ({"callbacks": [keras.callbacks.EarlyStopping]}, "callback objects"),
        ({"class_weight": [1, 2, 3]}, "must be a dict"),
        ({"class_weight": {"cat": 2}}, "from class numbers, 0 to 2"),
        ({"class_weight": {3: 2}}, "from class numbers, 0 to 2"),
        ({"x": list(X)}, "numpy.array"),
        ({"x": (X, Y), "y": None}, "samples and the labels apart"),
        ({"x": X.astype(str)}, "must be real numbers"),
        ({"x": None}, "`x` must"),
        ({"y": None}, "no labels"),
        ({"y": Y.tolist()}, "numpy.array"),
        ({"y": Y[1:]}, "48 samples, but `y` holds 47"),
        ({"sample_weight": np.ones((48, 3))}, "one number for each sample"),
        ({"validation_data": X}, "`validation_data`: There are no labels"),
        ({"validation_data": 0.2}, "`validation_data`"),
        ({"validation_data": (X, Y, None, None)}, r"must be \(x, y\)"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        compiled().fit(**{"x": X, "y": Y, **arguments})


@needs_tensorflow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("stem", ["pooled", "residual"])
@pytest.mark.eager
def test_volumes_train_in_half_precision_on_a_cpu(policy, stem):
    model = tiny_model("stm", (9, 9, 9, 1), stem=stem, stem_filters=2, dtype=policy)
    model.compile()
    volumes = np.random.default_rng(0).integers(256, size=(2, 9, 9, 9, 1))
    assert np.isfinite(model.train_on_batch(volumes, np.arange(2))).all()
    assert np.isfinite(numpy(model(volumes))).all()
