"""The files of a run, and the order of writing that lets it resume after any crash."""

import contextlib
import dataclasses
import json
import math
import shutil
import zipfile
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_capsules import _migrate
from keras_capsules._files import (
    STAGING_PREFIX,
    atomic_path,
    is_occupied,
    read_json,
    shell_quote,
    warn_if_locked,
    write_csv,
    write_json,
)
from keras_capsules.data import (
    ImageData,
    fingerprint,
    load_arguments,
    sample_spec_of,
    write_sample_table,
)
from keras_capsules.evaluation import Predictions
from keras_capsules.models import CHECK_SAMPLES, save_model
from keras_capsules.task import preprocessing_config
from keras_capsules.training._settings import Settings

Results: TypeAlias = dict[str, Any]
"""The content of `results.json`."""

SAMPLES = "samples.csv"
_MAY_GROW = ("epochs", "seeds")
_PROGRESS_MEMBER = "run_progress.json"  # inside the checkpoint, where Keras ignores it


@dataclasses.dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    monitor: str = "accuracy"
    grace: int = 0  # the frozen epochs before any fine-tuning, in which patience does not run out
    validated: int = 0  # samples, by which fine-tuning is judged against those epochs
    may_stop: bool = False  # whether the schedules were set for a run that may end early
    eases_in: bool = False  # whether its first steps get the care that a very short run needs

    def _score(self, row: dict[str, float]) -> float:
        return row.get(f"val_{self.monitor}", 0.0)

    def best(self) -> dict[str, float]:
        """The latest of the epochs with the highest validation score. Without any, the last."""
        rows = self.history
        if self.validated and (frozen := rows[: self.grace]):
            kept = max(reversed(frozen), key=self._score)
            rows = [kept, *(row for row in rows[self.grace :] if self._improves(row, kept))]
        return max(reversed(rows), key=self._score)

    def _improves(self, tuned: dict[str, float], frozen: dict[str, float]) -> bool:
        """On few samples, a worse model often ties or wins by luck. Its loss then tells."""
        gain, before = self._score(tuned) - self._score(frozen), self._score(frozen)
        luck = 2 * math.sqrt(before * max(1 - before, 0) / self.validated)
        return gain > luck or (gain >= 0 and tuned["val_loss"] < frozen["val_loss"])

    def is_out_of(self, patience: int | None) -> bool:
        if patience is None or not self.history:
            return False
        first_best = max(self.history, key=self._score)
        return len(self.history) - max(first_best["epoch"], self.grace) >= patience


def plan_of(settings: Settings, data: ImageData) -> dict[str, Any]:
    """The content of `run.json`, with which `results.json` begins too."""
    return {"settings": settings.as_json(), **data_description(data)}


