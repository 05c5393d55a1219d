"""Validation accuracy against training time, for choosing the default recipe.

    python benchmarks/recipes.py DATA '{}' '{"muon": false, "arguments": {"stem": "compact"}}'

Each recipe is a `Recipe`'s fields as JSON. The last epoch is scored, so that a run of many epochs
gains nothing by picking among them. A finished run is stored in --output, and is not repeated.
"""

import argparse
import copy
import functools
import json
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from smallnorb import kept

from keras_capsules import data, training
from keras_capsules.export import predictor_of


class Clock(training.TensorCallback):
    """Processor time from the end of the first step, which is traced, to that of the last."""

    def __init__(self, progress: training.Progress) -> None:
        super().__init__()
        self.progress, self.stamps = progress, list[float]()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.progress.step += 1
        self.stamps.append(time.process_time())


def scored(loaded: data.ImageData, fields: dict[str, Any], images: int | None) -> dict[str, float]:
    table, part = loaded.train._table, copy.copy(loaded)
    table = table.iloc[np.random.default_rng(0).permutation(len(table))[:images]].sort_index()
    part.train, part.validation = (data.Split(x, loaded._decoded) for x in (table, table[:0]))
    recipe, builder = training.resolve_model(training.Recipe(**fields))
    settings, progress = training.complete_settings(recipe, builder, part), training.Progress()
    keras.utils.set_random_seed(settings.seed)
    model, clock = (
        training.build_model(settings, builder, training.task_for_data(part)),
        Clock(progress),
    )
    training.Trainer(settings, builder, part).fit(model, progress, [clock])
    held_out = loaded.validation
    right = predictor_of(model).scores(held_out.images).argmax(axis=1) == held_out.labels
    seconds = clock.stamps[-1] - clock.stamps[0]
    return {"accuracy": 100 * right.mean(), "steps": progress.step, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("recipes", nargs="+", type=json.loads)
    parser.add_argument("--images", type=int, help="for training (default: all)")
    parser.add_argument("--validation-fraction", type=float, default=0.1)
    parser.add_argument("--output", type=Path, default=Path("runs/recipes.json"))
    args = parser.parse_args()
    loaded = data.load(args.data, validation_fraction=args.validation_fraction)
    for fields in args.recipes:
        sizes = f"{args.images or len(loaded.train)} and {len(loaded.validation)} images"
        key = f"{args.data}, {sizes}, {json.dumps(fields)}"
        found = kept(args.output, key, functools.partial(scored, loaded, fields, args.images))
        print(
            f"{key}: {found['accuracy']:.1f}%, {found['steps']} steps in {found['seconds']:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
