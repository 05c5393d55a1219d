"""Runs that train a head on a frozen backbone, and then fine-tune it."""

import dataclasses
import json

import keras
import numpy as np
import pytest
from backbones import save_network, save_transformer
from helpers import save_npz, separable

import keras_capsules as kc
from keras_capsules import training, tuning
from keras_capsules.models._registry import named_model
from keras_capsules.models.backbones._layer import backbone_of
from keras_capsules.training import Recipe, _callbacks, _defaults, _train, _trainer

pytestmark = pytest.mark.usefixtures("no_export")

HEAD = {"primary_types": 2, "primary_dim": 4, "class_dim": 6, "routing_iterations": 1}


@pytest.fixture
def data(tmp_path):
    return kc.data.load(save_npz(tmp_path / "d.npz", 60))


@pytest.fixture
def recipe(tmp_path):
    save_network(tmp_path / "n.keras")
    backbone = {"backbone": tmp_path / "n.keras", "backbone_size": 12}
    return Recipe(arguments=HEAD, epochs=3, frozen_epochs=2, batch_size=16, augment=(), **backbone)


@pytest.fixture
def extractions(monkeypatch):
    calls, features = [], _trainer.Head.compute_features
    monkeypatch.setattr(
        _trainer.Head, "compute_features", lambda *args: calls.append(1) or features(*args)
    )
    return calls


def last_weights(folder):
    return keras.saving.load_model(folder / "checkpoint.keras", compile=False).get_weights()


@pytest.mark.eager
def test_stored_features_and_resuming_change_nothing(
    data, recipe, tmp_path, extractions, monkeypatch
):
    start, seen = keras.saving.load_model(recipe.backbone).get_weights(), []

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            now = backbone_of(self.model).get_weights()
            changed = [not np.array_equal(a, b) for a, b in zip(now, start, strict=True)]
            seen.append((changed, round(float(self.model.optimizer.learning_rate), 6)))

    plain = training.train(data, tmp_path / "plain", recipe=recipe, callbacks=[Watch()])
    assert seen == [([False] * 5, 1e-3)] * 2 + [([True, True, False, False, False], 2e-4)]
    assert not extractions  # the callback was given the whole model

    save = _callbacks.Checkpointer._save

    def stop_now_and_then(checkpointer):
        save(checkpointer)
        if checkpointer._progress.step in (4, 7):  # within a frozen epoch, and within fine-tuning
            raise KeyboardInterrupt

    monkeypatch.setattr(_callbacks.Checkpointer, "_save", stop_now_and_then)
    resuming = {"resume": True, "checkpoint_minutes": 0}
    with pytest.raises(KeyboardInterrupt):
        training.train(data, tmp_path / "run", recipe=recipe, **resuming)
    (tmp_path / "n.keras").unlink()
    with pytest.raises(KeyboardInterrupt):
        training.train(data, tmp_path / "run", **resuming)
    results = training.train(data, tmp_path / "run", **resuming)
    assert len(extractions) == 2
    for ours, theirs in zip(
        *map(last_weights, (tmp_path / "run", tmp_path / "plain")), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert results["test_accuracy"] == plain["test_accuracy"]


@pytest.mark.eager
def test_a_search_computes_the_features_once(data, recipe, tmp_path, extractions):
    frozen = {"epochs": 1, "frozen_epochs": 1, "monitor": "auc"}
    recipe = dataclasses.replace(recipe, model="cnn", arguments={}, **frozen)
    best = tuning.search(data, tmp_path / "s", recipe=recipe, max_trials=2, algorithm="random")
    assert len(extractions) == 2  # for the trials, and for the run of the best
    results = json.loads((tmp_path / "s/best/results.json").read_text())
    assert results["validation_auc"] == pytest.approx(best["val_auc"], abs=1e-5)
    assert "val_auc" in (tmp_path / "s/trials.csv").read_text()
    assert training.load_recipe(tmp_path / "s/best.json").backbone == recipe.backbone


def test_a_builder_that_changes_the_pixels_is_not_trained_on_stored_features(data, recipe):
    def build(input_shape, num_classes, stem):
        image = keras.Input(input_shape)
        x = keras.layers.GlobalAveragePooling2D()(stem(keras.layers.Rescaling(0.5)(image)))
        return keras.Model(image, keras.layers.Dense(num_classes)(x))

    recipe, builder = training.resolve_model(dataclasses.replace(recipe, arguments={}), build)
    settings = training.complete_settings(recipe, builder, data)
    model = training.build_model(settings, builder, training.task_for_data(data))
    assert training.Trainer(settings, builder, data)._build_head(model) is None


def test_the_defaults_follow_the_data(data, recipe, tmp_path):
    x, y = separable(40, (96, 96, 3), 2)
    np.savez(tmp_path / "photos.npz", x=x, y=y)
    photos = kc.data.load(tmp_path / "photos.npz")
    assert "--backbone" in _train._advice_on_few_photos(photos)
    assert _train._advice_on_few_photos(data) is None

    def completed(data, **fields):
        chosen = Recipe(backbone=recipe.backbone, **fields)
        settings = training.complete_settings(chosen, named_model("stm"), data)
        assert (
            training.complete_settings(
                Recipe(**settings.as_recipe_fields()), named_model("stm"), data
            )
            == settings
        )
        assert settings.arguments["reconstruction_weight"] == 0
        return settings.frozen_epochs, settings.epochs, settings.augment

    assert completed(photos) == (20, 30, ("flip", "warp", "shift"))
    assert completed(data, epochs=5) == (3, 5, ("shift",))
    assert completed(photos, epochs=4, frozen_epochs=4) == (4, 4, ())
    with pytest.warns(UserWarning, match="only fine-tuning epochs are augmented"):
        completed(photos, epochs=1, augment=["flip"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"frozen_epochs": 2}, "applies to a backbone"),
        ({"backbone": "b", "frozen_epochs": 3, "epochs": 2}, "among the 2 `epochs`"),
        ({"backbone": "b", "arguments": {"stem": "pooled"}}, "takes the place of stem='pooled'"),
        ({"backbone": keras.Sequential()}, "a name or a path"),
        ({"backbone": "absent.keras"}, "does not exist"),
    ],
)
def test_settings_that_cannot_apply_are_refused(data, tmp_path, settings, words):
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        training.train(data, tmp_path / "run", recipe=Recipe(**settings))
    assert not (tmp_path / "run").exists()


