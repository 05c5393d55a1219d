"""Train on six classes of each data set, and measure what familiarity keeps and rejects.

The foreign images of each set are those of the next one, brought to its size and channels.
"""

import argparse
import tempfile

import numpy as np
from sklearn.metrics import roc_auc_score

import keras_capsules as kc

KNOWN, THRESHOLD = 6, 0.05

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="two or more data sets of small images")
parser.add_argument("--models", nargs="+", default=["stm", "cnn"])
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

print("| Data | Model | Accuracy | Kept | Noise | Other set | Blank | AUROC, new classes |")
print("| --- " * 8 + "|")
for source, other in zip(args.data, [*args.data[1:], args.data[0]], strict=True):
    whole, arrays = kc.data.load(source, seed=args.seed), {}
    for name, split in (("train", whole.train), ("val", whole.validation), ("test", whole.test)):
        known = np.flatnonzero(split.labels < KNOWN)
        arrays |= {f"x_{name}": split.images[known], f"y_{name}": split.labels[known]}
    *size, channels = shape = whole.image_shape
    rng = np.random.default_rng(args.seed)
    foreign = [
        rng.integers(256, size=(1000, *shape), dtype="uint8"),
        kc.data.load(other, image_size=size, channels=channels).test.images[:2000],
        np.ones((256, *shape), "uint8") * np.arange(256, dtype="uint8")[:, None, None, None],
    ]
    new_classes = whole.test.images[np.flatnonzero(whole.test.labels >= KNOWN)]
    for name in args.models:
        recipe = kc.training.Recipe(model=name, seed=args.seed)
        with tempfile.TemporaryDirectory() as folder:
            results = kc.training.train(kc.data.load(arrays), folder, recipe=recipe, verbose=False)
            model = kc.load_model(folder)
        ordinary, new, *others = (
            model.familiarity(x, batch_size=128) for x in (arrays["x_test"], new_classes, *foreign)
        )
        shares = [(ordinary >= THRESHOLD).mean(), *((x < THRESHOLD).mean() for x in others)]
        auroc = roc_auc_score(np.repeat([1, 0], [len(ordinary), len(new)]), np.r_[ordinary, new])
        cells = [f"{share:.1%}" for share in (results["test_accuracy"], *shares)]
        print(f"| {source} | {name} | {' | '.join(cells)} | {auroc:.3f} |", flush=True)
