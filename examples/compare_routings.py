"""Five routings, no routing and a CNN, on one stem and with like budgets, over four tasks.

Every contender has the same convolutions, about 100,000 weights above them, no decoder and no L2,
and takes the same steps. Each row runs in a process of its own, so that its memory is its own.
The timings come first, and need an idle machine.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import os
import platform
import sys
import time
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
from multimnist import overlap
from robustness import placed, warped

import keras_capsules as kc
from keras_capsules import layers, losses, routing

BATCH, STEM_FILTERS, HEAD_WEIGHTS, FEW_IMAGES = 64, 16, 100_000, 500
TIMED_STEPS = 60
# Each one's peak learning rate: the default of the built-in network that uses it. EM
# starts from smaller matrices here than there, so its rate was chosen on SVHN's validation images.
CONTENDERS = {
    "no routing": 5e-3,
    "dynamic": 5e-3,
    "self-attention": 3e-3,
    "inverted attention": 5e-3,
    "EM": 1e-2,
    "variational Bayes": 3e-3,
    "CNN": 1e-2,
}
TASKS = ("SVHN", "few images", "overlap", "affine")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--svhn", default="svhn_cropped")
parser.add_argument("--mnist", default="mnist")
parser.add_argument("--steps", type=int, default=400, help="for each task")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--test-images", type=int, default=2000, help="the most, for each task")
parser.add_argument("--output", type=Path, default=Path("runs/routings.json"))


def stem(x: Any) -> Any:
    """The layers of the compact stem, and a stride more if the grid is still over 8."""
    widths = [STEM_FILTERS * factor for factor in (1, 2, 2, 4, 4)]
    for filters, strides in zip(widths, (1 + (x.shape[1] > 32), 2, 1, 2, 1), strict=True):
        x = keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    return x


def scored(x: Any, several: bool) -> Any:
    return keras.layers.Activation("sigmoid" if several else "softmax")(keras.layers.Flatten()(x))


def head(name: str, x: Any, classes: int, several: bool) -> Any:
    """The class capsules as a classifier's encoder returns them; for the CNN, probabilities."""
    grid, channels = x.shape[1:3], x.shape[3]
    if name == "CNN":
        places = math.prod(-(-side // 2) for side in grid)
        filters = round(HEAD_WEIGHTS / (9 * channels + classes * places))
        x = keras.layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
        return scored(keras.layers.Dense(classes)(keras.layers.Flatten()(x)), several)
    if name in ("EM", "variational Bayes"):
        types = round(HEAD_WEIGHTS / (17 * channels + 16 * classes * math.prod(grid)))
        limit = math.sqrt(6 / (16 * (types + classes)))  # as in VariationalCapsNet
        own = {
            "routing": routing.EM() if name == "EM" else routing.VariationalBayes(),
            "kernel_initializer": keras.initializers.RandomUniform(-limit, limit),
        }
        x = layers.ConvMatrixCapsule(classes, grid, **own)(layers.PrimaryMatrixCapsule(types)(x))
        return x[:, 0, 0, :, 16], x[:, 0, 0, :, :16]
    how = {
        "no routing": routing.Dynamic(iterations=1, activation="e_squash"),
        "dynamic": routing.Dynamic(sharpness=1, activation="e_squash"),
        "self-attention": routing.SelfAttention(),
        "inverted attention": routing.InvertedAttention(),
    }[name]
    types = round(HEAD_WEIGHTS / (8 * channels + 5 * classes * 8 * 16))
    x = layers.PrimaryCapsule(types, 8, 1, activation="e_squash")(x)
    scale = min(24 * classes / (types * math.prod(grid)), 1)  # as with the paper's stem
    poses = layers.SharedCapsule(classes, 16, per_type=True, vote_scale=scale, routing=how)(x)
    if name == "inverted attention":
        return scored(keras.layers.Dense(1)(poses), several), poses
    return poses


def build(name: str, shape: tuple[int, ...], classes: int, several: bool, steps: int) -> Any:
    def encoder(pixels: Any) -> Any:
        return head(name, stem(pixels), classes, several)

    if name == "CNN":
        image, optimizer = (
            keras.Input(shape),
            kc.optimizers.ScheduledAdam(learning_rate=CONTENDERS[name]),
        )
        model = keras.Model(image, encoder(image / 255))
        optimizer.plan(0, steps)
        model.compile(optimizer, losses.CrossEntropyLoss(multi_label=several))
        return model
    model = kc.CapsuleClassifier(
        shape, classes, encoder=encoder, reconstruction_weight=0, multi_label=several
    )
    loss: Any = "auto"
    if name in ("inverted attention", "variational Bayes"):
        logits = name == "variational Bayes" and not several
        loss = losses.CrossEntropyLoss(multi_label=several, from_logits=logits)
    model.compile(loss=loss, learning_rate=CONTENDERS[name])
    return model


def task_data(task: str, args: argparse.Namespace, seed: int) -> tuple[Any, ...]:
    """Training images and labels for every step, test images and labels, and the classes."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    data = load(args.svhn, "--svhn") if task in TASKS[:2] else load(args.mnist, "--mnist")
    count = args.steps * BATCH
    classes, shown = len(data.class_names), slice(args.test_images)
    if task == "overlap":
        sets = overlap(data.train, count, rng), overlap(data.test, args.test_images, fixed)
        pairs = [(255 * x, np.eye(classes, dtype="float32")[y].sum(axis=0)) for x, _, y in sets]
        return *pairs[0], *pairs[1], classes
    pool = rng.permutation(len(data.train))[: FEW_IMAGES if task == "few images" else None]
    order = np.concatenate([rng.permutation(pool) for _ in range(-(-count // len(pool)))])[:count]
    x, test = np.asarray(data.train.images)[order], np.asarray(data.test.images[shown])
    if task == "affine":
        x, test = placed(x, rng), np.stack([warped(i, fixed) for i in placed(test, fixed)])
    return x, data.train.labels[order], test, data.test.labels[shown], classes


class Clock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.stamps: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.stamps.append(time.perf_counter())


def measure(name: str, args: argparse.Namespace, seed: int) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for task in TASKS:
        x, y, test, truth, classes = task_data(task, args, seed)
        keras.utils.set_random_seed(seed)
        model = build(name, x.shape[1:], classes, y.ndim == 2, args.steps)
        model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
        ranked = np.argsort(-model.predict(test, BATCH, verbose=0), axis=1)
        right = (
            ranked[:, 0] == truth if y.ndim == 1 else np.take_along_axis(truth, ranked[:, :2], 1)
        )
        row[task] = 100 * float(right.mean())
    return row


def cost(name: str) -> dict[str, Any]:
    """Of training on images of SVHN's size."""
    model, clock, rng = (
        build(name, (32, 32, 3), 10, False, TIMED_STEPS),
        Clock(),
        np.random.default_rng(0),
    )
    x = rng.integers(256, size=(TIMED_STEPS * BATCH, 32, 32, 3), dtype="uint8")
    model.fit(x, np.arange(len(x)) % 10, batch_size=BATCH, verbose=0, callbacks=[clock])
    rate = BATCH / float(np.median(np.diff(clock.stamps)))
    return {"parameters": model.count_params(), "images/s": rate, "peak GB": peak_gigabytes()}


def peak_gigabytes() -> float:
    if sys.platform == "win32":
        return math.nan
    import resource

    unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def in_own_process(*arguments: Any) -> dict[str, Any]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(*arguments).result()


def main() -> None:
    args = parser.parse_args()
    if args.steps < 2 or args.seeds < 1:
        parser.error("--steps must be at least 2, and --seeds at least 1")
    results, rows = Results(args), {name: [] for name in CONTENDERS}
    costs: dict[str, list[Any]] = {name: [] for name in CONTENDERS}
    for turn in range(args.seeds):  # in turns, as a shared machine's speed drifts
        for name, own in costs.items():
            own.append(results.row(f"cost of {name}", partial(in_own_process, cost, name), turn))
    for seed in range(args.seeds):
        for name, own in rows.items():
            own.append(results.row(name, partial(in_own_process, measure, name, args, seed), seed))
            print(f"{name}, seed {seed}: {own[-1]['seconds']} s", file=sys.stderr, flush=True)
    print(f"| | {' | '.join(TASKS)} | Parameters | Images/s | Peak GB |\n|{' --- |' * 8}")
    for name, own in rows.items():
        values = {key: np.array([row[key] for row in own]) for key in own[0]}
        usual = {key: np.median([row[key] for row in costs[name]]) for key in costs[name][0]}
        cells = [f"{values[task].mean():.1f} ± {values[task].std():.1f}" for task in TASKS]
        cells += [f"{usual[key]:,.0f}" for key in ("parameters", "images/s")]
        print(f"| {name} | {' | '.join(cells)} | {usual['peak GB']:.2f} |")


if __name__ == "__main__":
    main()
