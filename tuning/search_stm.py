"""Tune STM-CapsNet's shared matrices, margins, routing, loss weights and learning rate."""

import argparse
import os
import platform
import sys

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

sys.path.append(os.path.join(os.path.dirname(__file__), "..", "examples"))

import quiet_start  # noqa: F401

# isort: split

from keras_capsules import data, training, tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a path or a dataset's name (default: a Fashion-MNIST sample)")
parser.add_argument("--epochs", type=int, default=4, help="for each trial")
parser.add_argument("--limit", type=int, help="the most training images to use")
parser.add_argument("--output-dir", default="searches/stm")
parser.add_argument("--max-trials", type=int, default=10)
args = parser.parse_args()

try:
    tuning.search(
        data.load(args.data, limit=args.limit),
        args.output_dir,
        recipe=training.Recipe(model="stm", epochs=args.epochs),
        max_trials=args.max_trials,
        space={},  # to fix or narrow: {"routing_iterations": 3, "absent_weight": (0.3, 0.6)}
    )
except (ValueError, OSError) as error:
    sys.exit(f"error: {error}")
