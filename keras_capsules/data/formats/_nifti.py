"""NIfTI files. The axes run to the right, the front and the top, however they are stored."""

import numpy as np

from keras_capsules.data.formats._scan import Scan, medical, stated_spacing

SUFFIXES = (".nii", ".nii.gz")

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


def opened(name: str) -> Scan:
    nibabel = medical("nibabel")
    image = nibabel.load(name, mmap=False)
    if not 2 <= len(image.shape) <= 4:
        raise ValueError(f"its shape is {image.shape}; keep 2 to 4 axes")
    stored = (*image.shape, 1, 1)[:4]
    turns = nibabel.io_orientation(image.affine)
    axes = np.argsort(turns[:, 0]).tolist()
    for axis in [axis for axis in axes if stored[axis] == 1][:1]:  # one slice
        axes.remove(axis)
    shape, data = (*(stored[axis] for axis in axes), stored[3]), image.dataobj

    def values() -> np.ndarray:
        return nibabel.apply_orientation(np.asarray(data).reshape(stored), turns).reshape(shape)

    unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    spacing = stated_spacing(*unit * nibabel.affines.voxel_sizes(image.affine)[axes])
    scaled = (data.slope, data.inter) != (1, 0)
    deep = data.dtype != np.uint8 or scaled
    return Scan(shape, deep, values, 8 if scaled else data.dtype.itemsize, spacing)