def data_description(data: ImageData) -> dict[str, Any]:
    """What a run or a search stores, besides `SAMPLES`, to read its data again."""
    form = sample_spec_of(data)
    return {
        "data": load_arguments(data),
        "form": {
            "shape": list(form.shape),
            "raw_values": form.raw,
            **preprocessing_config(form.reading),
        },
        "fingerprint": fingerprint(data),
    }


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "run.json"
        self.checkpoint = path / "checkpoint.keras"
        self.model = path / "model.keras"
        self.history = path / "history.csv"
        self.saved_model = path / "saved_model"
        self.tensorboard = path / "tensorboard"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.predictions = path / "predictions.npz"
        self.table = path / "predictions.csv"
        self.samples = path / CHECK_SAMPLES
        self.record = path / SAMPLES
        self.seen = path / "seen.npz"

    def fold(self, number: int) -> "RunFolder":
        return RunFolder(self.path / f"fold-{number}")

    def seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    def parts(self) -> list["RunFolder"]:
        """A study's seeds, or else its folds. A plain run has none."""
        settings = read_json(self.plan)["settings"] if self.plan.is_file() else {}
        if settings.get("seeds"):
            return [self.seed(settings["seed"] + k) for k in range(settings["seeds"])]
        return [self.fold(k + 1) for k in range(settings.get("folds") or 0)]

    def plain_runs(self) -> list["RunFolder"]:
        """Those that each hold one of a study's models. A plain run is its own."""
        return [run for part in self.parts() for run in part.plain_runs()] or [self]

    def how_to_resume(self, message: str) -> str:
        command = f"keras-capsules train --resume --output-dir {shell_quote(self.path)}"
        return f"{message} To go on: {command}"

    def check_free(self, overwrite: bool, backbone: str | None = None) -> None:
        """Refuse a folder in which a new run may not start."""
        if not is_occupied(self.path):
            return
        self._require_a_run()
        if not overwrite:
            raise FileExistsError(
                f"{self.path} holds a run. Choose another folder, or pass --resume to go on or "
                "--overwrite to replace it (in Python, resume=True or overwrite=True)."
            )
        if backbone and Path(backbone).resolve().is_relative_to(self.path.resolve()):
            raise ValueError(
                f"Overwriting {self.path} would destroy the backbone that this run starts "
                "from. Choose another folder."
            )

    def check_resumable(self, settings: Settings, data: ImageData) -> None:
        """Refuse a folder whose run is not the one that these would make."""
        if not is_occupied(self.path):
            return
        self._require_a_run()
        plan = read_json(self.plan)
        stored = Settings.stored_in(plan, data.sample_kind)
        finished = self.saved_model.exists() or self.results.exists()
        if finished and not (stored.is_study or self.latest()):
            raise ValueError(
                f"{self.path} has lost {self.checkpoint.name} and {self.model.name}, so it cannot "
                "go on, and was left as it is. Put one of them back, or start a new run."
            )
        if plan["fingerprint"] != fingerprint(data):
            raise ValueError(
                f"{self.path} was trained on other data or other splits ({plan['data']}). "
                + (
                    _migrate.explain_other_samples(plan)
                    or "Resume with that data, or start a new run."
                )
            )
        for name, (before, now) in stored.differences(settings).items():
            if not (name in _MAY_GROW and before and now and now > before):
                raise ValueError(
                    f"{self.path} was started with {name}={before!r}, not {now!r}. A resumed run "
                    "keeps its settings, and may only be given more epochs, or more of its seeds. "
                    "Leave out the option or the recipe that changes it, or start a new run."
                )

    def _require_a_run(self) -> None:
        if not self.plan.is_file():
            raise FileExistsError(
                f"{self.path} exists and is not a run folder. Choose a new or empty folder."
            )

    def finished(self, settings: Settings) -> Results | None:
        """The stored results, if they are those of a run of this length."""
        if not self.results.exists():
            return None
        results = read_json(self.results)
        same = all(results["settings"].get(x) == getattr(settings, x) for x in _MAY_GROW)
        return results if same else None

    def begin(self, settings: Settings, data: ImageData, overwrite: bool) -> None:
        """Record the plan and the samples. `overwrite` first removes a run's own files only."""
        plan = plan_of(settings, data)
        if overwrite:
            self._remove_parts()
        self._clear(overwrite)
        if self.record.exists() and read_json(self.plan)["fingerprint"] != plan["fingerprint"]:
            self.record.unlink()
        write_json(self.plan, plan)
        if not self.record.exists():
            write_sample_table(data, self.record)

    def _remove_parts(self) -> None:
        with contextlib.suppress(ValueError, KeyError):  # a damaged run can be overwritten too
            for part in self.parts():
                part.remove()

    def remove(self) -> None:
        """The run's own files, and its folder if that leaves it empty."""
        self._remove_parts()
        self._clear(True)
        self.plan.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _clear(self, wholly: bool) -> None:
        # Those that may be open in another program go first, so that a refusal costs nothing.
        viewed = [self.report, self.table, *[self.history, self.record] * wholly]
        outdated = [self.results, self.predictions, *self.path.glob(f"{STAGING_PREFIX}*")]
        rest = [self.checkpoint, self.model, self.samples, self.seen]
        rest += [self.saved_model, self.tensorboard]
        for path in viewed + outdated + rest * wholly:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def save(self, model: keras.Model, progress: Progress, path: Path | None = None) -> None:
        with atomic_path(path or self.checkpoint) as draft:
            save_model(model, draft)
            with zipfile.ZipFile(draft, "a") as archive:
                archive.writestr(_PROGRESS_MEMBER, json.dumps(dataclasses.asdict(progress)))

    def publish(self, progress: Progress) -> None:
        """Derive the history and the best model from a checkpoint taken at an epoch's end.

        Doing this again on resuming completes what a crash cut short.
        """
        if not self.checkpoint.exists():  # the run goes on from its best epoch
            with atomic_path(self.checkpoint) as draft:
                shutil.copyfile(self.model, draft)
        elif progress.best() is progress.history[-1]:
            with atomic_path(self.model) as draft:
                shutil.copyfile(self.checkpoint, draft)
        self.write_history(progress)

    def keep_samples(self, samples: np.ndarray) -> None:
        with atomic_path(self.samples) as draft:
            np.savez_compressed(draft, samples=samples)

    def write_results(self, results: Results) -> None:
        """A report that exists by now shows other results, or none."""
        self.report.unlink(missing_ok=True)
        write_json(self.results, results)

    def write_history(self, progress: Progress) -> None:
        with warn_if_locked(self.history, "The next epoch, or --resume, writes it whole."):
            write_csv(self.history, progress.history)

    def write_predictions(self, predictions: Predictions) -> None:
        predictions.save(self.predictions)
        with warn_if_locked(self.table, f"{self.predictions.name} holds the same."):
            predictions.write_table(self.table)

    def latest(self) -> Path | None:
        """The file to go on from. The best epoch's holds all that a checkpoint does."""
        return next((path for path in (self.checkpoint, self.model) if path.exists()), None)

    def progress(self, path: Path | None = None) -> Progress:
        path = path or self.checkpoint
        try:
            with zipfile.ZipFile(path) as archive:
                return Progress(**json.loads(archive.read(_PROGRESS_MEMBER)))
        except (zipfile.BadZipFile, KeyError) as error:
            remedy = "To go on from the best epoch, remove it."
            if path == self.model:
                remedy = "Put back the file that the run wrote, or start a new run."
            raise ValueError(f"{path} is damaged ({error}). {remedy}") from None
