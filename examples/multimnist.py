"""MultiMNIST: name two overlapping digits, and reconstruct each one alone.

The decoder is added from the public layers, as it has a target for each digit.
"""

import argparse
import os
import platform
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

import keras
import numpy as np
from experiment import Results, load
from matplotlib.figure import Figure

import keras_capsules as kc

SHIFT, BATCH = 4, 128
BORDER = 2  # nearly always blank, and cut off so that the stem starts at full resolution
STEM: dict[str, Any] = {"stem": "compact", "l2_weight": 0, "pixel_range": (0, 1)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist")
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--learning-rate", type=float, default=5e-3)
parser.add_argument("--split", choices=("test", "validation"), default="test", help="to score")
parser.add_argument("--models", nargs="+", choices=("capsules", "CNN"), default=["capsules", "CNN"])
parser.add_argument("--test-images", type=int, default=20_000, help="pairs to score")
parser.add_argument("--output", type=Path, default=Path("runs/multimnist.json"))


def overlap(split: kc.data.Split, count: int, rng: np.random.Generator) -> tuple[Any, Any, Any]:
    """Images in 0..1; and their two source digits and two labels, each on a leading axis."""
    chosen = rng.integers(len(split), size=(2, count))
    while (same := split.labels[chosen[0]] == split.labels[chosen[1]]).any():
        chosen[1, same] = rng.integers(len(split), size=same.sum())
    size = split.images.shape[1]
    digits = np.zeros((2, count, size + 2 * SHIFT, size + 2 * SHIFT, 1), "float32")
    for place, index in np.ndenumerate(chosen):
        row, column = rng.integers(2 * SHIFT + 1, size=2)
        digits[place][row : row + size, column : column + size] = split.images[index] / 255
    return digits.sum(axis=0).clip(0, 1), digits, split.labels[chosen]


def muon(network: keras.Model, args: argparse.Namespace) -> keras.optimizers.Optimizer:
    """For the convolutions that read features. Adam trains the rest."""
    optimizer = kc.optimizers.ScheduledMuon(learning_rate=args.learning_rate)
    convolutions = [x for x in network.layers if isinstance(x, keras.layers.Conv2D)]
    optimizer.select(layer.kernel for layer in convolutions[1:])
    optimizer.plan(0, args.steps)
    return optimizer


def build(name: str, shape: Any, classes: int, args: argparse.Namespace) -> tuple[Any, Any]:
    """The model to train, which also takes the two labels; and the classifier inside it."""
    image, labels = keras.Input(shape), [keras.Input((), dtype="int32") for _ in range(2)]
    inner = keras.layers.Cropping2D(BORDER)(image)
    if name == "CNN":
        network = kc.models.plain_cnn(inner.shape[1:], classes, multi_label=True, **STEM)
        model = keras.Model(image, network(inner))
        model.compile(muon(network, args), "binary_crossentropy")
        return model, model
    network = kc.STMCapsNet(inner.shape[1:], classes, sharpness=1, reconstruction_weight=0, **STEM)
    found = network.scores_and_poses()(inner)
    decoder = kc.layers.CapsuleDecoder(shape, hidden_units=(128, 256))
    decoded = [decoder(kc.layers.CapsuleMask()([found["poses"], label])) for label in labels]
    model = keras.Model([image, *labels], [found["scores"], *decoded])
    weight = float(0.0005 * np.prod(shape))  # on each digit's summed squared error
    losses = [kc.losses.MarginLoss(), "mse", "mse"]
    model.compile(muon(network, args), losses, loss_weights=[1, weight, weight])
    return model, keras.Model(image, found["scores"])


def draw(images: Any, digits: Any, decoded: Any, guesses: Any, path: Path) -> None:
    """One digit is red and the other green."""
    figure = Figure(figsize=(len(images) + 0.4, 3.3), layout="constrained")
    panels = figure.subplots(3, len(images), squeeze=False)
    coloured = (np.concatenate([*pair, 0 * images], axis=-1) for pair in (digits, decoded))
    rows = zip(("input", "sources", "decoded"), (images.repeat(3, -1), *coloured), strict=True)
    for line, (label, pictures) in zip(panels, rows, strict=True):
        line[0].set_ylabel(label)
        for panel, picture in zip(line, pictures, strict=True):
            panel.imshow(picture, interpolation="nearest")
            panel.set(xticks=[], yticks=[])
    for panel, guess in zip(panels[2], guesses, strict=True):
        panel.set_xlabel(f"{guess[0]} and {guess[1]}")
    figure.savefig(path, dpi=80)


def measure(name: str, data: kc.data.ImageData, args: argparse.Namespace) -> dict[str, Any]:
    rng, classes = np.random.default_rng(0), len(data.class_names)
    images, digits, labels = overlap(getattr(data, args.split), args.test_images, rng)
    model, classifier = build(name, images.shape[1:], classes, args)

    def batches() -> Iterator[Any]:
        while True:
            x, sources, pair = overlap(data.train, BATCH, rng)
            both = np.eye(classes, dtype="float32")[pair].sum(axis=0)
            yield (x, both) if name == "CNN" else ((x, *pair), (both, *sources))

    model.fit(batches(), steps_per_epoch=args.steps, shuffle=False, verbose=0)
    guesses = classifier.predict(images, 128, verbose=0).argsort(axis=1)[:, -2:]
    found = (labels[:, :, None] == guesses).any(axis=2)
    if name != "CNN":
        crossed = (guesses[:, 0] == labels[1]) | (guesses[:, 1] == labels[0])
        guesses = np.where(crossed[:, None], guesses[:, ::-1], guesses)[:10]
        decoded = model.predict([images[:10], *guesses.T], verbose=0)[1:]
        args.output.parent.mkdir(parents=True, exist_ok=True)
        draw(images[:10], digits[:, :10], decoded, guesses, args.output.with_suffix(".png"))
    return {
        "parameters": classifier.count_params(),
        "digits_missed": 1 - float(found.mean()),
        "both_right": float(found.all(axis=0).mean()),
    }


def main() -> None:
    args = parser.parse_args()
    results, data = Results(args), load(args.data)
    for name in args.models:
        row = results.row(name, partial(measure, name, data, args))
        print(
            f"{name} ({row['parameters']:,} parameters): {row['digits_missed']:.1%} of digits "
            f"missed, both right in {row['both_right']:.1%} of images",
            flush=True,
        )


if __name__ == "__main__":
    main()
