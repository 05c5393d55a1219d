"""Array formats, tensorflow-datasets, splits and batches."""

import socket

import numpy as np
import pytest
from formats import serve_downloads, write_idx, write_smallnorb, write_svhn
from helpers import separable
from PIL import Image
from scipy import ndimage

from keras_capsules import data
from keras_capsules.data._augment import augmented
from keras_capsules.data._classes import renumber_labels
from keras_capsules.data.layouts import SAMPLE, _public_sets

X, Y = separable(40, (6, 5, 1), 4)


def pairs(images, labels):
    return sorted(zip(map(np.ndarray.tobytes, images), labels.tolist(), strict=True))


def contents(*splits):
    return sorted(pair for split in splits for pair in pairs(split.images, split.labels))


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"images": X[..., 0], "labels": Y[:, None] + 1},
        {"X_train": X / 255, "y_train": np.eye(4)[Y]},
        {"train_images": X.astype("uint16") * 257, "train_labels": np.array(list("abcd"))[Y]},
        {
            "x_train": X[:30].astype(int),
            "y_train": Y[:30],
            "x_test": X[30:],
            "y_test": Y[30:] * 1.0,
        },
    ],
)
def test_npz_forms(tmp_path, arrays):
    loaded = data.load(npz(tmp_path, **arrays))
    assert contents(loaded.train, loaded.validation, loaded.test) == pairs(X, Y)
    assert len(loaded.test) == len(arrays.get("x_test", range(4)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "'a', 'b'.*x_train"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X, "y": Y[1:]}, "40 images but labels"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X.reshape(40, -1), "y": Y}, "30 pixels.*--image-size.*--sample-kind"),
        ({"x": X.transpose(0, 3, 1, 2), "y": Y}, "channels first"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "out of range"),
        ({"x": X[:4], "y": np.arange(4)}, "too few"),
    ],
)
def test_bad_npz_files(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        data.load(npz(tmp_path, **arrays))


def write_mnist(folder, suffix):
    for name, part in (("train", slice(30)), ("t10k", slice(30, None))):
        write_idx(folder / f"{name}-images-idx3-ubyte{suffix}", X[part, ..., 0])
        write_idx(folder / f"{name}-labels-idx1-ubyte{suffix}", Y[part])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    write_mnist(tmp_path, suffix)
    for source in (tmp_path, tmp_path / f"train-images-idx3-ubyte{suffix}"):
        loaded = data.load(source)
        assert contents(loaded.train, loaded.validation) == pairs(X[:30], Y[:30])
        assert contents(loaded.test) == pairs(X[30:], Y[30:])


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: npz(folder, x=X, y=Y),
        lambda folder: write_mnist(folder, ""),
        lambda folder: write_mnist(folder, ".gz"),
        write_svhn,
        write_smallnorb,
    ],
)
def test_truncated_files_are_named(tmp_path, write):
    write(tmp_path)
    file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        data.load(tmp_path)


@pytest.mark.parametrize("local", [True, False])
def test_svhn_validates_on_a_contiguous_block(tmp_path, offline_tfds, monkeypatch, local):
    arrays = write_svhn(tmp_path)
    serve_downloads(offline_tfds, monkeypatch, tmp_path)
    loaded = data.load(tmp_path if local else "svhn_cropped")
    x, y = arrays["train"]
    assert contents(loaded.train) == pairs(x[:54], y[:54])
    assert contents(loaded.validation) == pairs(x[54:], y[54:])
    assert contents(loaded.test) == pairs(*arrays["test"])
    with pytest.raises(ValueError, match="digits"):
        loaded.train.dataset(augment=["flip"])


