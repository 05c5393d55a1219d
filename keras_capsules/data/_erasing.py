"""Whether an augmentation erases what tells the classes apart.

A shift does so if the class is where an event lies, and a flip if it is which way an arrow points.
Each of a few hundred training samples is given the label of its nearest other sample, among plain
ones and then among augmented ones too. A harmless change only adds good neighbours. One that erases
the class adds neighbours that look the same and have another label.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_capsules.data._augment import augmented
from keras_capsules.data._resizing import resized
from keras_capsules.data._split import Split
from keras_capsules.data._store import blocks
from keras_capsules.task import kind_of

_SAMPLES, _DRAWS = 400, 24
_LARGEST_SIDE = {"signal": 512, "image": 32, "volume": 16}
_ROUNDING = 0.01  # of a standard deviation
_DEVIATIONS = 3  # by which the samples that turn wrong must outnumber those that turn right


def harmless(split: Split, names: Sequence[str]) -> tuple[str, ...]:
    rng, (*sides, channels) = np.random.default_rng(0), split.images.shape[1:]
    rows = np.sort(rng.permutation(len(split))[:_SAMPLES])
    shape = (*(min(n, _LARGEST_SIDE[kind_of(split.images.shape[1:])]) for n in sides), channels)
    samples = np.stack([resized(split.images[row].astype("float32"), shape) for row in rows])
    axes = tuple(range(samples.ndim - 1))
    samples = (samples - samples.mean(axes)) / np.maximum(samples.std(axes), 1e-12)
    labels = split.labels[rows].reshape(len(rows), -1)
    alike = (labels[:, None] == labels).all(axis=2)
    plain = _distances(samples, samples)

    def erases(name: str) -> bool:
        nearest = plain
        for _ in range(_DRAWS):
            changed = ops.convert_to_numpy(augmented(samples, [name], rng))
            nearest = np.minimum(nearest, _distances(samples, changed))
        before, after = (_have_right_neighbour(x, alike) for x in (plain, nearest))
        lost, gained = np.maximum([before - after, after - before], 0).sum(axis=1)
        return bool(lost - gained > _DEVIATIONS * math.sqrt(lost + gained))

    return tuple(name for name in names if not erases(name))


def are_standardized(split: Split) -> bool:
    """Whether all signals have one level and one amplitude, so that neither can be the class."""
    means, deviations = (
        np.concatenate([measure(block, axis=1, dtype="float64") for block in blocks(split.images)])
        for measure in (np.mean, np.std)
    )
    spread = np.maximum(np.ptp(means, axis=0), np.ptp(deviations, axis=0))
    return bool((spread <= _ROUNDING * deviations.mean(axis=0)).all())


def _distances(samples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Squared, from each sample to each of the others but its own."""
    a, b = (x.reshape(len(x), -1) for x in (samples, others))
    found = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T
    np.fill_diagonal(found, np.inf)
    return np.asarray(found)


def _have_right_neighbour(distances: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """For each sample, the share of its nearest neighbours, if several tie, that has its label."""
    nearest = distances <= distances.min(axis=1, keepdims=True) + 1e-3
    return np.asarray((nearest & alike).sum(axis=1) / nearest.sum(axis=1))
