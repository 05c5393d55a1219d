"""smallNORB beyond its official split: settings by left-out toys, and novel viewpoints.

Each finished run is stored in --output, and is not repeated.
"""

import argparse
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules import data, training
from keras_capsules.data.layouts import _public_sets

MODELS = {"Matrix capsules": "smallnorb-matrix", "STM-CapsNet": "smallnorb", "CNN": "smallnorb-cnn"}
LEFT_OUT = ((4, 9), (6, 8))  # of the training toys 4, 6, 7, 8 and 9
SCORED_TOYS = (3, 5)  # of the test toys 0, 1, 2, 3 and 5, whose viewpoints every copy has
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "Matrix capsules": {
        "3 iterations": {"routing_iterations": 3},
        "3 iterations, cutout": {"routing_iterations": 3, "cutout": True},
        "2 iterations": {"routing_iterations": 2},
        "1 iteration": {"routing_iterations": 1},
    },
    "STM-CapsNet": {
        "plain": {},
        "cutout": {"cutout": True},
        "L2 of 1e-3": {"l2_weight": 1e-3},
        "1 shared matrix": {"num_shared_matrices": 1},
    },
    "CNN": {
        "plain": {"dropout": 0},
        "cutout": {"dropout": 0, "cutout": True},
        "L2 of 1e-3": {"dropout": 0, "l2_weight": 1e-3},
        "dropout of 0.3": {"dropout": 0.3},
    },
}


class Chosen(data.Layout):
    """Some of the images of one official split, in the usual preparation."""

    name = "chosen"

    def __init__(self, images: Mapping[str, np.ndarray], rows: Mapping[str, np.ndarray]) -> None:
        self.images, self.rows = images, rows

    def read(self, path: Path, options: data.Options) -> data.Contents:
        return _public_sets.norb_contents(
            {k: _public_sets.norb_part(self.images, v) for k, v in self.rows.items()}
        )

    def claims(self, path: Path, options: data.Options) -> bool:
        return False

    def load(self, folder: Path) -> data.ImageData:
        data.register_layout(self)
        share = 0.1 if "validation" in self.rows else 0
        return data.load(folder, layout=self.name, validation_fraction=share)


def kept(output: Path, name: str, compute: Callable[[], Any]) -> Any:
    rows = json.loads(output.read_text()) if output.exists() else {}
    if name not in rows:
        keras.backend.clear_session()
        rows[name] = compute()
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(rows, indent=1))
    return rows[name]


def trained(pairs: data.ImageData, recipe: training.Recipe, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return training.train(pairs, folder, recipe=recipe, verbose=False, **options)


def settings(args: argparse.Namespace) -> None:
    """The last epoch's accuracy on toys that training left out. The test split is not read."""
    images = _public_sets.read_norb(args.data, "train")

    def score(toys: tuple[int, ...], recipe: training.Recipe) -> float:
        out = np.isin(images["instance"], toys)
        pairs = Chosen(images, {"train": ~out, "test": out}).load(args.data)
        return float(trained(pairs, recipe)["test_accuracy"])

    for model, variants in SETTINGS.items():
        usual = training.load_recipe(MODELS[model])
        for variant, changes in variants.items():
            recipe = dataclasses.replace(
                usual,
                arguments={
                    **usual.arguments,
                    **{k: v for k, v in changes.items() if k != "cutout"},
                },
                augment=["light", *["cutout"] * changes.get("cutout", False)],
                epochs=args.epochs or 4,
            )
            name = f"{model}, {variant}, {recipe.epochs} epochs"
            found = [
                kept(args.output, f"{name}, {toys}", functools.partial(score, toys, recipe))
                for toys in LEFT_OUT
            ]
            print(f"{name}: {' and '.join(f'{x:.1%}' for x in found)}", flush=True)


def errors_by_epoch(pairs: data.ImageData, recipe: training.Recipe) -> list[list[float]]:
    """At familiar viewpoints, which are the validation data, and at novel ones."""
    found = []

    class Novel(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
            answers = self.model.predict(pairs.test.images, 128, verbose=0).argmax(axis=1)
            found.append([1 - logs["val_accuracy"], float((answers != pairs.test.labels).mean())])

    trained(pairs, recipe, callbacks=[Novel()])
    return found


def matched(curves: list[list[list[float]]]) -> list[list[float]]:
    """Each model's epoch that is nearest to the familiar error that all of them reach."""
    target = max(min(familiar for familiar, _ in curve) for curve in curves)
    return [min(curve, key=lambda errors: abs(errors[0] - target)) for curve in curves]


def viewpoints(args: argparse.Namespace) -> None:
    images = _public_sets.read_norb(args.data, "test")
    scored, epochs = np.isin(images["instance"], SCORED_TOYS), args.epochs or 10
    for kind in ("novel-azimuth", "novel-elevation"):
        known = _public_sets.are_familiar(images, kind)
        rows = {"train": known & ~scored, "validation": known & scored, "test": ~known & scored}
        pairs, errors = Chosen(images, rows).load(args.data), []
        for seed in range(args.seeds):
            curves = []
            for model, name in MODELS.items():
                recipe = dataclasses.replace(training.load_recipe(name), epochs=epochs, seed=seed)
                run = functools.partial(errors_by_epoch, pairs, recipe)
                curves.append(
                    kept(args.output, f"{kind}, {model}, {epochs} epochs, seed {seed}", run)
                )
            errors.append(matched(curves))
        means, spreads = (100 * measure(errors, axis=0) for measure in (np.mean, np.std))
        for model, mean, spread in zip(MODELS, means, spreads, strict=True):
            cells = (f"{a:.1f} ± {b:.1f}" for a, b in zip(mean, spread, strict=True))
            print(f"| {kind} | {model} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("settings", "viewpoints"))
    parser.add_argument("data", type=Path, help="a folder with the six official files")
    parser.add_argument("--epochs", type=int, help="default: 4 for settings, 10 for viewpoints")
    parser.add_argument("--seeds", type=int, default=3, help="for viewpoints")
    parser.add_argument("--output", type=Path, default=Path("runs/smallnorb-studies.json"))
    args = parser.parse_args()
    (settings if args.study == "settings" else viewpoints)(args)


if __name__ == "__main__":
    main()
