"""Which samples are copies of one another: exact ones, and images saved again or resized."""

import numpy as np

# Distances between two sketches' waves, scaled to length 1. The two most similar digits of MNIST
# are over 0.05 apart. A photo and its JPEG copy at quality 75 are about 0.005 apart.
_NEAR, _NEAR_IN_A_CROWD, _SIMILAR = 0.04, 0.01, 0.1
_CROWD = 12  # more similar images than this look alike by nature, as parts on a belt do
_SHADE = 0.1  # by which copies' contrasts and mean colours may differ, as a share of the contrast
_FLAT = 1e-3  # of the mean: with less contrast, the waves are rounding errors

_ROUNDS, _MOST_BITS, _FIRST = 4, 3, 12


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each item, which it shares with those it is paired with, and their partners."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return np.asarray(csgraph.connected_components(links, directed=False)[1])


def copy_numbers(hashes: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """For each sample the row of the first of its copies. One without a hash has no copies."""
    seen: dict[str, int] = {}
    first = np.array([seen.setdefault(h, k) if h else k for k, h in enumerate(hashes.tolist())])
    distinct = np.flatnonzero(first == np.arange(len(first)))
    leaders = np.arange(len(first))
    leaders[distinct] = distinct[alike(sketches[distinct])]
    return leaders[first]


def alike(sketches: np.ndarray) -> np.ndarray:
    """For each of some different images, the row of the first that it is a copy of."""
    if not sketches.size:
        return np.arange(len(sketches))
    pairs, distances = _near_pairs(sketches)
    around = components(len(sketches), pairs)
    crowded = np.bincount(around)[around[pairs[:, 0]]] > _CROWD
    found = components(len(sketches), pairs[distances < np.where(crowded, _NEAR_IN_A_CROWD, _NEAR)])
    _, first, sizes = np.unique(found, return_index=True, return_counts=True)
    return np.where(sizes[found] > _CROWD, np.arange(len(found)), first[found])


def _near_pairs(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those that are at least `_SIMILAR`, and their distances.

    Near sketches lie on the same side of most planes. So in the order of their sides of 64 random
    planes they are usually neighbours, and a few such orders find nearly every pair.
    """
    waves, colours = sketches[:, :-3], sketches[:, -3:]
    contrast = np.sqrt(np.einsum("ij,ij->i", waves, waves))
    rows = np.flatnonzero(contrast > _FLAT * np.abs(colours[:, 1]))
    if len(rows) < len(waves):
        waves, colours, contrast = waves[rows], colours[rows], contrast[rows]
    coarse, rng = waves[:, :_FIRST] / contrast[:, None], np.random.default_rng(0)
    found, distances = [np.empty((0, 2), int)], [np.empty(0)]
    for _ in range(_ROUNDS if len(rows) else 0):
        sides = waves @ rng.standard_normal((waves.shape[1], 64), "float32") > 0
        codes = np.packbits(sides).view(">u8").astype("uint64")
        order = np.argsort(codes, kind="stable")
        close = np.flatnonzero(np.bitwise_count(codes[order[1:]] ^ codes[order[:-1]]) <= _MOST_BITS)
        pairs = np.stack([order[close], order[close + 1]])
        gaps = coarse[pairs[0]] - coarse[pairs[1]]  # which rule out most pairs at little cost
        a, b = pairs[:, np.einsum("ij,ij->i", gaps, gaps) < _SIMILAR**2]
        apart = np.linalg.norm(waves[a] / contrast[a, None] - waves[b] / contrast[b, None], axis=1)
        shade = np.maximum(np.abs(colours[a] - colours[b]).max(1), abs(contrast[a] - contrast[b]))
        similar = apart < _SIMILAR
        found.append(np.stack([rows[a], rows[b]], 1)[similar])
        distances.append(np.where(shade < _SHADE * contrast[a], apart, _SIMILAR)[similar])
    return np.concatenate(found), np.concatenate(distances)
