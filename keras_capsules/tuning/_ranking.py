"""A search's results as a table and a plot."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_tuner import Oracle
from keras_tuner.engine.hyperparameters import Choice, HyperParameter

from keras_capsules._files import atomic_path, warn_if_locked, write_csv
from keras_capsules.evaluation import aligned_table, metric_label
from keras_capsules.training import Settings
from keras_capsules.tuning._engine import lacked_memory, objective
from keras_capsules.tuning._search_space import SearchSpace


def ranked(oracle: Oracle, space: SearchSpace[Settings]) -> list[dict[str, Any]]:
    """A row for each trial, best first. Among equals the longer, then the earlier trial wins."""
    rows, score = [], objective(space.settings)
    for trial in oracle.trials.values():
        values, done = trial.hyperparameters.values, trial.status == "COMPLETED"
        rows.append(
            {
                "trial": int(trial.trial_id),
                "status": "completed" if done else "failed",
                score: round(trial.score, 6) if done else None,
                "epochs": values.get("tuner/epochs", space.settings.epochs),
                **space.decoded(values),
            }
        )
    return sorted(
        rows, key=lambda r: (r[score] is None, -(r[score] or 0), -r["epochs"], r["trial"])
    )


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return value if isinstance(value, str) else str(value).lower()

    return aligned_table(
        [list(rows[0]), *([text(value) for value in row.values()] for row in rows)]
    )


def write(rows: Sequence[dict[str, Any]], oracle: Oracle, folder: Path, score: str) -> None:
    """Write the table and the plot. Raises if no trial has a score."""
    again = "Repeating the command writes it."
    with warn_if_locked(folder / "trials.csv", again):
        write_csv(folder / "trials.csv", rows)
    remedy = "Narrow the space, such as to lower learning rates."
    if starved := sum(map(lacked_memory, oracle.trials.values())):
        remedy = (
            f"{starved} trial(s) ran out of memory. Free some and repeat the command, which tries "
            "them again; or search in a new folder with a lower --batch-size or --image-size."
        )
    if rows[0]["status"] != "completed":
        raise RuntimeError(f"All {len(rows)} trials failed. {remedy}")
    if starved:
        warnings.warn(remedy, RuntimeWarning, stacklevel=3)
    with warn_if_locked(folder / "trials.png", again):
        plot(rows, oracle.hyperparameters.space, folder / "trials.png", score)


def plot(
    rows: Sequence[Mapping[str, Any]],
    hyperparameters: Sequence[HyperParameter],
    path: Path,
    score: str,
) -> None:
    """The validation score against each hyperparameter."""
    from matplotlib.figure import Figure

    from keras_capsules.plotting import caption

    rows = [row for row in rows if row[score] is not None]
    lines = -(-len(hyperparameters) // 4)
    figure = Figure(figsize=(13, 3 * lines + 0.4), layout="constrained")
    panels = figure.subplots(lines, 4, sharey=True, squeeze=False)
    groups = (
        ("trials", rows, {"color": "tab:blue", "alpha": 0.6}),
        ("default", [r for r in rows if r["trial"] == 0], {"color": "black", "marker": "s"}),
        ("best", rows[:1], {"color": "tab:red", "marker": "*", "s": 140}),
    )
    for panel, hp in zip(panels.flat, hyperparameters, strict=False):
        choices = sorted(hp.values) if isinstance(hp, Choice) else []  # drawn evenly spaced
        words = isinstance(hp.default, str)  # JSON for values that are not numbers
        for name, members, style in groups:
            values = [json.dumps(row[hp.name]) if words else row[hp.name] or 0 for row in members]
            places = [choices.index(value) for value in values] if choices else values
            panel.scatter(places, [row[score] for row in members], label=name, **style)
        panel.set_xlabel(hp.name)
        if getattr(hp, "sampling", None) == "log":
            panel.set_xscale("log")
            panel.tick_params(axis="x", which="minor", labelbottom=False)
        elif choices:
            zero = "none" if hp.name == "num_shared_matrices" else "0"
            panel.set_xticks(
                range(len(choices)),
                [caption(c.strip('"')) if words else f"{c:g}" if c else zero for c in choices],
            )
    for panel in panels.flat[len(hyperparameters) :]:
        panel.remove()
    figure.supylabel(metric_label(score.replace("val_", "validation_")))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=90)
