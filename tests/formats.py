"""Small generated files in the formats of the public data sets."""

import gzip
import itertools
import struct

import numpy as np
import scipy.io
from helpers import separable


def write_idx(path, array):
    content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    content += array.astype("uint8").tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_svhn(folder):
    arrays = {}
    for seed, (split, count) in enumerate({"train": 60, "test": 20, "extra": 10}.items()):
        x, y = arrays[split] = separable(count, (32, 32, 3), 10, seed)
        labels = np.where(y == 0, 10, y).astype("uint8")[:, None]
        scipy.io.savemat(folder / f"{split}_32x32.mat", {"X": np.moveaxis(x, 0, 3), "y": labels})
    return arrays


def write_smallnorb(folder, suffix=""):
    """The left image is filled with its azimuth / 2, the right with 10 · instance + elevation."""
    for split, name, instances in (("training", "46789", (4, 9)), ("testing", "01235", (0,))):
        rows = np.array(list(itertools.product(range(5), instances, (2, 3), (4, 6, 28, 30))))
        fills = np.stack([rows[:, 3] * 5, rows[:, 1] * 10 + rows[:, 2]], axis=1)
        matrices = {
            "dat": np.broadcast_to(fills[..., None, None], (len(rows), 2, 96, 96)).astype("uint8"),
            "cat": rows[:, 0].astype("<i4"),
            "info": np.pad(rows[:, 1:], [(0, 0), (0, 1)]).astype("<i4"),
        }
        matrices["dat"][:, :, :2, :2] = rows[:, :1, None, None]  # outside the central crop
        for kind, matrix in matrices.items():
            shape = [*matrix.shape, 1, 1][: max(matrix.ndim, 3)]
            magic = 0x1E3D4C55 if kind == "dat" else 0x1E3D4C54
            content = (
                struct.pack(f"<{2 + len(shape)}i", magic, matrix.ndim, *shape) + matrix.tobytes()
            )
            path = folder / f"smallnorb-5x{name}x9x18x6x2x96x96-{split}-{kind}.mat{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)


def serve_downloads(tfds, monkeypatch, folder):
    """Let a real builder find the files that it would download in `folder`."""

    def download(manager, urls):
        return {
            key: folder / str(url).split("/")[-1].removesuffix(".gz") for key, url in urls.items()
        }

    monkeypatch.setattr(tfds.download.DownloadManager, "download", download)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", download)
