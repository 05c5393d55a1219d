"""Pretrained networks from each kind of source, with their preprocessing."""

import json
import sys
import zipfile

import applications
import keras
import numpy as np
import pytest
from backbones import OFFSET, SCALE, save_network, save_preset
from helpers import assert_close, separable, tiny_model

import keras_capsules as kc
from keras_capsules.models import _saving, load_backbone

X, _ = separable(3, (24, 24, 3), 3)
X = X.astype("float32")


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    path = tmp_path_factory.mktemp("preset")
    return path, save_preset(path)


def test_a_preset_brings_its_preprocessing_and_takes_grey_images(preset):
    path, network = preset
    assert_close(load_backbone(path, X.shape[1:], size=24)(X), network(X * SCALE + OFFSET))
    grey = X[..., :1]
    assert_close(load_backbone(path, (24, 24, 1), size=24)(grey), network(grey * SCALE + OFFSET))
    with pytest.warns(UserWarning, match="probably expects normalised"):
        kc.models.plain_cnn((24, 24, 3), 2, stem=network)


def test_small_images_are_enlarged_and_large_ones_kept(tmp_path):
    network = save_network(tmp_path / "n.keras")
    assert_close(
        load_backbone(tmp_path / "n.keras", X.shape[1:])(X),
        network(keras.ops.image.resize(X, (160, 160))),
    )
    assert load_backbone(tmp_path / "n.keras", (200, 180, 3)).network.input_shape[1:3] == (200, 180)
    keras.config.set_dtype_policy("mixed_bfloat16")
    assert load_backbone(tmp_path / "n.keras", X.shape[1:])(X).dtype == "bfloat16"


@pytest.mark.parametrize("thawed", [False, True])
def test_frozen_layers_stay_frozen_through_saving(preset, tmp_path, thawed):
    stem = load_backbone(preset[0], X.shape[1:], size=24)
    stem.trainable = thawed
    assert {w.name for w in stem.trainable_weights} == ({"kernel"} if thawed else set())
    before = stem.get_weights()
    stem(X, training=True)
    assert all(map(np.array_equal, before, stem.get_weights()))
    for model in (
        tiny_model("matrix", X.shape[1:], stem=stem, conv_filters=32),
        kc.models.plain_cnn(X.shape[1:], 2, stem=stem),
    ):
        model.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
        assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
        config = json.loads(zipfile.ZipFile(tmp_path / "m.keras").read("config.json"))
        assert "keras_hub" not in str(config)


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "DenseNet121", "EfficientNetB0"])
def test_an_application_brings_its_own_preprocessing(name, monkeypatch):
    module = {"Res": "resnet50", "Mob": "mobilenet_v2", "Den": "densenet", "Eff": "efficientnet"}
    module = getattr(keras.applications, module[name[:3]])

    def build(include_top, weights):
        assert (include_top, weights) == (False, "imagenet")
        return keras.Sequential([keras.Input((None, None, 3)), keras.layers.Identity()])

    for holder in (keras.applications, module):
        monkeypatch.setattr(holder, name, build)
    found = load_backbone(name.lower(), X.shape[1:], size=24)(X)
    assert_close(found, module.preprocess_input(X.copy()))


def nested(shape, classes):
    encoder = keras.Sequential(
        [
            keras.layers.Conv2D(3, 3, 2),
            kc.layers.PrimaryCapsule(2, 4, 3),
            kc.layers.DenseCapsule(classes, 4),
        ]
    )
    return kc.CapsuleClassifier(shape, classes, encoder=encoder), encoder.layers[0]


def test_a_trained_classifier_gives_its_features(tmp_path):
    def check(model, expected, x=X):
        _saving.save_model(model, tmp_path / "m.keras")
        assert_close(load_backbone(tmp_path / "m.keras", x.shape[1:])(x), expected)

    stm = tiny_model("stm", X.shape[1:], standardize=True)
    check(stm, keras.Model(stm.input, stm.get_layer("attention").input)(X))
    model, convolution = nested(X.shape[1:], 2)
    check(model, convolution(X / 255))
    check(model, convolution(np.repeat(X[..., :1], 3, -1) / 255), X[..., :1])
    convolution = keras.layers.Conv2D(2, 3)
    head = [keras.layers.Flatten(), keras.layers.Dense(2)]
    plain = keras.Sequential([keras.Input(X.shape[1:]), convolution, *head])
    plain.pixel_range = (-1, 1)
    check(plain, convolution(X / 127.5 - 1))


