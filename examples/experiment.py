"""What the scripts share: loading, a resumable results file, and the plain CNN to compare."""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

import keras_capsules as kc


class Results:
    """A JSON file with a row for each trained model. A row that is there is not computed again."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.path: Path = args.output
        options = {name: value for name, value in vars(args).items() if name != "output"}
        machine = f"{platform.machine()}, {os.cpu_count()} cores"
        self.content: dict[str, Any] = {"options": options, "machine": machine, "rows": {}}
        if self.path.exists():
            try:
                self.content = json.loads(self.path.read_text())
                same = self.content["options"] == options
            except (ValueError, KeyError, TypeError):
                same = False
            if not same:
                sys.exit(f"error: {self.path} holds other results. Choose another --output.")

    def row(self, name: str, compute: Callable[[], dict[str, Any]], seed: int = 0) -> Any:
        rows, key = self.content["rows"], f"{name}, seed {seed}"
        if key not in rows:
            keras.backend.clear_session()
            keras.utils.set_random_seed(seed)
            started = time.perf_counter()
            rows[key] = {**compute(), "seconds": round(time.perf_counter() - started)}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_name(f".{self.path.name}.draft")
            draft.write_text(json.dumps(self.content, indent=2))
            draft.replace(self.path)
        return rows[key]


def load(source: str, flag: str = "--data", **options: Any) -> kc.data.ImageData:
    try:
        return kc.data.load(source, **options)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}\nName the data with {flag}.")


def adam(steps: int) -> keras.optimizers.Optimizer:
    """The schedule of `compile()`, for a model of our own."""
    peak, warm_up = 5e-3, -(-steps // 10)
    rate = keras.optimizers.schedules.CosineDecay(
        peak / warm_up, max(steps - warm_up, 1), 0.01, warmup_target=peak, warmup_steps=warm_up
    )
    return keras.optimizers.Adam(rate)


def pooled_cnn(shape: tuple[int, ...], classes: int, steps: int, stem_filters: int = 24) -> Any:
    """STM-CapsNet's compact stem, schedule and L2, with a pooled softmax head. It gives logits."""
    stm = kc.STMCapsNet(
        shape, classes, stem="compact", stem_filters=stem_filters, reconstruction_weight=0
    )
    features = keras.layers.GlobalAveragePooling2D()(stm.get_layer("attention").input)
    head = keras.layers.Dense(classes, kernel_regularizer=keras.regularizers.L2(stm.l2_weight))
    model = keras.Model(stm.input, head(features))
    model.compile(adam(steps), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def accuracy(model: Any, images: Any, labels: Any) -> float:
    return float((model.predict(images, 128, verbose=0).argmax(axis=1) == labels).mean())
