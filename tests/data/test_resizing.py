"""Reading keeps an object's proportions, a signal's rate and a volume's spacing."""

import nibabel
import numpy as np
import pytest
from helpers import least_model
from layouts import pictures
from PIL import Image
from scipy.io import wavfile

import keras_capsules as kc
from keras_capsules import data

RNG = np.random.default_rng(0)


def by_name(loaded):
    splits = (loaded.train, loaded.validation, loaded.test)
    return {name: x for split in splits for name, x in zip(split.names, split.images, strict=True)}


def written(root, suffix, write):
    for i in range(20):
        (root / "ab"[i % 2]).mkdir(exist_ok=True)
        write(root / "ab"[i % 2] / f"{i}{suffix}", i)
    return root


@pytest.fixture
def boxes(tmp_path):
    """Dark on white. Those of class b are twice as wide as high."""

    def box(i):
        x = np.full((side := 20 + 4 * (i // 2), side * (1 + i % 2), 1), 255, "uint8")
        inner = x[side // 4 : -side // 4, x.shape[1] // 4 : -x.shape[1] // 4]
        inner[:] = RNG.integers(40, size=(len(inner), 1, 1)) + 4 * i
        return x

    return pictures(tmp_path, lambda i: f"{'ab'[i % 2]}/{i}.png", [*map(box, range(20))])


@pytest.mark.parametrize("size", [None, (40, 40), (64, 30)])
def test_images_keep_their_proportions_on_their_own_background(boxes, size):
    for name, x in by_name(data.load(boxes, image_size=size)).items():
        rows, columns = np.nonzero(x[..., 0] < 160)
        assert (np.ptp(columns) + 1) / (np.ptp(rows) + 1) == pytest.approx(1 + (name > "b"), 0.15)
        assert abs(rows.mean() - x.shape[0] / 2) + abs(columns.mean() - x.shape[1] / 2) < 3


def test_stretching_fills_the_shape(boxes):
    loaded = data.load(boxes, image_size=(40, 40), resize="stretch")
    for name, x in by_name(loaded).items():
        assert np.ptp(np.nonzero(x[..., 0] < 160), axis=1) == pytest.approx([19, 19], abs=1)
        assert (data.read_image(boxes / name, loaded) == x).all()


@pytest.mark.parametrize("retyped", [lambda shape: shape, tuple, list])
def test_a_new_model_reads_as_the_loader_does_by_default(boxes, tmp_path, retyped):
    loaded = data.load(boxes)
    shape = retyped(loaded.image_shape)
    model = kc.STMCapsNet(shape, 2, stem="compact", stem_filters=2)
    model.save(tmp_path / "m.keras")
    again = kc.models.load_model(tmp_path / "m.keras")
    for knowing in (model, again, shape, kc.models.plain_cnn(shape, 2)):
        assert (data.read_image(boxes / "b/1.png", knowing) == by_name(loaded)["b/1.png"]).all()


@pytest.mark.eager
def test_a_model_takes_the_reading_of_the_dataset_that_it_fits(boxes):
    loaded = data.load(boxes, image_size=(8, 8), resize="crop")
    model = least_model("vector", (8, 8, 1), 2)
    model.compile()
    model.fit(loaded.train.dataset(), shuffle=False, verbose=0)
    assert (data.read_image(boxes / "b/1.png", model) == by_name(loaded)["b/1.png"]).all()


@pytest.mark.parametrize(
    ("width", "channels", "way"), [(200, 3, "crop"), (200, 1, "pad"), (400, 3, "pad")]
)
def test_only_ordinary_photos_are_cropped_for_a_backbone(tmp_path, width, channels, way):
    x = RNG.integers(256, size=(20, 140, width, channels), dtype="uint8")
    written(tmp_path, ".png", lambda path, i: Image.fromarray(x[i].squeeze()).save(path))
    loaded = data.load(tmp_path, large_image_size=(140, 140))
    assert loaded.reading.resize == way
    assert data.load(tmp_path).reading.resize == "pad"
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(20) % 2)
    middle = x[0, :, width // 2 - 70 : width // 2 + 70]
    for source, name in ((tmp_path, "a/0.png"), (tmp_path / "a.npz", "train:1")):
        options = {"layout": "folders"} if source.is_dir() else {}
        cropped = data.load(source, image_size=(140, 140), resize="crop", **options)
        assert (by_name(cropped)[name] == middle).all()


def test_images_of_one_size_are_not_padded_for_a_rounding(tmp_path):
    x = RNG.integers(256, size=(12, 427, 640, 1), dtype="uint8")
    pictures(tmp_path, lambda i: f"{i % 2}/{i}.png", x)
    padded, stretched = (data.load(tmp_path, resize=way) for way in ("pad", "stretch"))
    assert (padded.train.images == stretched.train.images).all()


def test_signals_keep_their_steps(tmp_path):
    signals = [
        1000 + RNG.normal(size=(400 if i == 7 else 30 + i, 2)).astype("f") for i in range(20)
    ]
    loaded = data.load(written(tmp_path, ".npy", lambda path, i: np.save(path, signals[i])))
    assert loaded.image_shape[0] == 49  # which the one stray does not change
    assert "1 are larger, and are cropped" in str(loaded)
    for name, x in by_name(loaded).items():
        own = signals[int(name[2:-4])][: len(x)]
        assert (x[: len(own)] == own).all()
        assert np.abs(x[len(own) :] - np.median(own, axis=0)).max(initial=0) < 0.3


@pytest.mark.parametrize("size", [None, (100,)])
def test_recordings_are_brought_to_one_rate(tmp_path, size):
    def write(path, i):
        rate = (800, 1600, 800, 400)[i // 2 % 4]
        times = np.arange(int(rate * (0.25 + i / 80))) / rate
        wavfile.write(path, rate, np.sin(2 * np.pi * (20 + 20 * (i % 2)) * times).astype("f"))

    loaded = data.load(written(tmp_path, ".wav", write), image_size=size)
    (step,) = loaded.reading.spacing
    for name, x in by_name(loaded).items():
        pitch = np.abs(np.fft.rfft(x[:, 0], 4096)).argmax() / 4096 / step
        assert pitch == pytest.approx(40 if name > "b" else 20, 0.05)


@pytest.mark.parametrize("size", [None, (12, 16, 20)])
def test_volumes_keep_their_spacing(tmp_path, size):
    def write(path, i):
        spacing, shape = [((1, 1, 1), (24, 24, 24)), ((2, 1, 0.5), (10, 26, 44))][i // 2 % 2]
        places = (np.indices(shape).T - (np.array(shape) - 1) / 2) * spacing
        ball = (5, 8)[i % 2] > np.linalg.norm(places, axis=-1).T
        values = (ball + RNG.normal(0, 1e-3, shape)).astype("f")
        nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1])), path)

    loaded = data.load(written(tmp_path, ".nii", write), image_size=size)
    voxel = np.prod(loaded.reading.spacing)
    for name, x in by_name(loaded).items():
        assert x.sum() * voxel == pytest.approx(4.19 * (8 if name > "b" else 5) ** 3, 0.15)