@pytest.mark.parametrize("form", ["plain", "gzipped", "tensorflow-datasets"])
def test_smallnorb(tmp_path, offline_tfds, monkeypatch, form):
    write_smallnorb(tmp_path, ".gz" * (form == "gzipped"))
    serve_downloads(offline_tfds, monkeypatch, tmp_path)
    source = "smallnorb" if form == "tensorflow-datasets" else tmp_path

    def seen(viewpoints, channel):
        loaded = data.load(source, viewpoints=viewpoints)
        assert loaded.image_shape == (32, 32, 2)
        assert next(iter(loaded.train.dataset()))[0].shape[1:] == (32, 32, 2)
        assert loaded.train.images.shape[1:] == (48, 48, 2)
        assert set(loaded.test.groups) == {f"{name} 0" for name in loaded.class_names}
        splits = (loaded.train, loaded.validation, loaded.test)
        return [set(split.images[:, 1:, 1:, channel].ravel().tolist()) for split in splits]

    assert seen("all", 1) == [{42, 43}, {92, 93}, {2, 3}]
    assert seen("novel-elevation", 1) == [{42}, {92}, {3}]
    assert seen("novel-azimuth", 0) == [{20, 150}, {20, 150}, {30, 140}]


@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [
        ("mnist", (28, 28, 1), 10),
        ("fashion_mnist", (28, 28, 1), 10),
        ("cifar10", (32, 32, 3), 10),
        ("rock_paper_scissors", (128, 128, 3), 3),
    ],
)
def test_named_sets(offline_tfds, monkeypatch, name, shape, classes):
    """The real builders' features and storage, around generated examples."""
    builder = offline_tfds.builder(name)
    x, y = separable(40, builder.info.features["image"].shape, classes)
    extra = {"id": ""} if "id" in builder.info.features else {}

    def examples(part):
        return ((i, {"image": x[i], "label": y[i], **extra}) for i in part)

    splits = {"train": examples(range(30)), "test": examples(range(30, 40))}
    monkeypatch.setattr(type(builder), "_split_generators", lambda self, dl_manager: splits)
    loaded = data.load(name)
    assert loaded.image_shape == shape
    resized = np.stack([Image.fromarray(np.squeeze(i)).resize(shape[1::-1]) for i in x[30:]])
    found = loaded.test.images.reshape(10, 1, -1).astype(int)
    errors = np.abs(found - resized.reshape(1, 10, -1)).mean(axis=2)
    assert sorted(errors.argmin(axis=1)) == list(range(10))
    assert errors.min(axis=1).max() <= (0 if shape == x.shape[1:] else 2)
    assert (loaded.test.labels == y[30:][errors.argmin(axis=1)]).all()


def serve_examples(tfds, monkeypatch, name, example, count=40):
    """Have a real builder prepare `example(i)`."""
    builder = tfds.builder(name)
    splits = {
        split: ((i, example(i, builder.info.features)) for i in rows)
        for split, rows in (("train", range(count - 10)), ("test", range(count - 10, count)))
    }
    monkeypatch.setattr(type(builder), "_split_generators", lambda self, dl_manager: splits)


@pytest.mark.parametrize("name", ["oxford_iiit_pet", "stanford_dogs", "caltech_birds2011"])
def test_named_sets_with_masks_and_boxes_of_any_size(offline_tfds, monkeypatch, name):
    box = offline_tfds.features.BBox(0.0, 0.0, 1.0, 1.0)

    def example(i, features):
        known = {
            "image": np.full((8 + i % 3, 9, 3), 6 * i, "uint8"),
            "label": i % 2,
            "species": 0,
            "segmentation_mask": np.zeros((8 + i % 3, 9, 1), "uint8"),
            "objects": [{"bbox": box}] * (1 + i % 3),
            **dict.fromkeys(("bbox", "head_bbox"), box),
        }
        return {key: known.get(key, "text") for key in features}

    serve_examples(offline_tfds, monkeypatch, name, example)
    loaded = data.load(name)
    assert (loaded.image_shape, len(loaded.class_names)) == ((9, 9, 3), 2)
    numbers = np.rint(loaded.test.images.mean(axis=(1, 2, 3)) / 6).astype(int)
    assert sorted(numbers) == list(range(30, 40))
    assert (loaded.test.labels == numbers % 2).all()


