"""Train matrix capsules on smallNORB's stereo pairs, prepared as in the paper."""

import argparse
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
parser.add_argument("--full", action="store_true", help="the 310K model in place of the 68K one")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--limit", type=int, help="the most training images to use")
parser.add_argument("--output-dir", default="runs/smallnorb")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

size = {} if args.full else {"conv_filters": 64, "capsule_types": (8, 16, 16)}
try:
    recipe = training.Recipe(model="matrix", arguments=size, epochs=args.epochs)
    training.distribution_strategy()
    pairs = load(args.data, viewpoints=args.viewpoints, limit=args.limit)
    training.train(pairs, args.output_dir, recipe=recipe, resume=args.resume)
except (ValueError, OSError) as error:
    sys.exit(f"error: {error}")
