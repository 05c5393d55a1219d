"""Arrays of signals and volumes: what they are taken for, where they lie, and their changes."""

import tracemalloc
import zipfile

import numpy as np
import pytest

from keras_capsules import data
from keras_capsules.data import _store
from keras_capsules.data._augment import augmented
from keras_capsules.data._resizing import resize_linearly
from keras_capsules.data.layouts import _arrays

RNG = np.random.default_rng(0)
Y = np.arange(20) % 2


def values(kind, *shape):
    return {
        "pixels": RNG.integers(256, size=(20, *shape), dtype="uint8"),
        "unit": RNG.random((20, *shape)),
        "volts": RNG.normal(0, 1e-5, (20, *shape)),
        "counts": RNG.integers(5000, size=(20, *shape)),
        "12 bits": RNG.integers(4096, size=(20, *shape), dtype="uint16"),
    }[kind]


def load(folder, x, **options):
    np.savez(folder / "a.npz", x_train=x[:16], y_train=Y[:16], x_test=x[16:], y_test=Y[16:])
    return data.load(folder / "a.npz", **options)


@pytest.mark.parametrize(
    ("x", "stated", "shape", "kept"),
    [
        (values("volts", 100, 6), None, (100, 6), True),
        (values("counts", 100, 6), None, (100, 6), True),
        (values("unit", 100, 1), None, (100, 1), True),
        (values("unit", 187), None, (187, 1), True),
        (values("pixels", 100, 6), None, (100, 6, 1), True),
        (values("pixels", 100, 6), "signal", (100, 6), True),
        (values("unit", 100, 6), "image", (100, 6, 1), False),
        (values("volts", 6, 100), "signal", (6, 100), True),
        (values("pixels", 49), None, (7, 7, 1), True),
        (values("12 bits", 9, 8), None, (9, 8, 1), True),
        (values("volts", 9, 8, 3), None, (9, 8, 3), True),
        (values("pixels", 9, 9, 13), None, (9, 9, 13), True),
        (values("unit", 7, 7, 7), None, (7, 7, 7, 1), True),
        (values("pixels", 7, 7, 7), "image", (7, 7, 7), True),
        (values("pixels", 5, 7, 7), "volume", (5, 7, 7, 1), True),
        (values("counts", 5, 6, 7, 2), None, (5, 6, 7, 2), True),
    ],
)
def test_what_an_array_holds(tmp_path, x, stated, shape, kept):
    loaded = load(tmp_path, x, sample_kind=stated)
    assert loaded.image_shape == shape
    expected = np.float32(x[16:]) if kept else np.rint(x[16:] * 255)
    np.testing.assert_array_equal(loaded.test.images, expected.reshape(4, *shape))
    batch, _ = next(loaded.test.dataset().as_numpy_iterator())
    np.testing.assert_array_equal(batch, loaded.test.images, strict=True)


@pytest.mark.parametrize(
    "x", [values("volts", 6, 100), values("pixels", 5, 7, 7), values("pixels", 1, 7, 7, 7)]
)
def test_two_plausible_readings_are_refused(tmp_path, x):
    with pytest.raises(ValueError, match="--sample-kind"):
        load(tmp_path, x)


@pytest.mark.parametrize("x", [values("unit", 100, 6), values("volts", 8, 8), values("unit", 64)])
def test_a_doubtful_reading_gets_a_warning(tmp_path, x):
    with pytest.warns(UserWarning, match="are read as.*--sample-kind"):
        load(tmp_path, x)


