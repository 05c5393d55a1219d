"""Rebuild the shipped sample from Fashion-MNIST's IDX files.

python tools/make_sample.py /usr/share/datasets/fashion-mnist   # Debian: dataset-fashion-mnist
"""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np

from keras_capsules._files import atomic_path
from keras_capsules.data import Options
from keras_capsules.data.layouts import SAMPLE, Idx
from keras_capsules.data.layouts._public_sets import FASHION_CLASSES

PER_CLASS = {"train": 600, "test": 100}


def main() -> None:
    source = Idx().read(Path(sys.argv[1]), Options())
    arrays = {"class_names": np.array(FASHION_CLASSES)}
    for split, count in PER_CLASS.items():
        part = source.parts[split]
        first = np.concatenate([np.flatnonzero(part.labels == k)[:count] for k in range(10)])
        arrays[f"x_{split}"] = part.samples[np.sort(first)]
        arrays[f"y_{split}"] = part.labels[np.sort(first)].astype("uint8")
    # NumPy reads any zip archive of .npy files, and bzip2 fits more images than its own deflate.
    with atomic_path(SAMPLE) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            np.save(content := io.BytesIO(), array)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content.getvalue(), zipfile.ZIP_BZIP2)


if __name__ == "__main__":
    main()
