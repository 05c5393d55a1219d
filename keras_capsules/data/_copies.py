"""Which samples are copies of one another: exact ones, and images saved again or resized."""

import numpy as np

# Two sketches are alike if their waves, scaled to length 1, are this close. The two most similar
# digits of MNIST are 0.054 apart. A photo and its JPEG copy at quality 75 are about 0.005 apart.
_NEAR = 0.04
_SHADE = 0.1  # by which their contrasts and mean colours may differ, as a share of the contrast
_FLAT = 1e-3  # of the mean: with less contrast, the waves are rounding errors
_CROWD = 12  # more different images than this that all look alike are no copies of one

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
    found = components(len(sketches), _near_pairs(sketches))
    _, first, sizes = np.unique(found, return_index=True, return_counts=True)
    return np.where(sizes[found] > _CROWD, np.arange(len(found)), first[found])


def _near_pairs(sketches: np.ndarray) -> np.ndarray:
    """Near sketches lie on the same side of most planes. So in the order of their sides of 64
    random planes they are usually neighbours, and a few such orders find nearly every pair."""
    waves, colours = sketches[:, :-3], sketches[:, -3:]
    contrast = np.sqrt(np.einsum("ij,ij->i", waves, waves))
    rows = np.flatnonzero(contrast > _FLAT * np.abs(colours[:, 1]))
    if len(rows) < len(waves):
        waves, colours, contrast = waves[rows], colours[rows], contrast[rows]
    coarse, rng = waves[:, :_FIRST] / contrast[:, None], np.random.default_rng(0)
    found = [np.empty((0, 2), int)]
    for _ in range(_ROUNDS if len(rows) else 0):
        sides = waves @ rng.standard_normal((waves.shape[1], 64), "float32") > 0
        codes = np.packbits(sides).view(">u8").astype("uint64")
        order = np.argsort(codes, kind="stable")
        close = np.flatnonzero(np.bitwise_count(codes[order[1:]] ^ codes[order[:-1]]) <= _MOST_BITS)
        pairs = np.stack([order[close], order[close + 1]])
        gaps = coarse[pairs[0]] - coarse[pairs[1]]  # which rule out most pairs at little cost
        a, b = pairs[:, np.einsum("ij,ij->i", gaps, gaps) < _NEAR**2]
        gaps = waves[a] / contrast[a, None] - waves[b] / contrast[b, None]
        shade = np.maximum(np.abs(colours[a] - colours[b]).max(1), abs(contrast[a] - contrast[b]))
        near = (np.linalg.norm(gaps, axis=1) < _NEAR) & (shade < _SHADE * contrast[a])
        found.append(np.stack([rows[a], rows[b]], 1)[near])
    return np.concatenate(found)
