"""How many re-saved and resized images the loader recognises, and how many others it joins."""

import argparse
import io

import numpy as np
from PIL import Image

from keras_capsules import data
from keras_capsules.data import _copies, _identity


def as_jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


CHANGES = {
    "JPEG at quality 75": as_jpeg,
    "twice the size": lambda image: image.resize((image.width * 2, image.height * 2)),
    "three quarters": lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="images of one size")
pool = data.load(parser.parse_args().data)._pool
known, copies = pool.roster.sketches, pool.roster.copies
print(f"{(copies != np.arange(len(copies))).sum()} of {len(copies):,} images were joined")

rows = np.sort(np.random.default_rng(0).permutation(len(copies))[:1000])
for name, change in CHANGES.items():
    changed = [np.atleast_3d(change(Image.fromarray(x.squeeze()))) for x in pool.images[rows]]
    found = _copies.alike(np.vstack([known, _identity.sketches(np.stack(changed))]))
    print(f"{name}: {(found[len(known) :] == found[rows]).mean():.1%} recognised")
