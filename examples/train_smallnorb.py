"""Train a named recipe on all five training toys of smallNORB, prepared as in the paper."""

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
parser.add_argument("--data", default="smallnorb", help="or a folder with the six official files")
parser.add_argument(
    "--viewpoints", choices=("all", "novel-azimuth", "novel-elevation"), default="all"
)
parser.add_argument("--recipe", default="smallnorb-matrix", help="or smallnorb, or smallnorb-cnn")
parser.add_argument("--full", action="store_true", help="the paper's network, of 310K weights")
parser.add_argument("--epochs", type=int, help="default: the recipe's")
parser.add_argument("--limit", type=int, help="the most training images to use")
parser.add_argument("--output-dir", default="runs/smallnorb")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

try:
    recipe = training.load_recipe("paper-matrix" if args.full else args.recipe)
    recipe = dataclasses.replace(recipe, epochs=args.epochs or (50 if args.full else recipe.epochs))
    training.distribution_strategy()
    pairs = load(args.data, viewpoints=args.viewpoints, limit=args.limit, validation_fraction=0)
    training.train(pairs, args.output_dir, recipe=recipe, resume=args.resume)
except (ValueError, OSError) as error:
    sys.exit(f"error: {error}")
