"""KerasTuner's oracles and trial loop, made to start from the default and to survive a kill."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import keras
import keras_tuner
import numpy as np
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.hyperparameters import HyperParameter
from keras_tuner.engine.trial import Trial

from keras_capsules import _compat, _out_of_memory
from keras_capsules._backend import tensorflow
from keras_capsules._files import read_json, write_json
from keras_capsules.data import ImageData
from keras_capsules.evaluation import metric_label
from keras_capsules.training import Progress, Settings, TensorCallback, Trainer, has_diverged
from keras_capsules.tuning._search_space import SearchSpace

Values: TypeAlias = dict[str, Any]

ALGORITHMS = ("bayesian", "hyperband", "random")
_FINISHED = ("COMPLETED", "FAILED")
_DRAWS = 5000  # random settings to draw before the space counts as exhausted
_NO_MEMORY = "STOPPED"  # of a trial's fields, a worker can send the chief its status alone


def objective(settings: Settings) -> str:
    return f"val_{settings.monitor}"


def ran_out_of_memory(trial: Trial) -> bool:
    """Return whether the trial failed for lack of memory, which may be free next time."""
    return trial.status == "FAILED" and _out_of_memory.is_out_of_memory(trial.message or "")


def _untried_setting(
    proposed: Values | None, space: list[HyperParameter], tried: list[Values], seed: int
) -> Values | None:
    """Return the proposed setting if it is new, or else a random new one, if any is left."""

    def rounded(values: Values) -> tuple[object, ...]:
        ordered = (values[hp.name] for hp in space)
        return tuple(f"{x:.4g}" if isinstance(x, float) else x for x in ordered)

    known, rng = set(map(rounded, tried)), np.random.default_rng([seed, len(tried)])
    drawn = ({hp.name: hp.prob_to_value(rng.random()) for hp in space} for _ in range(_DRAWS))
    candidates = itertools.chain([proposed] if proposed else [], drawn)
    return next((values for values in candidates if rounded(values) not in known), None)


def make_oracle(
    algorithm: str, state_file: Path, max_trials: int | None, space: SearchSpace[Settings]
) -> keras_tuner.Oracle:
    oracles, settings = keras_tuner.oracles, space.settings
    space.declare(declared := keras_tuner.HyperParameters())
    base, options = {
        "bayesian": (oracles.BayesianOptimizationOracle, {"num_initial_points": 6}),
        "hyperband": (oracles.HyperbandOracle, {"max_epochs": settings.epochs}),
        "random": (oracles.RandomSearchOracle, {}),
    }[algorithm]

    class Oracle(base):  # type: ignore[misc, valid-type]
        """Keeps its whole state in one atomic file; KerasTuner's own files can be cut short."""

        def populate_space(self, trial_id: str) -> dict[str, Any]:
            space = self.hyperparameters.space
            if not self.trials:
                return {"status": "RUNNING", "values": {hp.name: hp.default for hp in space}}
            with warnings.catch_warnings():  # advice that users cannot act on
                warnings.filterwarnings("ignore", module="sklearn")
                proposal = super().populate_space(trial_id)
            if algorithm == "hyperband":  # which repeats a setting on purpose, for more epochs
                return proposal
            tried = [trial.hyperparameters.values for trial in self.trials.values()]
            values = _untried_setting(proposal["values"], space, tried, settings.seed)
            return {"status": "RUNNING" if values else "STOPPED", "values": values}

        def end_trial(self, trial: Trial) -> None:
            if trial.status == _NO_MEMORY:
                trial.status, trial.message = "FAILED", "MemoryError"
            super().end_trial(trial)

        def save(self) -> None:
            trials = [trial.get_state() for trial in self.trials.values()]
            write_json(state_file, {"oracle": self.get_state(), "trials": trials})

        def reload(self) -> None:
            stored = read_json(state_file)
            self.trials = {t["trial_id"]: Trial.from_state(t) for t in stored["trials"]}
            retried = [
                key
                for key, trial in self.trials.items()
                if trial.status not in _FINISHED or ran_out_of_memory(trial)
            ]
            for key in retried:
                self.trials[key] = Trial(self.trials[key].hyperparameters, key, "INVALID")
            ended = [key for key in stored["oracle"]["end_order"] if key not in retried]
            fresh = {"ongoing_trials": {}, "retry_queue": retried[::-1], "end_order": ended}
            self.set_state({**stored["oracle"], **fresh})

    oracle = Oracle(
        objective=keras_tuner.Objective(objective(settings), "max"),
        hyperparameters=declared,
        seed=settings.seed + 1,  # KerasTuner takes 0 to mean no seed
        max_consecutive_failed_trials=math.inf,
        **options,
    )
    oracle.max_trials = max_trials
    oracle.verbose = 0
    return oracle


@contextlib.contextmanager
def _cleaning_up() -> Iterator[None]:
    """Free a trial's graphs, and hide TensorFlow's warning that each trial traces again."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(is_shown)
    try:
        with _compat.forgetting_gradients() if tensorflow() else contextlib.nullcontext():
            yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_shown)
        keras.backend.clear_session()
        gc.collect()


class Tuner(BaseTuner):
    """Trains each trial as `train` would, and scores it on the validation split."""

    def __init__(
        self, space: SearchSpace[Settings], data: ImageData, verbose: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._space, self._data, self._verbose = space, data, verbose
        self._feature_cache: dict[str | None, ImageData] = {}
        self._failure: str | None = None  # the status of a trial with no exception and no score

    @_cleaning_up()
    def run_trial(self, trial: Trial) -> dict[str, float]:
        started, self._failure = time.monotonic(), None
        settings = self._space.settings
        try:
            progress = self._fit(trial)
        except Exception as error:
            if _out_of_memory.out_of_memory_message(error) is None:
                raise
            score, outcome, self._failure = 0.0, "out of memory", _NO_MEMORY
        else:
            score = progress.best()[objective(settings)]
            outcome = f"validation {metric_label(settings.monitor)} {score:.2%}"
            if not all(math.isfinite(row["loss"] + row["val_loss"]) for row in progress.history):
                outcome, self._failure = "diverged", "FAILED"
        if self._verbose:
            seconds = time.monotonic() - started
            print(f"Trial {int(trial.trial_id)}: {outcome} ({seconds:.0f} s)", flush=True)
        return {objective(settings): score}

    def _fit(self, trial: Trial) -> Progress:
        space, values = self._space, trial.hyperparameters.values
        # Hyperband's longer trials start afresh: the schedule of a shorter one has run out.
        epochs = values.get("tuner/epochs", space.settings.epochs)
        settings = dataclasses.replace(space.settings_at(values).with_epochs(epochs), patience=None)
        keras.utils.set_random_seed(settings.seed)
        model, progress = space.build_model(settings), Progress()
        trainer = Trainer(settings, space.builder, self._data, feature_cache=self._feature_cache)
        trainer.fit(model, progress, [_Recorder(progress)])
        return progress

    def on_trial_end(self, trial: Trial) -> None:
        trial.status = self._failure or trial.status
        self.oracle.end_trial(trial)

    def save(self) -> None:
        """The oracle saves itself, and a tuner has no state of its own."""


class _Recorder(TensorCallback):
    """Keeps a trial's progress, and stops it on NaN."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self._progress.step += 1
        self.model.stop_training = has_diverged(batch, logs)

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self._progress.history.append(dict(logs))
        self.model.stop_training = not math.isfinite(logs["loss"])