@pytest.mark.parametrize(("top", "rescaled", "warns"), [(1, 0, 1), (255, 0, 0), (1, 1, 0)])
def test_a_raw_network_that_learnt_on_small_values_is_warned_of(top, rescaled, warns, recwarn):
    first = [keras.layers.Rescaling(1 / 255)] * rescaled
    stack = [*first, keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization(momentum=0)]
    network = keras.Sequential([keras.Input(X.shape[1:]), *stack])
    network(X if rescaled else X / 255 * top, training=True)
    tiny_model("stm", X.shape[1:], stem=network, stem_filters=None)
    assert sum("probably expects normalised" in str(w.message) for w in recwarn) == warns


def test_what_cannot_be_loaded_says_why(tmp_path, monkeypatch):
    import keras_hub

    def unreachable(*args, **kwargs):
        raise Exception("URL fetch failure")

    save_network(tmp_path / "n.keras")
    for name, shape, words in (
        ("resnet_18_imagnet", (9, 9, 3), "Did you mean `resnet_18_imagenet`"),
        (tmp_path / "n.keras", (9, 9, 5), "takes 3 channel"),
        (tmp_path / "n.keras", (9, 2), "only images are resized"),
        (tmp_path, (9, 9, 3), "neither a .keras file nor a run folder"),
    ):
        with pytest.raises(ValueError, match=words):
            load_backbone(name, shape)
    monkeypatch.setattr(keras_hub.models.Backbone, "from_preset", unreachable)
    for holder in (keras.applications, keras.applications.vgg16):
        monkeypatch.setattr(holder, "VGG16", unreachable)
    for name in ("hf://timm/resnet18.a1_in1k", "VGG16"):
        with pytest.raises(OSError, match=r"fetch it on another machine.*URL fetch failure"):
            load_backbone(name, (9, 9, 3))
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(RuntimeError, match="hub extra"):
        load_backbone("hf://timm/resnet18.a1_in1k", (9, 9, 3))


def test_a_hub_that_cannot_be_reached_is_not_taken_for_a_bad_preset(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="Hugging Face cannot be reached") as error:
        load_backbone("hf://timm/resnet18.a1_in1k", (9, 9, 3))
    assert "config.json" not in str(error.value)


def with_a_normalization():
    scale = keras.layers.Normalization()
    scale.adapt(X)
    return keras.Sequential([keras.Input((None, None, 3)), scale, keras.layers.Conv2D(4, 3, 2)])


def with_nested_models():
    block = keras.Sequential([keras.layers.Conv2D(4, 4, 4), keras.layers.LayerNormalization()])
    inner = keras.Model(x := keras.Input((None, None, 3)), block(x))
    return keras.Model(x := keras.Input((None, None, 3)), keras.Sequential([inner])(x))


def with_a_shared_layer():
    twice = keras.layers.Conv2D(3, 1)
    return keras.Model(x := keras.Input((None, None, 3)), twice(keras.ops.tanh(twice(x / 255))))


@pytest.mark.parametrize("build", [with_a_normalization, with_nested_models, with_a_shared_layer])
def test_each_structure_gives_its_own_features_also_in_a_copy(build, tmp_path):
    (network := build()).save(tmp_path / "n.keras")
    stem = load_backbone(tmp_path / "n.keras", X.shape[1:], size=24)
    assert_close(stem(X), network(X))
    model = tiny_model("stm", X.shape[1:], stem=stem, stem_filters=None)
    model.save(tmp_path / "m.keras")
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    for other in (copy, keras.saving.load_model(tmp_path / "m.keras")):
        assert_close(other(X), model(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny"])
def test_applications_give_the_features_of_keras(name, tmp_path):
    assert max(applications.differences(name, tmp_path)) < 1e-4
