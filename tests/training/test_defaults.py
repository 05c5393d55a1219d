"""The optimiser, length, loss and CNN head that the commands choose, and a stored run keeps."""

import dataclasses
import json

import keras
import keras_tuner
import numpy as np
import pytest
from helpers import TINY, assert_close, normal, numpy

from keras_capsules import data, losses, training, tuning
from keras_capsules.task import Task, numbered_classes

SHAPE = (12, 12, 1)


def built(recipe, classes, multi_label=False):
    recipe, builder = training.resolve_model(recipe)
    settings = training.complete_model_settings(recipe, builder, "image", False)
    task = Task(SHAPE, numbered_classes(classes), (0, 255), multi_label)
    return training.build_model(settings, builder, task)


@pytest.mark.parametrize(
    ("model", "arguments", "classes", "multi_label", "is_margin"),
    [
        ("stm", {}, 20, False, True),
        ("stm", {}, 21, False, False),
        ("equivariant", {}, 21, False, False),
        ("stm", {}, 21, True, True),
        ("stm", {"absent_weight": 0.1}, 21, False, True),
        ("stm", {"loss": "margin"}, 21, False, True),
        ("capsnet", {"loss": "cross_entropy"}, 3, False, False),
    ],
)
def test_many_classes_get_cross_entropy(model, arguments, classes, multi_label, is_margin):
    recipe = training.Recipe(model=model, arguments={**TINY, **arguments})
    expected = losses.MarginLoss(**{k: v for k, v in arguments.items() if k != "loss"})
    if not is_margin:
        expected = losses.CrossEntropyLoss(from_logits=True, scale=10, mean_weight=10)
    assert built(recipe, classes, multi_label).loss.get_config() == expected.get_config()


@pytest.mark.parametrize(
    ("model", "loss", "multi_label", "message"),
    [
        ("stm", "hinge", False, "`loss` must be one of"),
        ("stm", "cross_entropy", True, "Set loss=margin"),
        ("cnn", "margin", False, "capsule lengths"),
    ],
)
def test_a_loss_that_does_not_suit_is_refused(model, loss, multi_label, message):
    with pytest.raises(ValueError, match=message):
        built(training.Recipe(model=model, arguments={"loss": loss}), 3, multi_label)


def test_a_search_varies_no_margin_under_cross_entropy():
    hp = keras_tuner.HyperParameters()
    model = tuning.STMHyperModel(SHAPE, 21, recipe=training.Recipe(arguments=TINY)).build(hp)
    assert isinstance(model.loss, losses.CrossEntropyLoss)
    assert "sharpness" in hp.values
    assert "absent_weight" not in hp.values


def stored_recipe(tmp_path, model, defaults):
    settings = {
        **vars(training.Recipe(model=model, epochs=1, passes=1, batch_size=8, augment=[])),
        "sample_kind": "image",
        "timed": False,
        "model_defaults": defaults,
    }
    (tmp_path / "results.json").write_text(json.dumps({"settings": settings}))
    return training.load_recipe(tmp_path / "results.json")


def test_a_run_from_before_these_defaults_is_repeated_as_it_was(tmp_path):
    stm = stored_recipe(tmp_path, "stm", {"stem": "compact", "sharpness": 1.0})
    assert isinstance(built(stm, 21).loss, losses.MarginLoss)
    assert (built(stm, 3).stem, built(stm, 3).vote_scale) == ("compact", "linear")
    assert built(dataclasses.replace(stm, model="cnn"), 21).name == "plain_cnn"
    assert built(dataclasses.replace(stm, model="capsnet"), 3).vote_scale == "linear"
    cnn = built(stored_recipe(tmp_path, "cnn", {"learning_rate": 1e-2}), 3)
    assert any(isinstance(layer, keras.layers.Flatten) for layer in cnn.layers)


def test_the_cnn_scores_a_feature_alike_at_every_place():
    model = built(training.Recipe(model="cnn", arguments={"stem_filters": 2}), 3)
    head = keras.Model(model.get_layer("head_norm").output, model.output)
    features = normal(2, *head.input_shape[1:])
    assert_close(head(features[:, ::-1]), numpy(head(features)))


def completed(tmp_path, count=1400, shape=(4, 5, 1), **fields):
    """With batches of 64, nine tenths of the default `count` make 20 steps."""
    x = np.random.default_rng(0).integers(256, size=(count + 9, *shape), dtype="uint8")
    y = np.arange(len(x)) % 3
    np.savez(tmp_path / "data.npz", x_train=x[9:], y_train=y[9:], x_test=x[:9], y_test=y[:9])
    recipe = training.Recipe(augment=(), timed=False, **fields)
    loaded = data.load(tmp_path / "data.npz", image_size=shape[:-1])
    settings = training.complete_settings(*training.resolve_model(recipe), loaded)
    return settings.model_arguments.get("stem"), settings.muon, settings.peak_rate, settings.epochs


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        *(({"model": name}, ("whitened", True, 0.0125, 17)) for name in ("stm", "capsnet", "cnn")),
        ({"count": 11_000}, ("whitened", True, 0.0125, 4)),
        ({"shape": (4, 32, 1)}, ("whitened", True, 0.0125, 17)),
        ({"shape": (4, 33, 1)}, ("whitened", True, 0.0125, 30)),
        ({"count": 11_200}, ("whitened", True, 0.0125, 6)),
        ({"arguments": {"stem": "residual"}, "learning_rate": 0.1}, ("residual", True, 0.1, 17)),
        ({"muon": False}, ("whitened", False, None, 50)),
        ({"muon": False, "model": "cnn"}, ("whitened", False, 0.01, 50)),
        ({"arguments": {"stem": "paper"}}, ("paper", True, 0.001, 17)),
        ({"arguments": {"stem": "paper"}, "muon": False}, ("paper", False, None, 50)),
        ({"model": "cnn", "arguments": {"stem": "equivariant"}}, ("equivariant", False, 0.01, 50)),
        ({"model": "inverted"}, ("compact", False, None, 50)),
        ({"backbone": "b", "epochs": 3, "fine_tuning_rate": 1e-4}, ("compact", False, None, 3)),
        ({"shape": (4, 5, 6, 1)}, ("compact", False, None, 25)),
        ({"shape": (30, 2), "model": "cnn"}, ("compact", False, 0.01, 10)),
    ],
)
def test_muon_is_the_default_only_where_it_was_measured(chosen, expected, tmp_path):
    assert completed(tmp_path, **chosen) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("svhn", ("compact", False, None)),
        ("svhn-residual", ("residual", True, 5e-3)),
        ("cifar10", ("wide", True, 0.0125)),
        ("smallnorb", ("compact", True, 5e-3)),
        ("smallnorb-cnn", ("compact", True, 1e-2)),
        ("paper-capsnet", ("paper", False, None)),
        ("paper-mnist", ("paper", True, 1e-3)),
    ],
)
def test_a_named_recipe_keeps_the_settings_behind_its_figure(name, expected):
    settings = training.complete_model_settings(
        *training.resolve_model(training.load_recipe(name)), "image", False
    )
    assert (settings.model_arguments["stem"], settings.muon, settings.peak_rate) == expected
