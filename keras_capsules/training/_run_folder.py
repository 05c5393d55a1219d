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
    """How far a run has come. Each checkpoint stores these fields under their names.

    Attributes:
        grace: The frozen epochs before fine-tuning. Patience does not run out during them.
        validated: How many independent samples the validation score rests on.
        may_stop: Whether the schedules were set for a run that may stop early.
        eases_in: Whether the run has the aids that a very short run needs: refreshed statistics of
            batch normalization, and a limit on how fast the schedules rise.
        prefers_last: Whether an earlier epoch must lead by more than luck to be kept. The learning
            rate falls to the end of a run, so its last epoch is the likeliest to be the best.
    """

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    monitor: str = "accuracy"
    grace: int = 0
    validated: int = 0
    may_stop: bool = False
    eases_in: bool = False
    prefers_last: bool = False

    def _score(self, row: dict[str, float]) -> float:
        return row.get(f"val_{self.monitor}", 0.0)

    def best(self) -> dict[str, float]:
        """Return the epoch to keep. Without validation scores, that is the last."""
        rows = self.history
        if self.validated and (frozen := rows[: self.grace]):
            kept = self._latest_of_the_best(frozen)
            rows = [kept, *(row for row in rows[self.grace :] if self._improves(row, kept))]
        return self._latest_of_the_best(rows)

    def _latest_of_the_best(self, rows: list[dict[str, float]]) -> dict[str, float]:
        top = max(map(self._score, rows))
        least = top - self._luck(top) if self.prefers_last else top
        return next(row for row in reversed(rows) if self._score(row) >= least)

    def _luck(self, score: float) -> float:
        """Return two standard errors. Agresti and Coull's form is not 0 for a perfect score."""
        count = self.validated + 4
        share = (score * self.validated + 2) / count
        return 2 * math.sqrt(share * (1 - share) / count)

    def _improves(self, tuned: dict[str, float], frozen: dict[str, float]) -> bool:
        """Return whether fine-tuning helped. If the gain may be luck, the loss must fall too."""
        gain, before = self._score(tuned) - self._score(frozen), self._score(frozen)
        luck = 2 * math.sqrt(before * max(1 - before, 0) / self.validated)
        return gain > luck or (gain >= 0 and tuned["val_loss"] < frozen["val_loss"])

    def is_out_of_patience(self, patience: int | None) -> bool:
        if patience is None or not self.history:
            return False
        first_best = max(self.history, key=self._score)
        return len(self.history) - max(first_best["epoch"], self.grace) >= patience


def plan_of(settings: Settings, data: ImageData) -> dict[str, Any]:
    """Return the content of `run.json`, with which `results.json` begins too."""
    return {"settings": settings.as_json(), **data_description(data)}