@pytest.mark.parametrize("local", [True, False])
def test_emnist_is_upright_and_its_letters_count_from_1(tmp_path, offline_tfds, monkeypatch, local):
    x, y = separable(40, (28, 28, 1), 3)
    stored = x.swapaxes(1, 2)
    for config in ("letters", "digits"):
        for split, rows in (("train", slice(30)), ("test", slice(30, None))):
            write_idx(tmp_path / f"emnist-{config}-{split}-images-idx3-ubyte", stored[rows, ..., 0])
            write_idx(tmp_path / f"emnist-{config}-{split}-labels-idx1-ubyte", y[rows] + 1)
    serve_examples(
        offline_tfds, monkeypatch, "emnist", lambda i, _: {"image": stored[i], "label": y[i] + 1}
    )
    file = tmp_path / "emnist-letters-train-images-idx3-ubyte"
    loaded = data.load(file if local else "emnist/letters")
    assert loaded.class_names == ["1", "2", "3"]
    assert contents(loaded.test) == pairs(x[30:], y[30:])


def test_a_silent_server_gives_advice(offline_tfds, monkeypatch):
    monkeypatch.setattr(_public_sets, "_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        monkeypatch.setattr(offline_tfds.builder_cls("mnist"), "URL", url)
        with pytest.raises(OSError, match=r"(?s)could not download.*local files"):
            data.load("mnist")


def test_unknown_names(offline_tfds):
    with pytest.raises(FileNotFoundError, match="neither a file"):
        data.load("my_photoz/")
    with pytest.raises(ValueError, match="not an image-classification set"):
        data.load("iris")
    with pytest.raises(ValueError, match=r"no 'mnist:9.9.9'.*only: 3.*Name one"):
        data.load("mnist:9.9.9")


def test_the_shipped_sample():
    loaded = data.load()
    assert (len(loaded.train), len(loaded.validation), len(loaded.test)) == (5400, 600, 1000)
    assert loaded.class_names[9] == "Ankle boot"
    assert SAMPLE.stat().st_size <= 3_000_000


def test_splits_are_seeded_stratified_and_kept_by_a_limit(tmp_path):
    y = np.repeat([0, 1, 2], [200, 100, 1])
    path = npz(tmp_path, x=separable(301, (4, 4, 1), 3)[0], y=y)
    first, limited = data.load(path), data.load(path, limit=31)
    assert np.bincount(first.test.labels).tolist() == [20, 10]
    assert np.bincount(first.validation.labels).tolist() == [20, 10]
    assert np.bincount(limited.train.labels).tolist() == [20, 10, 1]
    assert contents(limited.test, limited.validation) == contents(first.test, first.validation)
    assert contents(data.load(path, seed=1).test) != contents(first.test)


def test_stored_runs_find_their_splits_again(tmp_path):
    """Runs and searches of 0.1 and 0.2 record only this fingerprint."""
    assert data.reload({"copies": "ignored"})._fingerprint[:16] == "98d436f730a09d6d"


def test_batches_resume_at_any_step_and_balance_the_classes(tmp_path):
    loaded = data.load(npz(tmp_path, x=X, y=Y > 0))

    def batches(first, count):
        at_step = data.batches_by_step(loaded, 8, ["shift"], 3, True)
        return [tuple(map(np.asarray, at_step(first + step))) for step in range(count)]

    np.testing.assert_equal(batches(0, 9)[6:], batches(6, 3))
    _, labels, weights = map(np.concatenate, zip(*batches(0, 4), strict=True))
    np.testing.assert_allclose(np.bincount(labels, weights), [16, 16], rtol=1e-5)


@pytest.mark.parametrize("name", ["shift", "flip", "light", "cutout"])
def test_augmentations(tmp_path, name):
    split = data.load(npz(tmp_path, x=X, y=Y)).train
    images, labels = next(split.dataset(augment=[name]).as_numpy_iterator())
    assert (labels == split.labels).all()
    assert (images != split.images).any()
    for new, old in zip(images, split.images, strict=True):
        shifts = (old[i : i + 4, j : j + 3] for i in range(3) for j in range(3))
        assert {
            "shift": any((new[1:-1, 1:-1] == view).all() for view in shifts),
            "flip": (new == old).all() or (new == old[:, ::-1]).all(),
            "light": np.corrcoef(new.ravel(), old.ravel())[0, 1] > 0.9,
            "cutout": (new != old).sum() <= 4,
        }[name]


def test_warp_rotates_and_stretches_about_the_centre():
    images = np.zeros((60, 41, 61, 2), "uint8")
    images[:, 19:22, 29:32, 0] = images[:, 19:22, 49:52, 1] = 255  # the centre, and 20 to its right
    warped = np.asarray(augmented(images, ["warp"], np.random.default_rng(0)))
    rows, columns = np.mgrid[-20:21, -30:31]
    places = np.einsum("nhwc,hw->cn", warped, columns + 1j * rows) / warped.sum(axis=(1, 2)).T
    assert np.abs(places[0]).max() < 0.1
    assert 10 < np.abs(np.angle(places[1], deg=True)).max() < 14.5
    assert (np.abs(places[1]).min(), np.abs(places[1]).max()) == pytest.approx((18, 22), abs=0.4)


@pytest.mark.parametrize(("name", "most"), [("turn", 180), ("jitter", 22.5)])
def test_rotations_keep_the_centre_and_the_size(name, most):
    images = np.zeros((200, 41, 61, 2), "uint8")
    images[:, 19:22, 29:32, 0] = images[:, 19:22, 39:42, 1] = 255  # the centre, and 10 to its right
    turned = np.asarray(augmented(images, [name], np.random.default_rng(0)))[:, 5:-5, 15:-15]
    rows, columns = np.mgrid[-15:16, -15:16]
    places = np.einsum("nhwc,hw->cn", turned, columns + 1j * rows) / turned.sum(axis=(1, 2)).T
    degrees = np.angle(places[1], deg=True)
    assert np.abs(places[0]).max() < 0.1
    assert np.abs(places[1]) == pytest.approx(10, abs=0.1)
    assert (degrees.min(), degrees.max()) == pytest.approx((-most, most), rel=0.04)


def test_a_rotation_fills_the_corners_with_reflections(tmp_path):
    image = np.random.default_rng(0).normal(size=(1, 9, 12, 1)).astype("float32")
    degrees = np.random.default_rng(3).uniform(-180, 180)
    turned = augmented(image, ["turn"], np.random.default_rng(3))
    expected = ndimage.rotate(image, -degrees, (1, 2), reshape=False, order=1, mode="mirror")
    np.testing.assert_allclose(turned, expected, atol=1e-4)
    signals = data.load(npz(tmp_path, x=np.random.default_rng(0).normal(size=(len(Y), 50)), y=Y))
    with pytest.raises(ValueError, match="signal cannot be turned"):
        signals.train.dataset(augment=["turn"])


def test_labels_follow_the_models_class_names():
    assert renumber_labels(np.array([0, 1]), ["b", "c"], ["c", "a", "b"]).tolist() == [2, 0]
    with pytest.raises(ValueError, match="does not know the classes 'd'"):
        renumber_labels(np.array([0, 1]), ["b", "d"], ["a", "b"])


def test_unknown_viewpoints_are_refused(tmp_path):
    write_smallnorb(tmp_path)
    (file,) = tmp_path.glob("*training-info.mat")
    info = np.frombuffer(file.read_bytes(), "<i4").copy()
    info[5:].reshape(-1, 4)[:, 1:] = -1
    file.write_bytes(info.tobytes())
    assert len(data.load(tmp_path).train)
    for viewpoints in ("novel-azimuth", "novel-elevation"):
        with pytest.raises(ValueError, match="does not state the viewpoints"):
            data.load(tmp_path, viewpoints=viewpoints)
