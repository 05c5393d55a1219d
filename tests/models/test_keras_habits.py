"""What people who know Keras will try."""

import json

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute,
    least_model,
    needs_tensorflow,
    numpy,
    separable,
    tiny_model,
)
from own_code import Weighted
from sklearn import metrics as scikit

import keras_capsules as kc
from keras_capsules import layers, losses

SHAPE = (9, 8, 3)
X, Y = separable(12, SHAPE, 4)


def small(kind="stm", **options):
    return tiny_model(kind, SHAPE, **{"stem": "compact", "routing_iterations": 1, **options})


@pytest.mark.parametrize("labels", [Y, np.eye(4)[Y]], ids=["integer", "one-hot"])
def test_keras_metrics_take_any_labels(labels, tmp_path):
    def label_rank(y_true, y_pred):
        return keras.ops.ones_like(y_pred[:, 0]) * (y_true.shape[-1] == 4)

    model, weights = least_model("vector", SHAPE), np.linspace(0.1, 2, 12)
    f1, top = keras.metrics.F1Score("macro"), keras.metrics.SparseTopKCategoricalAccuracy(2, "top")
    recall = keras.metrics.Recall(top_k=1, name="recall")
    model.compile(
        metrics=["accuracy", f1, top, "AUC", "categorical_accuracy"], weighted_metrics=[recall]
    )
    model.save(tmp_path / "model.keras")
    scores = compute(model, X)
    best = scores.argmax(axis=1)
    auc = keras.metrics.AUC()
    auc.update_state(np.eye(4)[Y], scores)
    expected = {
        "accuracy": scikit.accuracy_score(Y, best),
        "categorical_accuracy": scikit.accuracy_score(Y, best),
        "f1_score": scikit.f1_score(Y, best, average="macro"),
        "top": scikit.top_k_accuracy_score(Y, scores, k=2),
        "AUC": float(auc.result()),
        "recall": scikit.accuracy_score(Y, best, sample_weight=weights),
    }
    with pytest.warns(UserWarning, match="Skipping variable loading"):  # Keras: never trained
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate(X, labels, sample_weight=weights, verbose=0, return_dict=True)
    assert {name: logs[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    model.compile(metrics=[label_rank], run_eagerly=True)  # a user's own gets the labels as given
    assert model.test_on_batch(X, labels, return_dict=True)["label_rank"] == labels.ndim - 1


def wrap_by_calling(model):
    return keras.Sequential([keras.Input(SHAPE), model])


def wrap_by_graph(model):
    return keras.Model(model.input, keras.layers.Identity()(model.output))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # Keras, of the unused decoder
@pytest.mark.parametrize("wrap", [wrap_by_calling, wrap_by_graph])
def test_a_wrapped_model_keeps_l2_and_warns_of_the_rest_in_training(wrap):
    model = small(l2_weight=0.01)
    outer = wrap(model)
    outer.compile("sgd", losses.MarginLoss())
    kernels = [w for layer in model.layers for w in layer.weights if "kernel" in w.name]
    expected = float(losses.MarginLoss()(Y, compute(model, X)))
    expected += 0.01 * sum((numpy(kernel) ** 2).sum() for kernel in kernels)
    assert float(outer.test_on_batch(X, Y)) == pytest.approx(expected, rel=1e-4)
    with pytest.warns(UserWarning, match="inside another model.*reconstruction loss"):
        outer.train_on_batch(X, Y)
    with pytest.warns(UserWarning, match="inside another model.*rising margin"):
        wrap(small("matrix"))(X, training=True)

    model.trainable = False
    for quiet in (outer, wrap(small(reconstruction_weight=0)), small()):
        assert quiet(X, training=True).shape == (12, 4)


def test_clone_model_is_refused_and_the_config_gives_a_copy():
    model = small()
    with pytest.raises(ValueError, match="from_config"):
        keras.models.clone_model(model)
    model.compile()
    with pytest.raises(ValueError, match="pass a function"):
        keras.wrappers.SKLearnClassifier(model).fit(X.reshape(12, -1), Y)
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    assert_close(copy.reconstruct(X), model.reconstruct(X))


@pytest.mark.parametrize("pack", [lambda x: [x], lambda x: {"class_capsules": x}])
def test_a_spread_loss_in_a_list_or_dict_follows_the_schedule(pack):
    model = small("matrix", margin_start=0.6)
    model.compile(loss=pack(losses.SpreadLoss()))
    expected = losses.SpreadLoss(margin=0.6)(Y, compute(model, X))
    assert float(model.compute_loss(X, Y, model(X))) == pytest.approx(float(expected), rel=1e-5)


def test_h5_is_refused_for_a_classifier_and_works_for_layers(tmp_path):
    (file := tmp_path / "model.h5").write_text("an earlier file")
    with pytest.raises(ValueError, match=r'legacy \.h5.*"\.keras"'):
        small().save(file)
    assert file.read_text() == "an earlier file"
    with pytest.raises(ValueError, match=r"legacy \.h5"):
        keras.saving.save_model(small(), file)

    own = keras.Sequential(
        [
            keras.Input(SHAPE),
            layers.PrimaryCapsule(2, 4, (3, 2), kernel_regularizer="l2"),
            layers.ConvCapsule(2, 4, 3, learn_prior=True),
            layers.DenseCapsule(3, 5, routing=Weighted(gain=2.0)),
        ]
    )
    own.save(file)
    assert_close(keras.saving.load_model(file)(X), numpy(own(X)))


def test_a_config_with_numpy_values_is_json():
    model = tiny_model(
        "matrix", np.array([9, 8, 3]).tolist(), np.int64(4), temperature=np.float32(4)
    )
    config = json.loads(json.dumps(model.get_config()))
    assert (config["num_classes"], config["temperature"]) == (4, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda **k: kc.CapsNet((28, 28, 1), 10, **k),
        lambda **k: kc.STMCapsNet((28, 28, 1), 10, **k),
        lambda **k: kc.MatrixCapsNet((28, 28, 1), 10, **k),
        lambda **k: layers.DenseCapsule(10, 16, **k),
        lambda **k: layers.ConvMatrixCapsule(10, 3, **k),
    ],
)
def test_unknown_keywords_get_a_suggestion(make):
    with pytest.raises(ValueError, match=r"no argument `routings`.*`routing_iterations`"):
        make(routings=1)
    with pytest.raises(ValueError, match="no argument `encoder`"):
        make(encoder=None)


def backbone():
    return keras.layers.Conv2D(3, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small(stem=backbone()), "`stem_filters` has no effect"),
        (lambda: small("matrix", stem=backbone()), "`conv_filters` has no effect"),
        (lambda: small(num_shared_matrices=None, per_type=True), "`per_type` has no effect"),
        (lambda: tiny_model("stm", (3, 12, 10)), r"channels-first.*\(12, 10, 3\)"),
        (lambda: own(margin_end=0.5), "`margin_end` have no effect"),
        (lambda: own(decoder_units=[8], reconstruction_weight=0), "`decoder_units`.*no effect"),
    ],
)
def test_suspicious_arguments_warn_but_a_stored_model_does_not(make, message):
    with pytest.warns(UserWarning, match=message):
        model = make()
    assert type(model).from_config(model.get_config()).count_params() == model.count_params()


