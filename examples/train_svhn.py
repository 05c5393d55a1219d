"""Train an STM-CapsNet on Street View House Numbers, and write a run folder."""

import argparse
import dataclasses
import os
import platform
import sys

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

from experiment import load

from keras_capsules import training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="svhn_cropped", help="or a folder with SVHN's .mat files")
parser.add_argument("--recipe", default="svhn-residual", help="or svhn, for the compact stem")
parser.add_argument("--epochs", type=int)
parser.add_argument("--limit", type=int, help="the most training images to use")
parser.add_argument("--output-dir", default="runs/svhn")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

try:
    recipe = training.load_recipe(args.recipe)
    if args.epochs is not None:
        recipe = dataclasses.replace(recipe, epochs=args.epochs)
    training.distribution_strategy()
    images = load(args.data, limit=args.limit)
    training.train(images, args.output_dir, recipe=recipe, resume=args.resume)
except (ValueError, OSError) as error:
    sys.exit(f"error: {error}")
