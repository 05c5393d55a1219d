"""Validation accuracy of stacks of routed layers, with and without their normalisation.

    python benchmarks/deep_stacks.py [DATA]

Each trains for 3 epochs on at most 6,000 images, with default initialisation and plain Adam.
"""

import argparse
import warnings

import keras

import keras_capsules as kc
from keras_capsules import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="default: the Fashion-MNIST sample")
parser.add_argument("--seeds", type=int, default=3)


def accuracy(data: kc.data.ImageData, depth: int, normalised: bool, seed: int) -> float:
    keras.utils.set_random_seed(seed)
    stack = [
        keras.Input(data.image_shape),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(32, 5, 2, activation="relu"),
        layers.PrimaryCapsule(6, 8, 5, strides=2),
    ]
    for size in [(16, 8)] * (depth - 1) + [(len(data.class_names), 12)]:
        stack.append(layers.DenseCapsule(*size, normalize=None if normalised else False))
    model = keras.Sequential([*stack, layers.CapsuleLength()])
    model.compile("adam", kc.losses.MarginLoss(), metrics=["accuracy"])
    batches = data.train.dataset(batch_size=32, shuffle=True, seed=seed)
    model.fit(batches, epochs=3, shuffle=False, verbose=0)
    return model.evaluate(data.validation.dataset(batch_size=500), verbose=0)[1]


def main() -> None:
    args = parser.parse_args()
    data = kc.data.load(args.data, limit=6000)
    warnings.filterwarnings("ignore", "The capsules' lengths have vanished")
    print("| Routed layers | `normalize=False`, % | Default, % |\n| --- | --- | --- |")
    for depth in (1, 2, 3, 6):
        cells = (
            ", ".join(f"{100 * accuracy(data, depth, on, seed):.1f}" for seed in range(args.seeds))
            for on in (False, True)
        )
        print(f"| {depth} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
