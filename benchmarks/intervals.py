"""How often the 95% intervals hold the true value, and how often `compare` parts equal models.

    python benchmarks/intervals.py [--trials 200]

The samples are simulated, with two classes whose logits are normal. So the true values are known.
"""

import argparse
import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy import special, stats

from keras_capsules.evaluation import Findings, Predictions, summarize

METRICS = ("accuracy", "balanced_accuracy", "auc")


@dataclasses.dataclass(frozen=True)
class Study:
    count: int
    share: float  # of the positive class
    gap: float  # between the classes' mean logits, in standard deviations
    group_size: int = 1  # a group has one label, and two thirds of the logits' variance
    folds: int = 0  # each fold's model has an offset, a scale and a quality of its own

    def true_values(self) -> dict[str, float]:
        recall = stats.norm.cdf(self.gap / 2)
        return dict(zip(METRICS, (recall, recall, stats.norm.cdf(self.gap / 2**0.5)), strict=True))

    def models(self, rng: np.random.Generator, count: int = 1) -> list[Predictions]:
        """Equally good models' answers on the same samples, among which both classes occur."""
        groups = np.arange(self.count) // self.group_size
        labels = np.zeros(self.count, int)
        while len(set(labels)) < 2:
            labels = (rng.random(groups[-1] + 1) < self.share).astype(int)[groups]
        folds = groups % self.folds if self.folds else np.zeros(self.count, int)

        def noise() -> np.ndarray:
            own = rng.normal(size=self.count)
            shared = rng.normal(size=groups[-1] + 1)[groups]
            return own if self.group_size == 1 else (own + 2**0.5 * shared) / 3**0.5

        def model(hardness: np.ndarray) -> Predictions:
            quality, offset, scale = rng.normal(size=(3, self.folds or 1))[:, folds] * bool(
                self.folds
            )
            errors = (hardness + noise()) / 2**0.5
            logits = (labels - 0.5) * self.gap * (1 + 0.1 * quality) + errors
            scores, probabilities = (
                special.expit(np.stack([-x, x], axis=1))
                for x in (logits, logits * np.exp(0.5 * scale) + offset)
            )
            return Predictions(
                np.array(["no", "yes"]),
                False,
                np.arange(self.count).astype(str),
                labels,
                scores,
                probabilities,
                groups if self.group_size > 1 else None,
                folds if self.folds else None,
            )

        hardness = noise()
        return [model(hardness) for _ in range(count)]


def coverage(study: Study, trials: int) -> dict[str, float]:
    rng, true, held = np.random.default_rng(0), study.true_values(), []
    for _ in range(trials):
        (found,) = study.models(rng)
        intervals = summarize(found.labels, found.probabilities, groups=found.groups)["intervals"]
        held.append([intervals[name][0] <= true[name] <= intervals[name][1] for name in METRICS])
    return dict(zip(METRICS, np.mean(held, axis=0), strict=True))


def false_alarms(study: Study, trials: int, metric: str) -> float:
    rng, parted = np.random.default_rng(0), 0
    for _ in range(trials):
        first, second = study.models(rng, 2)
        difference: Any = Findings([first]).difference(Findings([second]), metric)
        parted += not difference[1][0] <= 0 <= difference[1][1]
    return parted / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print("Samples, group size: least coverage of", ", ".join(METRICS))
    for count, size in itertools.product((20, 50, 150, 500), (1, 5)):
        kinds = itertools.product((0.5, 0.15), (1.0, 3.0))
        each = [coverage(Study(count, *kind, size), trials) for kind in kinds]
        least = (f"{min(found[name] for found in each):.1%}" for name in METRICS)
        print(f"{count}, {size}: {', '.join(least)}", flush=True)
    print("Samples, group size, folds: false differences in", ", ".join(METRICS))
    for count, size, folds in itertools.product((50, 500), (1, 5), (0, 5)):
        study = Study(count, 0.3, 1.5, size, folds)
        rates = (f"{false_alarms(study, trials // 2, name):.1%}" for name in METRICS)
        print(f"{count}, {size}, {folds}: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
