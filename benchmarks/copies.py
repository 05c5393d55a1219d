"""How many changed copies the loader recognises, and how many others it joins."""

import argparse
import io

import numpy as np
from PIL import Image, ImageOps

from keras_capsules import data
from keras_capsules.data import _copies


def as_jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


CHANGES = {
    "JPEG at quality 75": as_jpeg,
    "twice the size": lambda image: image.resize((image.width * 2, image.height * 2)),
    "three quarters": lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
    "mirrored": ImageOps.mirror,
    "turned by a quarter": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "a fifth darker": lambda image: image.point(lambda value: round(value * 0.8)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="images of one size")
loaded = data.load(parser.parse_args().data)
decoded, copies = loaded._decoded, loaded._table["copy"].sort_index().to_numpy()
known, labels = decoded.sketches, np.asarray(decoded.labels)
print(f"{(copies != np.arange(len(copies))).sum()} of {len(copies):,} images were joined")

rows = np.sort(np.random.default_rng(0).permutation(len(copies))[:1000])
for name, change in CHANGES.items():
    changed = [np.atleast_3d(change(Image.fromarray(x.squeeze()))) for x in decoded.images[rows]]
    sketches = np.vstack([known, _copies.sketches(np.stack(changed))])
    found = _copies.near_copies(sketches, np.r_[labels, labels[rows]])
    print(f"{name}: {(found[len(known) :] == found[rows]).mean():.1%} recognised")
