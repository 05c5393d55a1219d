"""One routing iteration against three, in the default recipe, each at its own learning rate.

The rate is chosen on the first seed's validation accuracy. Finished runs are not repeated.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from keras_capsules import data, training

RATES, SEEDS = (2.5e-3, 5e-3, 1e-2), (0, 1, 2)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data")
parser.add_argument("--output-dir", type=Path, default=Path("runs/iterations"))
args = parser.parse_args()
images = data.load(args.data)


def run(iterations: int, rate: float, seed: int) -> dict[str, Any]:
    folder = args.output_dir / f"{iterations}-{rate}-{seed}"
    recipe = training.Recipe(
        monitor="accuracy",
        arguments={"stem": "compact", "routing_iterations": iterations},
        muon=False,
        learning_rate=rate,
        seed=seed,
    )
    return training.train(images, folder, recipe=recipe, resume=True, verbose=False)


for iterations in (3, 1):
    tried = {rate: run(iterations, rate, SEEDS[0])["validation_accuracy"] for rate in RATES}
    rate = max(tried, key=tried.__getitem__)
    print(f"{iterations} iterations, validation accuracy by rate: {tried}")
    results = [run(iterations, rate, seed) for seed in SEEDS]
    results = [{**result, **(result.get("routing") or {})} for result in results]
    for key in (
        "validation_accuracy",
        "test_accuracy",
        "accuracy_without_routing",
        "largest_coupling",
    ):
        found = [result[key] for result in results if key in result]
        if found:
            print(f"  {key}: {found}, mean {statistics.mean(found):.4f}", flush=True)
