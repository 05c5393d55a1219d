"""Rebuild the shipped sample from Fashion-MNIST's IDX files.

python tools/make_sample.py /usr/share/datasets/fashion-mnist   # Debian: dataset-fashion-mnist
"""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np

from keras_capsules._files import staged
from keras_capsules.data._arrays import read_idx
from keras_capsules.data._formats import FASHION_CLASSES, SAMPLE

PER_CLASS = {"train": 600, "test": 100}


def main() -> None:
    source = read_idx(sorted(Path(sys.argv[1]).glob("*-ubyte*")), FASHION_CLASSES)
    arrays = {"class_names": np.array(FASHION_CLASSES)}
    for split, count in PER_CLASS.items():
        part = source.parts[split]
        first = np.concatenate([np.flatnonzero(part.labels == k)[:count] for k in range(10)])
        arrays[f"x_{split}"] = np.asarray(part.images)[np.sort(first), :, :, 0]
        arrays[f"y_{split}"] = part.labels[np.sort(first)].astype("uint8")
    # NumPy reads any zip archive of .npy files, and bzip2 fits more images than its own deflate.
    with staged(SAMPLE) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            np.save(content := io.BytesIO(), array)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content.getvalue(), zipfile.ZIP_BZIP2)


if __name__ == "__main__":
    main()
