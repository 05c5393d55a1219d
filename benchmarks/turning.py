"""The equivariant models, on data that has no up or down.

  losses DATA    the margin loss beside cross-entropy, on validation images
  models DATA    each model after the same processor time
  digits RUN     a run on MNIST, scored on test digits that are turned by any angle

The first two train on few images of each class. A finished run is stored in --output, and is not
repeated.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import ndimage
from smallnorb import kept

from keras_capsules import data, models, training
from keras_capsules.data._augment import augmented
from keras_capsules.task import Task, numbered_classes

BATCH, RATE, AUGMENT, TIMED_STEPS = 32, 5e-3, ("turn", "shift"), 60
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Equivariant capsules": ("equivariant", {}),
    "Equivariant capsules, 4 orientations": ("equivariant", {"orientations": 4}),
    "Equivariant CNN": ("cnn", {"stem": "equivariant"}),
    "Plain CNN": ("cnn", {}),
    "STM-CapsNet": ("stm", {}),
}
Arrays = tuple[np.ndarray, np.ndarray]


def few_of_each(args: argparse.Namespace, scored: str) -> tuple[Arrays, Arrays]:
    """Some training images of each of the largest classes, and all of theirs in another split."""
    loaded, rng = data.load(args.data), np.random.default_rng(0)
    train, other = loaded.train, getattr(loaded, scored)
    classes = np.argsort(-np.bincount(train.labels), kind="stable")[: args.classes]
    numbers = np.full(len(loaded.class_names), -1)
    numbers[classes] = np.arange(len(classes))
    each = (rng.permutation(np.flatnonzero(train.labels == k))[: args.images] for k in classes)
    rows, others = np.sort(np.concatenate(list(each))), np.flatnonzero(numbers[other.labels] >= 0)
    return (
        (train.images[rows], numbers[train.labels[rows]]),
        (other.images[others], numbers[other.labels[others]]),
    )


def built(name: str, arguments: dict[str, Any], train: Arrays, steps: int) -> keras.Model:
    """As the commands build it, with Muon, and with the compact stem if it does not turn."""
    arguments = arguments if name == "equivariant" else {"stem": "compact", **arguments}
    recipe = training.Recipe(model=name, arguments=arguments, muon=True, learning_rate=RATE)
    recipe, builder = training.resolve_model(recipe)
    task = Task(train[0].shape[1:], numbered_classes(train[1].max() + 1), (0, 255), False)
    model = training.build_model(
        training.complete_model_settings(recipe, builder, "image", False), builder, task
    )
    models.plan_optimizer(model, models.SchedulePlan(0, steps, steps))
    if isinstance(model, models.CapsuleClassifier):
        model.compile(model.optimizer, model.loss, schedule_steps=steps)
    return model


def seconds_for(steps: int, model: keras.Model, train: Arrays, seed: int) -> float:
    """Train, and return the processor time for each step but the first, which is traced."""
    rng, (images, labels) = np.random.default_rng(seed), train
    passes = [rng.permutation(len(labels)) for _ in range(steps * BATCH // len(labels) + 1)]
    for step, rows in enumerate(np.concatenate(passes)[: steps * BATCH].reshape(steps, BATCH)):
        model.train_on_batch(augmented(images[rows], AUGMENT, rng), labels[rows])
        if not step:
            started = time.process_time()
    return (time.process_time() - started) / max(steps - 1, 1)


def scored(
    name: str, arguments: dict[str, Any], splits: tuple[Arrays, Arrays], steps: int, seed: int
) -> dict[str, float]:
    keras.utils.set_random_seed(seed)
    (train, (images, labels)), model = splits, built(name, arguments, splits[0], steps)
    seconds = steps * seconds_for(steps, model, train, seed)
    right = model.predict(images, 128, verbose=0).argmax(axis=1) == labels
    return {"accuracy": 100 * right.mean(), "seconds": seconds, "weights": model.count_params()}


def title(args: argparse.Namespace, splits: tuple[Arrays, Arrays]) -> str:
    (_, train), (_, other) = splits
    return f"{args.data}, {train.max() + 1} classes, {len(train)} and {len(other)} images"


def losses(args: argparse.Namespace) -> None:
    splits = few_of_each(args, "validation")
    for name in args.models:
        for loss in ("margin", "cross_entropy"):
            key = f"{title(args, splits)}, {name}, {loss}, {args.steps} steps"
            run = functools.partial(scored, name, {"loss": loss}, splits, args.steps, 0)
            print(f"{key}: {kept(args.output, key, run)['accuracy']:.1f}%", flush=True)


def equal_time(args: argparse.Namespace) -> None:
    splits = few_of_each(args, args.split)
    for label, (name, arguments) in MODELS.items():
        key = f"{title(args, splits)} for {args.split}, {label}, {args.seconds} s"

        def step_time(name: str = name, arguments: dict[str, Any] = arguments) -> float:
            model = built(name, arguments, splits[0], TIMED_STEPS)
            return seconds_for(TIMED_STEPS, model, splits[0], 0)

        steps = max(round(args.seconds / kept(args.output, f"{key}, a step", step_time)), 1)
        run = functools.partial(scored, name, arguments, splits, steps)
        rows = [
            kept(args.output, f"{key}, seed {seed}", functools.partial(run, seed))
            for seed in range(args.seeds)
        ]
        found, seconds = ([row[part] for row in rows] for part in ("accuracy", "seconds"))
        print(
            f"{key}: {np.mean(found):.1f} ± {np.std(found):.1f}%, {rows[0]['weights']:,} weights, "
            f"{steps} steps in {np.mean(seconds):.0f} s",
            flush=True,
        )


def angle_errors(before: np.ndarray, after: np.ndarray, turns: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs((after - before - turns + 180) % 360 - 180))


def digits(args: argparse.Namespace) -> None:
    model = models.load_model(args.data)
    test = getattr(
        data.load(**json.loads((args.data / "run.json").read_text())["data"]), args.split
    )
    upright, own = test.images.astype("float32"), (np.arange(len(test)), test.labels)
    turns = np.random.default_rng(0).uniform(0, 360, len(test))
    turn = functools.partial(ndimage.rotate, reshape=False, order=1)
    turned = np.stack(list(map(turn, upright, turns)))
    right = model.predict(turned, 250, verbose=0).argmax(axis=1) == test.labels
    print(f"Accuracy at any angle: {right.mean():.2%}")
    if getattr(model, "has_angles", False):
        before, certainty = (x[own] for x in model.angles(upright, return_certainty=True))
        errors = angle_errors(before, model.angles(turned)[own], turns)
        print(f"Median error in following a turn: {np.median(errors):.1f}°")
        for rows in np.array_split(np.argsort(certainty), 3):
            low, high = certainty[rows].min(), certainty[rows].max()
            print(f"  at a certainty of {low:.2f} to {high:.2f}: {np.median(errors[rows]):.1f}°")
        for digit in np.unique(test.labels):
            angles = before[test.labels == digit]
            usual = np.angle(np.exp(1j * np.radians(angles)).mean(), deg=True)
            spread = np.median(angle_errors(usual, angles, np.zeros(1)))
            print(f"  upright digits {digit} lie a median of {spread:.0f}° from their mean angle")


def main() -> None:
    studies = {"losses": losses, "models": equal_time, "digits": digits}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path)
    parser.add_argument("--classes", type=int, help="how many of the largest (default: all)")
    parser.add_argument("--images", type=int, default=100, help="for training, of each class")
    parser.add_argument("--steps", type=int, default=500, help="for losses")
    parser.add_argument("--models", nargs="+", default=["equivariant", "stm"], help="for losses")
    parser.add_argument("--seconds", type=float, default=100, help="for models")
    parser.add_argument("--seeds", type=int, default=3, help="for models")
    parser.add_argument(
        "--split", choices=("test", "validation"), default="test", help="for models and digits"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/turning.json"))
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
