"""Which samples are copies of one another, whatever their names and whatever size they are read at.

A *hash* is that of the decoded values, so it finds exact copies. A *sketch* holds an image's
coarsest cosine waves and its mean colour, which saving it again or resizing it hardly changes.
Mirroring or rotating an image by quarters only changes the waves' signs and their order.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from PIL import Image
from scipy import sparse
from scipy.sparse import csgraph

from keras_capsules.data._resizing import GREY
from keras_capsules.data._store import in_chunks
from keras_capsules.task import Samples

_WAVES = 10  # along each side
SKETCH_SIZE = _WAVES**2 - 1 + 3
_ACROSS, _DOWN = np.divmod(np.arange(1, _WAVES**2), _WAVES)  # each wave's two frequencies
_TRANSPOSED = _DOWN * _WAVES + _ACROSS - 1  # the index of the wave that has them swapped
_MIN_SIDE, _SKETCHED_SIDE = 16, 64

# Distances between two sketches' waves, scaled to length 1. The two most similar digits of MNIST
# are over 0.05 apart. A photo and its JPEG copy at quality 75 are about 0.005 apart.
_NEAR, _NEAR_IN_A_CROWD, _SIMILAR = 0.04, 0.01, 0.1
_CROWD = 12  # more different but similar images look alike by nature, as handwritten ones do
_SHADE = 0.1  # by which copies' contrasts and mean colours may differ, as a share of the contrast
_FLAT = 1e-3  # of the mean: with less contrast, the waves are rounding errors
_ROUNDS, _MAX_BITS, _FIRST_WAVES = 4, 3, 12


class Identity(NamedTuple):
    hash: str
    sketch: np.ndarray  # empty for a sample that has none


NO_IDENTITY = Identity("", np.zeros(0, "float32"))


def _hashes(shape: tuple[int, ...], contents: Iterable[Any]) -> list[str]:
    seed = xxhash.xxh3_64_intdigest(str(shape).encode())
    return [xxhash.xxh3_128_hexdigest(content, seed) for content in contents]


def hashes(chunk: np.ndarray) -> list[str]:
    """Return each sample's hash. Equal values give equal hashes, whatever their type."""
    if chunk.dtype == np.uint8:
        return _hashes(chunk.shape[1:], np.ascontiguousarray(chunk))
    chunk = np.ascontiguousarray(chunk, "<f4")
    with np.errstate(invalid="ignore"):
        small = chunk.astype("uint8")
    whole = (small == chunk).reshape(len(chunk), -1).all(axis=1)
    return _hashes(chunk.shape[1:], ((small if fits else chunk)[k] for k, fits in enumerate(whole)))


@functools.lru_cache(maxsize=512)
def _waves(side: int) -> np.ndarray:
    """Return cosine waves, each of which gives the same sum for one picture at any size."""
    waves = np.cos(np.pi * (np.arange(side)[:, None] + 0.5) / side * np.arange(_WAVES)) / side
    return np.asarray(waves * np.where(np.arange(_WAVES), np.sqrt(2), 1), "float32")


@functools.lru_cache(maxsize=512)
def _along_rows(width: int, channels: int) -> np.ndarray:
    """Return the matrix that takes a row of pixels to its waves and its mean colour."""
    grey, colours = (GREY, np.eye(3)) if channels == 3 else (np.ones((1, 1)), np.ones((1, 3)))
    waves = np.kron(_waves(width), grey)
    return np.hstack([waves, np.tile(colours, (width, 1)) / width]).astype("float32")


def sketches(chunk: np.ndarray) -> np.ndarray:
    """Return each sample's sketch. Only grey and RGB images have one, unless they are tiny."""
    if chunk.ndim != 4 or chunk.shape[3] not in (1, 3) or min(chunk.shape[1:3]) < _MIN_SIDE:
        return np.zeros((len(chunk), 0), "float32")
    count, height, width, channels = chunk.shape
    rows = chunk.reshape(count * height, -1).astype("float32") @ _along_rows(width, channels)
    columns = rows.reshape(count, height, -1).transpose(0, 2, 1).reshape(-1, height)
    both = (columns @ _waves(height)).reshape(count, -1)
    return np.hstack([both[:, 1 : _WAVES**2], both[:, _WAVES**2 :: _WAVES]])


def stack_sketches(chunks: Sequence[np.ndarray]) -> np.ndarray:
    """Join chunks of sketches. Beside samples that have one, the others get zeros."""
    width = max(chunk.shape[1] for chunk in chunks)
    filled = [x if x.shape[1] == width else np.zeros((len(x), width), "f") for x in chunks]
    return np.concatenate(filled)


def identify_rows(arrays: Sequence[Samples]) -> tuple[list[str], np.ndarray]:
    """Return the hash and the sketch of each row of the arrays."""
    keys, chunks = [], []
    for chunk in (chunk for array in arrays for chunk in in_chunks(array)):
        keys += hashes(chunk)
        chunks.append(sketches(chunk))
    return keys, stack_sketches(chunks)


def identify_sample(values: np.ndarray) -> Identity:
    return Identity(hashes(values[None])[0], sketches(values[None])[0])


