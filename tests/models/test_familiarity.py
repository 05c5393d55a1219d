"""Familiarity: its maths, its meaning, and what a model stores of it."""

import json
import zipfile

import keras
import numpy as np
import pytest
from helpers import assert_close, least_model, linear, normal, numpy, separable, tiny_model

import keras_capsules as kc
from keras_capsules.models import _familiarity, fit_familiarity, save_model

SHAPE = (12, 10, 1)
pytestmark = pytest.mark.eager


def test_the_distance_is_mahalanobis_to_the_nearest_class():
    x, classes = normal(90, 4) @ normal(4, 4, seed=1), np.arange(90) % 3
    x, queries = x + 2 * classes[:, None], 3 * normal(7, 4, seed=2)
    centres = [x[classes == c].mean(axis=0) for c in range(3)]
    residuals = np.stack([row - centres[c] for row, c in zip(x, classes, strict=True)])
    covariance = residuals.T @ residuals / 90
    precision = np.linalg.inv(covariance + 0.003 * np.diag(np.diag(covariance)))
    expected = [min((q - c) @ precision @ (q - c) for c in centres) for q in queries]
    gaussians = _familiarity._fit_gaussians(x, classes)
    assert_close(
        np.exp(numpy(_familiarity._log_distance(queries, gaussians))), np.array(expected), 2e-3
    )


@pytest.mark.parametrize(("count", "classes"), [(60, 3), (400, 3), (100, 50)])
def test_ordinary_samples_are_uniformly_familiar_even_with_more_features_than_samples(
    count, classes
):
    def outputs(size, seed):
        scores = np.abs(normal(size, classes, seed=seed)) / 6
        return {"scores": scores, "widest_map": normal(size, 120, seed=seed + 100)}

    values = np.concatenate(
        [
            numpy(
                _familiarity.familiarity(
                    outputs(300, seed + 10), _familiarity.fit_statistics(outputs(count, seed))
                )
            )
            for seed in range(5)
        ]
    )
    assert 0.02 < (values < 0.05).mean() < 0.08
    assert 0.42 < values.mean() < 0.6


def test_no_centre_is_made_of_a_few_samples():
    for labels, sizes in [([0] * 40 + [1, 2], [42]), ([0] * 40 + [1, 2, 2, 3, 3], [40, 5])]:
        merged = _familiarity._merge_rare(np.array(labels))
        assert np.unique(merged, return_counts=True)[1].tolist() == sizes


def with_a_nested_encoder():
    stack = [
        keras.layers.Conv2D(3, 3),
        kc.layers.PrimaryCapsule(2, 4, 3),
        kc.layers.DenseCapsule(3, 5),
    ]
    return kc.CapsuleClassifier(SHAPE, 3, encoder=keras.Sequential(stack), flip_average=True)


