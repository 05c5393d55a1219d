"""Runs of a model that the user brings."""

import csv
import dataclasses
import json
import os
import signal

import keras
import numpy as np
import own_code
import pytest
from helpers import assert_close, numpy, save_npz

import keras_capsules as kc
from keras_capsules import data, layers, models, routing, training
from keras_capsules.export._predictor import load_predictor
from keras_capsules.models import _registry
from keras_capsules.task import Task, sample_kind_of
from keras_capsules.training import _scoring

SHAPE, NAMES = (12, 10, 1), ["ant", "bee", "=cow"]
RECIPE = training.Recipe(epochs=3, batch_size=48)  # two steps in an epoch


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return data.load(save_npz(tmp_path_factory.mktemp("data") / "data.npz"))


def history(folder):
    return list(csv.DictReader((folder / "history.csv").read_text().splitlines()))


def seeded(build, **arguments):
    keras.utils.set_random_seed(1)
    return build(SHAPE, 3, **arguments)


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 3:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("build", [own_code.build, own_code.build_plain])
@pytest.mark.eager
def test_a_model_trains_resumes_and_ends_with_the_best_epoch(build, images, tmp_path, request):
    model, whole, broken = seeded(build), tmp_path / "whole", tmp_path / "broken"
    results = training.train(images, whole, model=model, recipe=RECIPE)
    assert (results["settings"]["model"], model.class_names) == ("custom", NAMES)
    scores = numpy(model(images.test.images))
    assert results["test_accuracy"] == pytest.approx(
        np.mean(scores.argmax(1) == images.test.labels)
    )
    for form in ("model.keras", "saved_model"):
        predictor = load_predictor(whole / form)
        assert predictor.class_names == NAMES
        assert_close(predictor.scores(images.test.images), scores, 1e-4)

    request.getfixturevalue("no_export")  # from here on
    with pytest.raises(KeyboardInterrupt, match="Saved at step 3"):
        training.train(images, broken, model=seeded(build), recipe=RECIPE, callbacks=[Interrupt()])
    other = {"width": 5} if build is own_code.build else {"activation": "sigmoid"}
    with pytest.raises(ValueError, match="another network"):
        training.train(images, broken, model=build(SHAPE, 3, **other), resume=True)
    for _ in range(2):  # the second finds the run finished
        fresh = build(SHAPE, 3)
        training.train(images, broken, model=fresh, resume=True)
        assert_close(fresh(images.test.images), scores, 1e-3)
    assert [row["epoch"] for row in history(broken)] == ["1", "2", "3"]