def identify_image(image: Image.Image, scaled: np.ndarray) -> Identity:
    """Identify an image. A large one is sketched from `scaled`, if that has kept enough pixels."""
    if image.mode not in ("L", "RGB") or max(image.size) <= _SKETCHED_SIDE:
        return identify_sample(np.atleast_3d(np.asarray(image)))
    shape = (image.height, image.width, len(image.mode))
    size = (min(image.width, _SKETCHED_SIDE), min(image.height, _SKETCHED_SIDE))
    if scaled.shape[2] < shape[2] or scaled.shape[0] < size[1] or scaled.shape[1] < size[0]:
        small = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)
        scaled = np.atleast_3d(np.asarray(small))
    return Identity(_hashes(shape, [image.tobytes()])[0], sketches(scaled[None])[0])


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return a number for each item, which it shares with all that a chain of pairs leads to."""
    links = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return np.asarray(csgraph.connected_components(links, directed=False)[1])


def first_of(keys: np.ndarray) -> np.ndarray:
    """Return for each row the first row that has the same key."""
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(first[which])


def first_copies(hashes: Iterable[str], sketches: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return for each sample the row of the first of its copies. One without a hash has none."""
    rows: dict[str, int] = {}
    first = np.array([rows.setdefault(h, k) if h else k for k, h in enumerate(hashes)])
    leaders = np.arange(len(first))
    distinct = np.flatnonzero(first == leaders)
    leaders[distinct] = distinct[near_copies(sketches[distinct], labels[distinct])]
    return leaders[first]