def test_patience_waits_for_the_fine_tuning():
    history = [{"epoch": k + 1, "val_accuracy": 0.5} for k in range(5)]
    assert not training.Progress(history=history, grace=4).is_out_of_patience(2)
    assert training.Progress(history=history, grace=3).is_out_of_patience(2)


@pytest.mark.parametrize(
    ("accuracy", "loss", "validated", "kept"),
    [
        (0.90, 0.4, 20, 2),  # a tie
        (0.95, 0.4, 20, 2),  # one lucky sample
        (0.85, 0.1, 20, 2),
        (0.90, 0.2, 20, 3),
        (0.95, 0.4, 2000, 3),
    ],
)
def test_a_fine_tuned_epoch_is_kept_only_if_it_is_clearly_better(accuracy, loss, validated, kept):
    rows = [(0.9, 0.5), (0.9, 0.3), (accuracy, loss)]
    history = [{"epoch": k + 1, "val_accuracy": a, "val_loss": b} for k, (a, b) in enumerate(rows)]
    assert training.Progress(history=history, grace=2, validated=validated).best()["epoch"] == kept


@pytest.mark.parametrize(
    ("scores", "validated", "kept"),
    [
        ((0.8, 1.0, 0.95, 0.9), 20, 4),  # two lucky samples
        ((0.8, 1.0, 0.95, 0.9), 2000, 2),
        ((1.0, 0.9, 0.8, 0.7), 20, 2),  # each step is small, but the decline is not
        ((0.9, 0.9, 0.3), 20, 2),
    ],
)
def test_an_earlier_epoch_is_kept_only_if_it_leads_by_more_than_luck(scores, validated, kept):
    history = [{"epoch": k + 1, "val_accuracy": score} for k, score in enumerate(scores)]
    progress = training.Progress(history=history, validated=validated, prefers_last=True)
    assert progress.best()["epoch"] == kept


def test_fine_tuning_is_left_out_where_it_is_slow_or_unchecked(data, tmp_path, monkeypatch):
    save_transformer(tmp_path / "vit", "vit")

    def completed(data, stored=None, **settings):
        recipe = Recipe(backbone=tmp_path / "vit", backbone_size=12, **settings)
        return training.complete_settings(recipe, named_model("stm"), data, stored)

    default = completed(data)
    assert (default.frozen_epochs, default.epochs, default.fine_tuning_rate) == (20, 23, 1e-5)
    with pytest.warns(UserWarning, match="without validation data"):
        assert completed(kc.data.load(tmp_path / "d.npz", validation_fraction=0)).epochs == 20
    monkeypatch.setattr(_defaults, "on_cpu", lambda: True)
    monkeypatch.setattr(_defaults, "_MULTIPLICATIONS_PER_SECOND", 1.0)
    with pytest.warns(UserWarning, match="hours.*--frozen-epochs 20 --epochs 23"):
        skipped = completed(data)
    assert (skipped.frozen_epochs, skipped.epochs, skipped.augment) == (20, 20, ())
    assert completed(data, frozen_epochs=20, epochs=23) == default
    assert (completed(data, skipped), completed(data, default)) == (skipped, default)
