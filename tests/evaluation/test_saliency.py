"""Saliency maps, on data where the deciding position is known."""

import itertools

import keras
import numpy as np
import pytest
from helpers import assert_close, tiny_model

import keras_capsules as kc
from keras_capsules.evaluation import _saliency, saliency


def spotted(count, sides, seed):
    """Noise with a bright spot in class 1, and in both classes a dark spot that says nothing."""
    rng = np.random.default_rng(seed)
    x, labels = rng.normal(110, 6, (count, *sides, 1)), np.arange(count) % 2
    positions = np.indices(sides).reshape(len(sides), -1).T
    centres = rng.uniform(2, np.array(sides) - 3, (2, count, len(sides)))
    for k in range(count):
        dark, bright = (np.exp(-((positions - c[k]) ** 2).sum(axis=1) / 4) for c in centres)
        x[k] += np.where(labels[k] * bright > 0.1, 130 * bright, -90 * dark).reshape(*sides, 1)
    return x.astype("float32"), labels, centres[1]


def misses(maps, centres):
    peaks = [np.unravel_index(values.argmax(), values.shape) for values in maps]
    return np.linalg.norm(peaks - centres, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sides"),
    [("capsules", (20, 24)), ("plain", (20, 24)), ("capsules", (60,)), ("plain", (9, 10, 11))],
)
def test_the_map_finds_the_spot_and_changes_with_random_weights(kind, sides):
    if kind == "capsules":
        options = {"num_shared_matrices": 1, "routing_iterations": 2, "reconstruction_weight": 0}
        model = tiny_model("stm", (*sides, 1), 2, **options)
        model.compile(learning_rate=0.02)
    else:
        options = {"stem_filters": 4, "head_filters": 8, "average_over_places": True}
        model = kc.models.plain_cnn((*sides, 1), 2, **options)
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(*spotted(480, sides, 0)[:2], batch_size=16, epochs=3, verbose=0)
    x, labels, centres = (part[1::2] for part in spotted(24, sides, 1))
    maps = saliency(model, x, labels)
    assert maps.shape == (12, *sides)
    assert np.median(misses(maps, centres)) < 2

    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.permutation(weight.numpy().ravel()).reshape(weight.shape))
    changes = np.abs(saliency(model, x, labels) - maps).reshape(12, -1).max(axis=1)
    assert np.median(changes / maps.reshape(12, -1).max(axis=1)) > 0.7


@pytest.mark.parametrize(
    ("sides", "several"), [((45,), False), ((11, 4), True), ((7, 3, 2), False)]
)
def test_the_map_against_plain_loops(sides, several):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, *sides, 5)).astype("float32")
    last = keras.layers.Dense(3, "sigmoid" if several else "softmax")
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), last])
    model.pixel_range, model.multi_label = (-9, 9), several
    model.calibration = (0, 1)
    count = {1: 40, 2: 10, 3: 6}[len(sides)]

    def odds(sample, label):
        p = kc.models.to_probabilities(np.asarray(model(sample[None])), (0, 1), several)[0, label]
        return np.log(p / (1 - p))

    maps, predicted = saliency(model, x), np.asarray(model(x)).argmax(axis=1)
    sample, total, cover = x[1], np.zeros(sides), np.zeros(sides)
    for windows in itertools.product(*(_saliency._windows(side, count) for side in sides)):
        mask = np.prod(np.meshgrid(*windows, indexing="ij"), axis=0)
        median = np.median(sample, axis=tuple(range(len(sides))))
        hidden = sample * (1 - mask[..., None]) + median * mask[..., None]
        total += mask * (odds(sample, predicted[1]) - odds(hidden, predicted[1]))
        cover += mask
    assert_close(maps[1], total / cover, 1e-3)
    assert not np.allclose(saliency(model, x, (predicted + 1) % 3), maps)
    with pytest.raises(ValueError, match="one class for each sample"):
        saliency(model, x, np.ones((2, 3)))