def own(**options):
    return kc.CapsuleClassifier(SHAPE, 4, encoder=keras.layers.Reshape((4, -1)), **options)


def test_settings_that_the_compiled_parts_ignore_warn():
    with pytest.warns(UserWarning, match="no effect without a SpreadLoss"):
        small("matrix", margin_end=0.5).compile(loss=losses.MarginLoss(), schedule_steps=5)
    with pytest.warns(UserWarning, match="`muon` has no effect"):
        own().compile(muon=True)


@pytest.mark.parametrize("name", ["attention", "per_type", "leaky", "standardize", "flip_average"])
def test_a_word_is_not_taken_for_a_switch(name):
    with pytest.raises(ValueError, match=rf"`{name}` must be true or false.*'no'"):
        small(**{name: "no"})


@pytest.mark.parametrize("shape", [(16, 16, 1), (7, 40, 1), (17, 17, 1)])
def test_the_automatic_stem_takes_small_images(shape):
    model = tiny_model("matrix", shape, routing_iterations=1)
    assert compute(model, separable(2, shape, 2)[0]).shape == (2, 4)
    convolutions = sum(isinstance(layer, keras.layers.Conv2D) for layer in model.layers)
    assert (convolutions == 1) == (shape == (17, 17, 1))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X / 255, Y


def test_generators_get_the_warning_of_the_pixel_range_and_lose_no_batch():
    model = small()
    model.compile(run_eagerly=keras.config.backend() != "jax")
    with pytest.warns(UserWarning, match=r"look like 0\.\.1"):
        model.evaluate(Batches(), verbose=0)
    with pytest.warns(UserWarning, match=r"look like 0\.\.1"):
        scores = model.predict(((X[i : i + 4] / 255,) for i in (0, 4, 8)), verbose=0)
    assert_close(scores, compute(model, X / 255), 1e-4)


@needs_tensorflow
def test_image_data_generator_gets_the_warning_of_the_pixel_range():
    import tensorflow as tf

    flow = tf.keras.preprocessing.image.ImageDataGenerator(rescale=1 / 255).flow(X, Y)
    model = small()
    model.compile(run_eagerly=True)
    with pytest.warns(UserWarning, match=r"look like 0\.\.1"):
        model.fit(flow, verbose=0)
