"""The loss and the CNN's head that the commands choose, and that a stored run keeps."""

import json

import keras
import keras_tuner
import pytest
from helpers import TINY, assert_close, normal, numpy

from keras_capsules import losses, training, tuning
from keras_capsules.task import Task, numbered

SHAPE = (12, 12, 1)


def built(recipe, classes, multi_label=False):
    recipe, builder = training.choose(recipe)
    settings = training.complete_model(recipe, builder, "image", False)
    task = Task(SHAPE, numbered(classes), (0, 255), multi_label)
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
        expected = losses.CrossEntropyLoss(from_logits=True, scale=10)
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
    assert built(training.Recipe(model="cnn", arguments=stm.arguments), 21).name == "plain_cnn"
    cnn = built(stored_recipe(tmp_path, "cnn", {"learning_rate": 1e-2}), 3)
    assert any(isinstance(layer, keras.layers.Flatten) for layer in cnn.layers)


def test_the_cnn_scores_a_feature_alike_at_every_place():
    model = built(training.Recipe(model="cnn", arguments={"stem_filters": 2}), 3)
    head = keras.Model(model.get_layer("head_norm").output, model.output)
    features = normal(2, *head.input_shape[1:])
    assert_close(head(features[:, ::-1]), numpy(head(features)))