SMALL = {"stem": "compact", "capsule_types": (2, 2, 2), "routing_iterations": 1}
MODELS = {
    "stm": lambda: tiny_model("stm", SHAPE, 3),
    "matrix": lambda: kc.MatrixCapsNet(SHAPE, 3, conv_filters=2, **SMALL),
    "variational": lambda: kc.models.VariationalCapsNet(SHAPE, 3, conv_filters=2, **SMALL),
    "inverted": lambda: kc.models.InvertedCapsNet(SHAPE, 3, stem_filters=2, **SMALL),
    "efficient": lambda: kc.EfficientCapsNet(SHAPE, 3, stem_filters=2),
    "equivariant": lambda: kc.EquivariantCapsNet(SHAPE, 3, orientations=4, stem_filters=2),
    "cnn": lambda: kc.models.plain_cnn(SHAPE, 3, stem_filters=4, head_filters=8),
    "nested": with_a_nested_encoder,
    "no stem": lambda: least_model("stm", SHAPE, 3),
    "logits": lambda: linear(SHAPE, 3),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_network_rejects_foreign_images_and_keeps_its_scores(kind):
    model, (images, _) = MODELS[kind](), separable(96, SHAPE, 3)
    fit_familiarity(model, images[:64])
    stripes = np.broadcast_to(255 * (np.arange(10) % 2)[:, None], (2, *SHAPE)).astype("uint8")
    values = model.familiarity(np.concatenate([stripes, images[64:]]), batch_size=34)
    assert values.shape == (34,)
    assert values[:2].max() < 0.05
    assert (values[2:] >= 0.05).mean() > 0.8
    x = images[:2].astype("float32")
    assert_close(kc.models.feature_model(model)(x)["scores"], numpy(model(x)))


@pytest.mark.parametrize("shape", [(40, 2), (6, 5, 4, 1)], ids=["signal", "volume"])
def test_signals_and_volumes_have_familiarity(shape):
    model, x = tiny_model("stm", shape, 3, num_shared_matrices=1), 100 + 10 * normal(70, *shape)
    fit_familiarity(model, x[:64])
    assert model.familiarity(x[64:]).mean() > 0.2
    assert model.familiarity(100 + 5 * (x[64:] - 100)).max() < 0.05


def test_a_blank_image_is_unfamiliar_among_images_of_any_contrast():
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Conv2D(width, 3, activation="relu") for width in (4, 6)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input(SHAPE), *stack, *head])
    contrast = np.geomspace(0.1, 3, 200)[np.random.default_rng(0).permutation(200)]
    images = (normal(200, *SHAPE) * contrast[:, None, None, None]).astype("float32")
    fit_familiarity(model, images)
    assert model.familiarity(np.zeros((2, *SHAPE), "float32")).max() < 0.05


def test_many_classes_store_few_numbers():
    model = least_model("stm", (5, 4, 1), 300)
    fit_familiarity(model, separable(64, (5, 4, 1), 3)[0])
    assert np.shape(model.familiarity_statistics.gaussians["pose_features"]["axes"]) == (8, 225)


@pytest.mark.parametrize("kind", ["stm", "cnn"])
def test_it_is_saved_also_unzipped_and_dropped_with_the_weights(kind, tmp_path):
    model, (images, _) = MODELS[kind](), separable(50, SHAPE, 3)
    model.class_names = ["a", "b", "c"]
    fit_familiarity(model, images)
    save_model(model, tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        archive.extractall(tmp_path / "folder")
    for name in ("model.keras", "folder"):
        loaded = kc.load_model(tmp_path / name)
        assert loaded.class_names == ["a", "b", "c"]
        np.testing.assert_array_equal(loaded.familiarity(images[:9]), model.familiarity(images[:9]))
    loaded.set_weights(loaded.get_weights())
    with pytest.raises(ValueError, match="has no familiarity"):
        loaded.familiarity(images)


def test_a_hub_path_goes_through_keras(tmp_path, monkeypatch):
    import huggingface_hub

    model = MODELS["cnn"]()
    model.class_names = ["a", "b", "c"]
    save_model(model, tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        archive.extractall(folder := tmp_path / "snapshot")
    folders = {"team/shapes": folder}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda repo_id, **_: str(folders[repo_id])
    )
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda repo, name: str(folders[repo] / name)
    )
    loaded = kc.load_model("hf://team/shapes")
    assert loaded.class_names == json.loads((folder / "task.json").read_text())["class_names"]
    np.testing.assert_array_equal(loaded.get_weights()[0], model.get_weights()[0])


def test_keras_own_unzipped_folder_opens(tmp_path):
    model = MODELS["stm"]()
    model.save(tmp_path / "folder", zipped=False)
    x = separable(2, SHAPE, 3)[0].astype("float32")
    assert_close(kc.load_model(tmp_path / "folder")(x), numpy(model(x)))


def test_what_cannot_be_fitted_is_refused():
    class Opaque(keras.Model):
        def call(self, x):
            return x[:, 0, :3, 0]

    images = separable(50, SHAPE, 3)[0]
    with pytest.raises(ValueError, match="needs 40 validation samples, but has 39"):
        fit_familiarity(linear(SHAPE, 3), images[:39])
    with pytest.raises(ValueError, match="Sequential or Functional"):
        fit_familiarity(Opaque(), images)
    with pytest.raises(ValueError, match="must be an array"):
        fit_familiarity(linear(SHAPE, 3), list(images))