def data_description(data: ImageData) -> dict[str, Any]:
    """Return what a run or a search stores, besides `SAMPLES`, to read its data again."""
    spec = sample_spec_of(data)
    return {
        "data": load_arguments(data),
        "form": {
            "shape": list(spec.shape),
            "raw_values": spec.raw,
            **preprocessing_config(spec.reading),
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
        self.predictions_csv = path / "predictions.csv"
        self.check_samples = path / CHECK_SAMPLES
        self.record = path / SAMPLES
        self.seen = path / "seen.npz"

    def fold(self, number: int) -> "RunFolder":
        return RunFolder(self.path / f"fold-{number}")

    def seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    def parts(self) -> list["RunFolder"]:
        """Return the folders of a study's seeds, or else of its folds. A plain run has none."""
        settings = read_json(self.plan)["settings"] if self.plan.is_file() else {}
        if settings.get("seeds"):
            return [self.seed(settings["seed"] + k) for k in range(settings["seeds"])]
        return [self.fold(k + 1) for k in range(settings.get("folds") or 0)]

    def plain_runs(self) -> list["RunFolder"]:
        """Return the folder of each of a study's models. A plain run returns itself."""
        return [run for part in self.parts() for run in part.plain_runs()] or [self]

    def how_to_resume(self, message: str) -> str:
        command = f"keras-capsules train --resume --output-dir {shell_quote(self.path)}"
        return f"{message} To resume: {command}"

    def check_free(self, overwrite: bool, backbone: str | None = None) -> None:
        """Refuse a folder in which a new run may not start."""
        if not self._holds_a_run():
            return
        if not overwrite:
            raise FileExistsError(
                f"{self.path} holds a run. Choose another folder, or pass --resume to continue it "
                "or --overwrite to replace it (in Python, resume=True or overwrite=True)."
            )
        if backbone and Path(backbone).resolve().is_relative_to(self.path.resolve()):
            raise ValueError(
                f"Overwriting {self.path} would destroy the backbone that this run starts "
                "from. Choose another folder."
            )

    def check_resumable(self, settings: Settings, data: ImageData) -> None:
        """Refuse a folder whose run is not the one that these would make."""
        if not self._holds_a_run():
            return
        plan = read_json(self.plan)
        stored = Settings.stored_in(plan, data.sample_kind)
        finished = self.saved_model.exists() or self.results.exists()
        if finished and not (stored.is_study or self.latest_model()):
            raise ValueError(
                f"{self.path} has lost {self.checkpoint.name} and {self.model.name}, so it cannot "
                "be resumed, and was left as it is. Put one of them back, or start a new run."
            )
        if plan["fingerprint"] != fingerprint(data):
            why = _migrate.explain_other_samples(plan)
            raise ValueError(
                f"{self.path} was trained on other data or other splits ({plan['data']}). "
                + (why or "Resume with that data, or start a new run.")
            )
        for name, (before, now) in stored.differences(settings).items():
            if not (name in _MAY_GROW and before and now and now > before):
                raise ValueError(
                    f"{self.path} was started with {name}={before!r}, not {now!r}. A resumed run "
                    "keeps its settings, and may only be given more epochs, or more of its seeds. "
                    "Leave out the option or the recipe that changes it, or start a new run."
                )

    def _holds_a_run(self) -> bool:
        """Return False for a new or empty folder. Refuse one that holds something else."""
        if is_occupied(self.path) and not self.plan.is_file():
            raise FileExistsError(
                f"{self.path} exists and is not a run folder. Choose a new or empty folder."
            )
        return self.plan.is_file()

    def finished_results(self, settings: Settings) -> Results | None:
        """Return the stored results, if they are those of a run of this length."""
        if not self.results.exists():
            return None
        results = read_json(self.results)
        same = all(results["settings"].get(x) == getattr(settings, x) for x in _MAY_GROW)
        return results if same else None

    def begin(self, settings: Settings, data: ImageData, overwrite: bool) -> None:
        """Write `run.json` and `samples.csv`. `overwrite` first removes a run's own files only."""
        plan = plan_of(settings, data)
        if overwrite:
            self._remove_parts()
        self._clear(everything=overwrite)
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
        """Remove the run's own files, and its folder if that leaves it empty."""
        self._remove_parts()
        self._clear(everything=True)
        self.plan.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _clear(self, everything: bool) -> None:
        """Remove the results, which further training makes stale, or else all but `run.json`."""
        # Files that may be open in another program go first, so that a refusal costs nothing.
        paths = [self.report, self.predictions_csv]
        paths += [self.history, self.record] if everything else []
        paths += [self.results, self.predictions, *self.path.glob(f"{STAGING_PREFIX}*")]
        if everything:
            paths += [self.checkpoint, self.model, self.check_samples, self.seen]
            paths += [self.saved_model, self.tensorboard]
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def write_model(self, model: keras.Model, progress: Progress, path: Path) -> None:
        with atomic_path(path) as draft:
            save_model(model, draft)
            with zipfile.ZipFile(draft, "a") as archive:
                archive.writestr(_PROGRESS_MEMBER, json.dumps(dataclasses.asdict(progress)))

    def write_best_and_history(self, progress: Progress) -> None:
        """Derive the history and the best model from a checkpoint taken at an epoch's end.

        Doing this again on resuming completes what a crash cut short.
        """
        if not self.checkpoint.exists():  # the run resumes from its best epoch
            with atomic_path(self.checkpoint) as draft:
                shutil.copyfile(self.model, draft)
        elif progress.best() is progress.history[-1]:
            with atomic_path(self.model) as draft:
                shutil.copyfile(self.checkpoint, draft)
        self.write_history(progress)

    def write_check_samples(self, samples: np.ndarray) -> None:
        with atomic_path(self.check_samples) as draft:
            np.savez_compressed(draft, samples=samples)

    def write_results(self, results: Results) -> None:
        """Write `results.json`, and remove any report, which shows other results or none."""
        self.report.unlink(missing_ok=True)
        write_json(self.results, results)

    def write_history(self, progress: Progress) -> None:
        with warn_if_locked(self.history, "The next epoch, or --resume, writes it whole."):
            write_csv(self.history, progress.history)

    def write_predictions(self, predictions: Predictions) -> None:
        predictions.save(self.predictions)
        with warn_if_locked(self.predictions_csv, f"{self.predictions.name} holds the same."):
            predictions.write_table(self.predictions_csv)

    def latest_model(self) -> Path | None:
        """Return the file to resume from. `model.keras` holds all that a checkpoint does."""
        return next((path for path in (self.checkpoint, self.model) if path.exists()), None)

    def progress(self, path: Path | None = None) -> Progress:
        path = path or self.checkpoint
        try:
            with zipfile.ZipFile(path) as archive:
                return Progress(**json.loads(archive.read(_PROGRESS_MEMBER)))
        except (zipfile.BadZipFile, KeyError) as error:
            remedy = "To resume from the best epoch, remove it."
            if path == self.model:
                remedy = "Put back the file that the run wrote, or start a new run."
            raise ValueError(f"{path} is damaged ({error}). {remedy}") from None