def test_a_large_npy_file_stays_on_the_disk(tmp_path, monkeypatch):
    x = RNG.normal(size=(1000, 1000, 2))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", np.arange(1000) % 3)
    whole = data.load(tmp_path)
    monkeypatch.setattr(_store, "MIN_MAPPED_VALUES", x.size)
    monkeypatch.setattr(_store, "_CHUNK", 20_000)
    tracemalloc.start()
    mapped = data.load(tmp_path / "x.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert data.fingerprint(mapped) == data.fingerprint(whole)
    for index in (np.array([7, -1, 3]), (slice(2, 9), 0), 5):
        np.testing.assert_array_equal(mapped.train.images[index], whole.train.images[index])


def test_an_array_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(_arrays, "MAX_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", bytes(1001))  # no array: it is never opened
    with pytest.raises(ValueError, match=r"in one array.*\.npy"):
        data.load(tmp_path / "a.npz")


def test_resizing_is_linear_on_each_axis():
    def ramp(*sides):
        places = np.meshgrid(*((np.arange(n) + 0.5) / n for n in sides), indexing="ij")
        return np.stack(places, axis=-1).astype("float32")

    inner = (slice(1, -1),) * 3
    found = resize_linearly(ramp(12, 5, 7), (6, 10, 7, 3))
    np.testing.assert_allclose(found[inner], ramp(6, 10, 7)[inner], atol=1e-6)


SHAPES = [(31, 2), (11, 13, 2), (11, 13, 17, 2)]


def changed(name, shape):
    x = RNG.normal(-5, 1000, (12, *shape)).astype("float32")
    return x, np.asarray(augmented(x, [name], np.random.default_rng(1)))


@pytest.mark.parametrize("shape", SHAPES)
def test_shifting_moves_each_axis_and_repeats_the_border(shape):
    x, y = changed("shift", shape)
    reaches, moves = [max(side // 10, 1) for side in shape[:-1]], []
    for old, new in zip(x, y, strict=True):
        padded = np.pad(old, [*((r, r) for r in reaches), (0, 0)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, shape)
        same = (windows == new).reshape(*windows.shape[: len(reaches)], -1).all(axis=-1)
        moves.append(np.argwhere(same)[0])
    assert np.ptp(moves, axis=0).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["flip", "mirror"])
def test_mirroring(name, shape):
    x, y = changed(name, shape)
    ways = [tuple(np.flatnonzero(way)) for way in np.ndindex(*[2] * (len(shape) - 1))]
    used = [next(w for w in ways if (np.flip(a, w) == b).all()) for a, b in zip(x, y, strict=True)]
    assert set().union(*used) == set(range(len(shape) - 1)[-1 if name == "flip" else 0 :])


@pytest.mark.parametrize("shape", SHAPES)
def test_light_and_cutout_neither_clip_nor_round(shape):
    x, y = changed("light", shape)
    for old, new in zip(x[..., 0], y[..., 0], strict=True):
        slope, offset = np.polyfit(old.ravel(), new.ravel(), 1)
        np.testing.assert_allclose(new, slope * old + offset, atol=1e-2)
        assert 0.5 <= slope <= 1.5
    x, y = changed("cutout", shape)
    means = x.mean(axis=tuple(range(1, len(shape))), keepdims=True)
    np.testing.assert_allclose(y, np.where(x == y, x, means), atol=1e-2)
    assert 0.5 < (x != y).mean() * 3 ** (len(shape) - 1) < 1.2


def test_warp_stretches_a_signal_and_treats_all_slices_alike():
    ramp = np.tile(np.arange(-20, 21, dtype="float32")[:, None], (30, 1, 1))
    slopes = np.diff(augmented(ramp, ["warp"], np.random.default_rng(0))[:, 3:-3, 0])
    assert np.ptp(slopes, axis=1).max() < 1e-4
    assert (slopes.min(), slopes.max()) == pytest.approx((1 / 1.1, 1 / 0.9), abs=0.02)

    volumes = RNG.normal(size=(3, 4, 9, 7, 2)).astype("float32")
    whole = np.asarray(augmented(volumes, ["warp"], np.random.default_rng(0)))
    for depth in range(4):
        alone = augmented(volumes[:, depth], ["warp"], np.random.default_rng(0))
        np.testing.assert_allclose(whole[:, depth], alone, atol=1e-5)
