"""A deep stack of routed layers with residual connections (Gugglberger et al., 2021).

A block adds its input to the output of two routed layers, after the squash and without weights.
"""

import argparse
import os
import platform
import sys
from typing import Any

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

import keras
from experiment import load

import keras_capsules as kc
from keras_capsules import layers, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a path or a dataset's name (default: a Fashion-MNIST sample)")
parser.add_argument("--blocks", type=int, default=3)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output-dir", default="runs/residual")


def routed(x: Any, capsules: int, dim: int) -> Any:
    return layers.DenseCapsule(capsules, dim)(layers.CapsuleNormalization()(x))


def block(x: Any) -> Any:
    _, capsules, dim = x.shape
    return keras.layers.Add()([x, routed(routed(x, capsules, dim), capsules, dim)])


def build(input_shape: tuple[int, ...], num_classes: int, blocks: int = 3) -> Any:
    def encoder(x: Any) -> Any:
        x = keras.layers.Conv2D(32, 5, 2, "same", activation="relu")(x)
        x = routed(layers.PrimaryCapsule(6, 8, 5, strides=2)(x), 16, 8)
        for _ in range(blocks):
            x = block(x)
        return routed(x, num_classes, 16)

    return kc.CapsuleClassifier(input_shape, num_classes, encoder=encoder)


def main() -> None:
    args = parser.parse_args()
    try:
        recipe = training.Recipe(arguments={"blocks": args.blocks}, epochs=args.epochs)
        training.train(load(args.data), args.output_dir, model=build, recipe=recipe)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