@pytest.mark.eager
@pytest.mark.filterwarnings("ignore:Training collapsed")  # four steps teach it little
def test_a_compiled_model_keeps_its_choices_and_a_callback_can_end_the_run(
    images, tmp_path, no_export
):
    class Enough(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs.update(mine=7)
            self.model.stop_training = epoch == 1

    model = kc.CapsuleClassifier(
        SHAPE, 3, encoder=own_code.encoder(3), pixel_range=(0, 1), reconstruction_weight=0
    )
    model.compile(
        keras.optimizers.RMSprop(), "categorical_crossentropy", metrics=[keras.metrics.F1Score()]
    )
    recipe = dataclasses.replace(RECIPE, epochs=9, learning_rate=0.02)
    results = training.train(images, tmp_path, model=model, recipe=recipe, callbacks=[Enough()])
    assert (results["epochs_run"], type(model.optimizer).__name__) == (2, "RMSprop")
    assert float(model.optimizer.learning_rate) == pytest.approx(0.02)
    best = history(tmp_path)[results["best_epoch"] - 1]
    assert {"mine", "val_f1_score_0", "val_f1_score_2"} <= best.keys()
    scores, labels = numpy(model(images.validation.images / 255)), images.validation.labels
    entropy = keras.losses.sparse_categorical_crossentropy(labels, scores / scores.sum(1)[:, None])
    assert float(best["val_loss"]) == pytest.approx(numpy(entropy).mean(), rel=1e-3)


@own_code.register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.convolutions = [keras.layers.Conv2D(3, 3, 2) for _ in range(2)]
        self.dense = keras.layers.Dense(3)

    def call(self, x):
        return self.dense(
            keras.ops.mean(self.convolutions[1](self.convolutions[0](x / 255)), (1, 2))
        )


def test_a_subclassed_plain_model_runs_and_muon_replaces_the_scheduled_adam(images, tmp_path):
    model = Subclassed()
    model.compile(kc.optimizers.ScheduledAdam(), keras.losses.CategoricalCrossentropy(True))
    training.train(images, tmp_path, model=model, recipe=training.Recipe(epochs=1, muon=True))
    assert model.optimizer.selected == (2,)
    scores = load_predictor(tmp_path / "saved_model").scores(images.test.images)
    assert_close(scores, numpy(model(images.test.images.astype("float32"))), 1e-4)


@pytest.mark.eager
def test_a_registered_model_brings_its_recipe(images, tmp_path, monkeypatch, no_export):
    monkeypatch.setattr(_registry, "_models", dict(_registry._models))
    built_in = ["capsnet", "stm", "matrix", "cnn", "efficient", "inverted", "variational"]
    built_in.append("equivariant")
    defaults = {"arguments": {"width": 3}, "batch_size": 50, "epochs": 1, "learning_rate": 0.03}
    models.register_model("mine", own_code.build, recipe=defaults)
    assert models.model_names() == [*built_in, "deepcaps", "mine"]
    recipe = training.Recipe(model="mine", arguments={"decode": False, "absent_weight": 0.2})
    settings = training.train(images, tmp_path, recipe=recipe)["settings"]
    assert (settings["batch_size"], settings["arguments"]["decode"]) == (50, False)
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert (model.encoder.layers[0].filters, model.decoder) == (3, None)
    assert (model.loss.absent_weight, float(model.optimizer.learning_rate)) == pytest.approx(
        (0.2, 0.03)
    )
    for arguments, message in [
        (("stm", own_code.build), "already"),
        (("my model", own_code.build), "letters, digits"),
        (("other", model), "must be a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.register_model(*arguments)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (name, shape)
        for name in models.model_names()
        for shape in [(20, 19, 3), (40, 2), (9, 8, 7, 1)]
        if name != "equivariant" or len(shape) == 3
    ],
)
def test_every_named_model_builds_with_its_defaults(name, shape):
    recipe, builder = training.resolve_model(training.Recipe(model=name))
    settings = training.complete_model_settings(recipe, builder, sample_kind_of(shape), False)
    model = training.build_model(settings, builder, Task(shape, list("abcd"), (0, 255), False))
    assert (model.input_shape, model.output_shape) == ((None, *shape), (None, 4))
    defaults = builder.recipe_for(sample_kind_of(shape), backbone=False, timed=False)
    assert settings.muon == bool(defaults.pop("muon_rate", None))
    assert training.Recipe(model=name, **defaults).model == name


@pytest.mark.parametrize(
    ("shape", "classes", "stem"),
    [
        ((28, 28, 1), 10, "compact"),
        ((96, 64, 3), 2, "pooled"),
        ((32, 32, 3), 100, "compact"),
        ((28, 28, 1), 10, "paper"),
    ],
)
def test_the_cnn_has_the_same_stem_and_about_as_many_parameters(shape, classes, stem):
    cnn = models.plain_cnn(shape, classes, stem=stem)
    stm = kc.STMCapsNet(shape, classes, stem=stem, reconstruction_weight=0)
    assert cnn.count_params() == pytest.approx(stm.count_params(), rel=0.05)
    stems = [[w.shape for w in m.weights if w.path.startswith("stem")] for m in (cnn, stm)]
    assert stems[0] == stems[1] != []


@pytest.mark.filterwarnings("ignore:.*test samples are also")  # there are only eight pictures
def test_the_cnn_learns_several_labels_with_muon(tmp_path, no_export):
    y = np.random.default_rng(0).integers(2, size=(200, 3))
    noise = np.random.default_rng(1).integers(20, size=(200, 6, 6, 3))
    np.savez(tmp_path / "data.npz", x=(200 * y[:, None, None] + noise).astype("uint8"), y=y)
    arguments = {"stem_filters": 4, "head_filters": 8}
    recipe = training.Recipe(
        model="cnn", arguments=arguments, epochs=2, passes=4, batch_size=16, muon=True
    )
    results = training.train(data.load(tmp_path / "data.npz"), tmp_path / "run", recipe=recipe)
    assert results["test_accuracy"] > 0.9
    assert load_predictor(tmp_path / "run").multi_label
    assert len(keras.saving.load_model(tmp_path / "run/model.keras").optimizer.selected) == 5


def test_a_failed_export_keeps_the_results_and_resuming_tries_it_again(
    images, tmp_path, monkeypatch
):
    def fail(*args, **kwargs):
        raise RuntimeError("no export")

    recipe = training.Recipe(epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr(_scoring, "export_saved_model", fail)
        with pytest.raises(RuntimeError, match="no export"):
            training.train(images, tmp_path, model=own_code.build_plain, recipe=recipe)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["settings"]["model"] == "own_code.py:build_plain"
    assert training.train(images, tmp_path, resume=True)["best_epoch"] == results["best_epoch"]
    assert (tmp_path / "saved_model/saved_model.pb").is_file()


class Unregistered(routing.Routing):
    def call(self, votes):
        return keras.ops.sum(votes, axis=1)


@own_code.register
class Forgetful(routing.Routing):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def call(self, votes):
        return self.gain * keras.ops.sum(votes, axis=1)

    def get_config(self):
        return {"name": self.name}


def around(last, shape=SHAPE, classes=3, **options):
    encoder = keras.Sequential(
        [layers.PrimaryCapsule(2, 4, 5, strides=4), layers.DenseCapsule(classes, 4, routing=last)]
    )
    return kc.CapsuleClassifier(shape, classes, encoder=encoder, reconstruction_weight=0, **options)


def plain(*stack, **compiling):
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), *stack])
    if compiling:
        model.compile(**compiling)
    return model


