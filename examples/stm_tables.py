"""STM-CapsNet's three tables, scaled down: iterations, each change ablated, shared matrices."""

import argparse
import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

import numpy as np
from experiment import Results, accuracy, load, pooled_cnn

import keras_capsules as kc

CHANGES_OFF = {
    "no attention": {"attention": False},
    "no sharing": {"num_shared_matrices": None},
    "squash for e-squash": {"activation": "squash"},
    "no L2": {"l2_weight": 0},
}
VARIANTS: dict[str, Any] = {
    "default": {},
    "softmax head": None,
    **CHANGES_OFF,
    "none of the four": {k: v for change in CHANGES_OFF.values() for k, v in change.items()},
    **{f"iterations: {n}": {"routing_iterations": n} for n in (1, 2, 5)},
    **{f"shared matrices: {n}": {"num_shared_matrices": n} for n in (1, 3, 12)},
    **{f"L2 weight: {w:g}": {"l2_weight": w} for w in (1e-5, 1e-3)},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="svhn_cropped")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--only", nargs="+", choices=VARIANTS, metavar="VARIANT", help="default: all")
parser.add_argument("--output", type=Path, default=Path("runs/stm-tables.json"))


def train(data: kc.data.ImageData, arguments: Any, epochs: int, seed: int) -> dict[str, Any]:
    batches = data.train.dataset(shuffle=True, augment=["shift"], seed=seed)
    shape, classes = data.image_shape, len(data.class_names)
    if arguments is None:
        model = pooled_cnn(shape, classes, epochs * len(batches))
    else:
        model = kc.STMCapsNet(shape, classes, stem="compact", **arguments)
        model.compile()
    model.fit(batches, epochs=epochs, shuffle=False, verbose=0)
    return {
        "parameters": int(model.count_params()),
        "validation": accuracy(model, data.validation.images, data.validation.labels),
        "test": accuracy(model, data.test.images, data.test.labels),
    }


def main() -> None:
    args = parser.parse_args()
    names = vars(args).pop("only") or VARIANTS
    results, data = Results(args), load(args.data)
    print("| Variant | Parameters | Validation, % | Test, % |\n| --- | --- | --- | --- |")
    for name in names:
        rows = [
            results.row(name, partial(train, data, VARIANTS[name], args.epochs, seed), seed)
            for seed in range(args.seeds)
        ]
        scores = ([100 * row[split] for row in rows] for split in ("validation", "test"))
        cells = [f"{np.mean(x):.1f} ± {np.std(x, ddof=len(x) > 1):.1f}" for x in scores]
        print(f"| {name} | {rows[0]['parameters']:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
