"""A default run on a backbone, beside logistic regression on the backbone's frozen features.

The regression takes the features' mean over the positions, and learns from the validation samples
too, as it chooses nothing on them.
"""

import argparse
import tempfile

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="small sets of photos")
parser.add_argument("--backbone", default="hf://facebook/dinov2-small")
parser.add_argument("--side", type=int, default=168, help="at which large photos are loaded")
args = parser.parse_args()

for source in args.data:
    data = kc.data.load(source, large_image_size=(args.side, args.side))
    stem = kc.models.load_backbone(args.backbone, data.image_shape)
    pooling = keras.layers.GlobalAveragePooling2D()
    extractor = keras.Sequential([keras.Input(data.image_shape), stem, pooling])
    *known, test = (
        extractor.predict(split.images[:], verbose=0)
        for split in (data.train, data.validation, data.test)
    )
    labels = np.concatenate([data.train.labels, data.validation.labels])
    probe = LogisticRegression(max_iter=2000).fit(np.concatenate(known), labels)
    with tempfile.TemporaryDirectory() as folder:
        recipe = kc.training.Recipe(backbone=args.backbone)
        results = kc.training.train(data, folder, recipe=recipe, verbose=False)
    print(
        f"{source}: the run {results['test_accuracy']:.1%} (epoch {results['best_epoch']} of "
        f"{results['epochs_run']}), the probe {probe.score(test, data.test.labels):.1%}, "
        f"on {len(test):,} test images",
        flush=True,
    )