def softmax():
    return keras.layers.Dense(3, "softmax")


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: around(Unregistered()), {}, "`Unregistered` is not registered.*register_keras"),
        (lambda: around(Forgetful(gain=3.0)), {}, "other answers after it is saved"),
        (
            lambda: plain(keras.layers.Lambda(lambda x: x), softmax()),
            {},
            "place of a Python lambda",
        ),
        (lambda: plain(softmax(), loss=lambda y, p: p[:, 0]), {}, "could not be saved"),
        (lambda: around(None, shape=(12, 12, 1)), {}, r"images are \(12, 10, 1\)"),
        (lambda: around(None, classes=4), {}, "scores 4 classes, but the data has 3"),
        (lambda: around(None, class_names=list("abc")), {}, "the data's are"),
        (lambda: around(None), {"arguments": {"stem": "pooled"}}, "built already takes none"),
        (lambda: around(None), {"model": "matrix"}, "Leave out one of the two"),
        (lambda: around(None), {"precision": "mixed_float16"}, "set_dtype_policy"),
        (lambda: plain(keras.layers.Dense(1, "sigmoid")), {}, "even for two classes"),
        (lambda: plain(keras.layers.Dense(3, "relu")), {}, "compile it with its loss"),
        (lambda: plain(softmax(), loss="mse"), {"muon": True}, "its own optimiser"),
        (lambda: plain(softmax()), {"arguments": {"absent_weight": 1}}, "belongs to MarginLoss"),
        (lambda: own_code.build, {"arguments": {"widht": 1}}, "Did you mean `width`"),
        (lambda: lambda shape, classes: None, {}, "must return a Keras model"),
        (lambda: None, {"model": "some_file.py:build"}, "imports no code.*--model some_file"),
        (lambda: softmax(), {}, "must be a Keras model, a function"),
    ],
)
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_unsuitable_models_are_refused_before_anything_is_written(
    make, settings, message, images, tmp_path
):
    with pytest.raises(ValueError, match=message):
        training.train(images, tmp_path / "run", model=make(), recipe=training.Recipe(**settings))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("own", 0.70), ("cnn", 0.75)])
def test_the_default_recipe_learns_fashion_mnist(name, least, tmp_path, no_export):
    sample = data.load(limit=2000)
    model = own_code.build(sample.image_shape, 10, width=32) if name == "own" else "cnn"
    results = training.train(
        sample, tmp_path, model=model, recipe=training.Recipe(epochs=2, passes=3)
    )
    assert results["test_accuracy"] > least
