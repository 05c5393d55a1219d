"""How fast a run's batches are delivered, with each augmentation.

    python benchmarks/input_speed.py [DATA]

The batches take the way that they take in `train`, but no model waits for them. Without DATA they
come from 4,000 random colour images of 128 px.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hardware
import keras
import numpy as np

import keras_capsules as kc
from keras_capsules.data._augment import AUGMENTATIONS
from keras_capsules.training import _devices

BATCH = 64

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", nargs="?")
parser.add_argument("--steps", type=int, default=40, help="in each of the rounds")
parser.add_argument("--rounds", type=int, default=5)


def random_data() -> kc.data.ImageData:
    images = np.random.default_rng(0).integers(256, size=(4000, 128, 128, 3), dtype="uint8")
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "random.npz"), x=images, y=np.arange(len(images)) % 10)
        return kc.data.load(file)


def batches(model: Any, data: kc.data.ImageData, augment: list[str]) -> Iterator[Any]:
    recipe = kc.training.Recipe(batch_size=BATCH, augment=augment)
    settings = kc.training.complete_settings(*kc.training.resolve_model(recipe), data)
    return map(kc.training.fit_arguments(model, settings, data)["x"].__getitem__, itertools.count())


def rate(source: Iterator[Any], steps: int) -> float:
    def take(count: int) -> None:
        for images, _ in itertools.islice(source, count):
            keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(images)[0, 0, 0])  # waits

    take(4)  # to compile
    started = time.perf_counter()
    take(steps)
    return BATCH * steps / (time.perf_counter() - started)


def main() -> None:
    args, started = parser.parse_args(), time.perf_counter()
    data = kc.data.load(args.data) if args.data else random_data()
    print(
        f"{len(data.train):,} images of {data.image_shape}, loaded in "
        f"{time.perf_counter() - started:.0f} s; {_devices.describe(None)}, "
        f"{keras.config.backend()}\n\n| Augmentation | Images a second |\n| --- | --- |"
    )
    model = kc.STMCapsNet(data.image_shape, len(data.class_names), stem="compact")
    model.compile()
    for augment in ([], *([name] for name in AUGMENTATIONS), list(AUGMENTATIONS)):
        source = batches(model, data, augment)
        median = statistics.median(rate(source, args.steps) for _ in range(args.rounds))
        print(f"| {', '.join(augment) or 'none'} | {median:,.0f} |", flush=True)
    print(f"\nPeak memory: {hardware.peak_bytes() / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
