"""One routing iteration against three, in the default recipe, each at its own learning rate.

The rate is chosen on the first seed's validation accuracy. Finished runs are not repeated.
"""

import argparse
import json
import statistics
from pathlib import Path

from keras_capsules import data, training

RATES, SEEDS = (2.5e-3, 5e-3, 1e-2), (0, 1, 2)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data")
parser.add_argument("--output-dir", type=Path, default=Path("runs/iterations"))
args = parser.parse_args()
images = data.load(args.data)


def run(iterations: int, rate: float, seed: int) -> dict:
    folder = args.output_dir / f"{iterations}-{rate}-{seed}"
    recipe = training.Recipe(
        arguments={"routing_iterations": iterations}, learning_rate=rate, seed=seed
    )
    return training.train(images, folder, recipe=recipe, resume=True, verbose=False)


for iterations in (3, 1):
    tried = {rate: run(iterations, rate, SEEDS[0])["validation_accuracy"] for rate in RATES}
    rate = max(tried, key=tried.__getitem__)
    results = [run(iterations, rate, seed) for seed in SEEDS]
    print(f"{iterations} iterations, validation by rate {tried}")
    for split in ("validation", "test"):
        found = [result[f"{split}_accuracy"] for result in results]
        print(f"  {split}: {found}, mean {statistics.mean(found):.2%}")
    print("  routing:", json.dumps([result["routing"] for result in results]), flush=True)