def near_copies(sketches: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Return for each of some different images the row of the first that it is a copy of.

    A mirrored, rotated or brightened image is a copy only if it has the same label, as that change
    may be just what tells two classes apart.
    """
    count = len(sketches)
    if not sketches.size:
        return np.arange(count)
    labels = np.zeros(count, int) - 1 if labels is None else labels
    pairs, distances = _similar_pairs(sketches, labels)

    def class_share(sets: np.ndarray) -> np.ndarray:
        sizes = np.bincount(sets)[sets]
        return np.where(sizes > _CROWD, sizes / np.bincount(labels + 1)[labels + 1], 0)

    # Copies stand apart from all other images. In a crowd, one image leads on to the next.
    around, near = components(count, pairs), components(count, pairs[distances < _NEAR])
    different = np.bincount(around[np.unique(near, return_index=True)[1]])[around]
    crowded = (different > _CROWD) | (class_share(near) > 0.5)
    limits = np.where(crowded[pairs[:, 0]], _NEAR_IN_A_CROWD, _NEAR)
    copies = components(count, pairs[distances < limits])
    return np.where(class_share(copies) > 0.5, np.arange(count), first_of(copies))


def _symmetries(waves: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the images' own waves, and then those of their seven rotations and mirror images."""
    for swapped in (waves, waves[:, _TRANSPOSED]):
        for odd in (0 * _DOWN, _ACROSS, _DOWN, _ACROSS + _DOWN):
            yield swapped * (1 - 2 * (odd % 2)).astype("float32")


def _similar_pairs(sketches: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of similar sketches, and each pair's distance. A label of -1 is unknown."""
    waves, colours = sketches[:, :-3], sketches[:, -3:]
    contrast = np.sqrt(np.einsum("ij,ij->i", waves, waves))
    rows = np.flatnonzero(contrast > _FLAT * np.abs(colours[:, 1]))
    a, b = rows[_candidate_pairs(waves, contrast, rows)]
    first, second = waves[a] / contrast[a, None], waves[b] / contrast[b, None]
    plain, *transformed = (np.linalg.norm(first - x, axis=1) for x in _symmetries(second))
    shade = np.maximum(np.abs(colours[a] - colours[b]).max(1), abs(contrast[a] - contrast[b]))
    # Brightening changes all colours by one factor and one offset.
    rest = colours[a] / contrast[a, None] - colours[b] / contrast[b, None]
    brightened = np.ptp(rest, axis=1) < _SHADE
    altered = (labels[a] == labels[b]) & (labels[a] >= 0) & brightened
    distances = np.where(altered, np.min([plain, *transformed], axis=0), plain)
    similar = distances < _SIMILAR
    distances = np.where(altered | (shade < _SHADE * contrast[a]), distances, _SIMILAR)
    return np.stack([a, b], 1)[similar], distances[similar]


def _candidate_pairs(waves: np.ndarray, contrast: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `(2, pairs)` of indices into the `rows`, which include nearly all pairs of copies.

    Near vectors lie on the same side of most planes. So in the order of their sides of 64 random
    planes they are usually neighbours, and a few such orders find nearly every pair. Mirrored and
    rotated copies are near in the waves' sizes, which neither change alters.
    """
    rng, pairs = np.random.default_rng(0), [np.empty((2, 0), int)]
    vectors = waves[rows]
    vectors /= contrast[rows, None]
    upper = np.flatnonzero(_ACROSS <= _DOWN)
    for by_size in (False, True) if len(rows) else ():
        if by_size:
            one, other = (np.abs(vectors[:, x]) for x in (upper, _TRANSPOSED[upper]))
            vectors = np.stack([np.maximum(one, other), np.minimum(one, other)], 2)
            vectors = vectors.reshape(len(rows), -1)
            vectors -= vectors.mean(axis=0)
        for _ in range(_ROUNDS):
            sides = vectors @ rng.standard_normal((vectors.shape[1], 64), "float32") > 0
            codes = np.packbits(sides).view(">u8").astype("uint64")
            order = np.argsort(codes, kind="stable")
            bits = np.bitwise_count(codes[order[1:]] ^ codes[order[:-1]])
            close = np.flatnonzero(bits <= _MAX_BITS * (1 + by_size))
            a, b = order[close], order[close + 1]
            # The first waves rule out most pairs at little cost.
            gaps = vectors[a, :_FIRST_WAVES] - vectors[b, :_FIRST_WAVES]
            pairs.append(np.stack([a, b])[:, np.einsum("ij,ij->i", gaps, gaps) < _SIMILAR**2])
    return np.concatenate(pairs, axis=1)


# Samples that share values, as overlapping windows of a signal and patches of a scene do.

_RUN, _DIFFERENT = 12, 6  # values in a row, of which so many differ, do not recur by chance
_PROBED_VALUES, _COMMON = 2**15, 0.2
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Overlaps(Protocol):
    """Which samples overlap one another."""

    @property
    def orders(self) -> list[np.ndarray]:
        """Ways to number the samples, in each of which overlapping ones are close."""

    @property
    def tiles(self) -> np.ndarray:
        """A number for each sample, which it shares with most of those that it overlaps."""

    def near(self, chosen: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that overlap any that the mask `chosen` holds."""


@dataclass(frozen=True)
class SharedValues:
    """The `Overlaps` that were found in the values themselves."""

    links: sparse.csr_array

    @property
    def orders(self) -> list[np.ndarray]:
        return [np.argsort(csgraph.reverse_cuthill_mckee(self.links, symmetric_mode=True))]

    @property
    def tiles(self) -> np.ndarray:
        return np.asarray(self.orders[0] // (1 + self.links.nnz // self.links.shape[0]))

    @property
    def recordings(self) -> np.ndarray:
        """A number for each sample, which is the same throughout a recording."""
        return np.asarray(csgraph.connected_components(self.links)[1])

    def near(self, chosen: np.ndarray) -> np.ndarray:
        return np.asarray(chosen | (self.links @ chosen.astype("int32") > 0))


def _run_hashes(values: np.ndarray) -> np.ndarray:
    """Return a hash of each run of `_RUN` values along the last axis."""
    bits = np.ascontiguousarray(values, "float32").view("uint32")
    count = bits.shape[-1] - _RUN + 1
    hashes = np.zeros((*bits.shape[:-1], count), "uint64")
    for start in range(_RUN):
        hashes += bits[..., start : start + count]
        hashes *= _ODD
    return hashes


def find_shared_values(samples: Samples, distinct: np.ndarray) -> SharedValues | None:
    """Look for each sample's corners within the others. `distinct` is false for a mere copy.

    Of two overlapping samples, one holds the start or the end of the other's first line.
    """
    count, *sides, channels = samples.shape
    size, line = math.prod(samples.shape[1:]), sides[-1] * channels
    # In 8-bit pictures, such runs do recur by chance.
    are_pictures = samples.dtype == np.uint8 and len(sides) > 1 and channels <= 4
    if line < 2 * _RUN or count < 2 or are_pictures:
        return None
    indices = np.r_[:_RUN, line - _RUN : line]
    corners = np.concatenate([x.reshape(len(x), -1)[:, indices] for x in in_chunks(samples)])
    corners = corners.reshape(-1, _RUN)
    varied = (np.diff(np.sort(corners), axis=1) != 0).sum(axis=1) >= _DIFFERENT
    owners = np.flatnonzero(varied & distinct.repeat(2))
    keys, first = np.unique(_run_hashes(corners[owners])[:, 0], return_index=True)
    if not len(keys):
        return None
    owners = owners[first]

    def pairs_in(rows: np.ndarray) -> np.ndarray:
        hashes = _run_hashes(samples[rows].reshape(len(rows), -1))
        indices = np.searchsorted(keys, hashes).clip(max=len(keys) - 1)
        row, at = np.nonzero(keys[indices] == hashes)
        other, is_end = np.divmod(owners[indices[row, at]], 2)
        shifted = at != is_end * (line - _RUN)  # a common beginning is no overlap
        return np.stack([rows[row], other])[:, shifted & (rows[row] != other)]

    step = max(_PROBED_VALUES // size, 8)
    probed = np.unique(np.linspace(0, count - 1, min(step, count), dtype=int))
    if len(np.unique(pairs_in(probed)[0])) < _COMMON * len(probed):
        return None
    pairs = np.hstack(list(map(pairs_in, np.array_split(np.arange(count), -(-count // step)))))
    links = sparse.csr_array((np.ones(pairs.shape[1], "int32"), tuple(pairs)), (count, count))
    return SharedValues(links + links.T)
