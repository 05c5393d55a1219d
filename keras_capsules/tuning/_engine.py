"""KerasTuner's oracles and trial loop, made to start from the default and to survive a kill."""

import contextlib
import gc
import logging
import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.trial import Trial

from keras_capsules import _compat
from keras_capsules._files import read_json, write_json
from keras_capsules.data import ImageData
from keras_capsules.models._compiling import plan_run
from keras_capsules.training import _batches, _recipes

ALGORITHMS = ("bayesian", "hyperband", "random")
OBJECTIVE = "val_accuracy"
FINISHED = ("COMPLETED", "FAILED")


def make_oracle(
    algorithm: str, state_file: Path, max_trials: int | None, epochs: int, seed: int
) -> Any:
    oracles = keras_tuner.oracles
    base, options = {
        "bayesian": (oracles.BayesianOptimizationOracle, {"num_initial_points": 6}),
        "hyperband": (oracles.HyperbandOracle, {"max_epochs": epochs}),
        "random": (oracles.RandomSearchOracle, {}),
    }[algorithm]

    class Oracle(base):  # type: ignore[misc, valid-type]
        """Keeps its whole state in one atomic file; KerasTuner's own files can be cut short."""

        def populate_space(self, trial_id: str) -> Any:
            if self.trials:
                with warnings.catch_warnings():  # advice that users cannot act on
                    warnings.filterwarnings("ignore", module="sklearn")
                    return super().populate_space(trial_id)
            defaults = {hp.name: hp.default for hp in self.hyperparameters.space}
            return {"status": "RUNNING", "values": defaults}

        def save(self) -> None:
            trials = [trial.get_state() for trial in self.trials.values()]
            write_json(state_file, {"oracle": self.get_state(), "trials": trials})

        def reload(self) -> None:
            stored = read_json(state_file)
            self.trials = {t["trial_id"]: Trial.from_state(t) for t in stored["trials"]}
            unfinished = [key for key, trial in self.trials.items() if trial.status not in FINISHED]
            self.set_state({**stored["oracle"], "ongoing_trials": {}, "retry_queue": unfinished})

    oracle = Oracle(
        objective=keras_tuner.Objective(OBJECTIVE, "max"),
        seed=seed + 1,  # KerasTuner takes 0 to mean no seed
        max_consecutive_failed_trials=math.inf,
        **options,
    )
    oracle.max_trials = max_trials
    oracle.verbose = 0
    return oracle


@contextlib.contextmanager
def _leaving_nothing_behind() -> Iterator[None]:
    """Free a trial's graphs, and hush TensorFlow's remark that each trial traces anew."""

    def is_news(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(is_news)
    try:
        with _compat.forgetting_gradients():
            yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_news)
        keras.backend.clear_session()
        gc.collect()


class Tuner(BaseTuner):
    """Trains each trial as `train` would, and scores it on the validation split."""

    @_leaving_nothing_behind()
    def run_trial(self, trial: Trial, data: ImageData, show: bool) -> dict[str, float]:
        started = time.monotonic()
        self._diverged = False
        recipe = self.hypermodel._recipe_for(trial.hyperparameters.values)
        # Hyperband's longer trials start afresh: the schedule of a shorter one has run out.
        epochs = trial.hyperparameters.values.get("tuner/epochs", recipe.epochs)
        keras.utils.set_random_seed(recipe.seed)
        model = self.hypermodel.build(trial.hyperparameters)
        steps = _recipes.steps_per_epoch(data, recipe.batch_size)
        plan_run(model.optimizer, 0, epochs * steps)
        history = model.fit(
            **_batches.for_fit(model, recipe, data),
            epochs=epochs,
            steps_per_epoch=steps,
            callbacks=[_StopOnNaN()],
            verbose=0,
        ).history
        self._diverged = not all(map(math.isfinite, history["loss"] + history["val_loss"]))
        score, seconds = max(history[OBJECTIVE]), time.monotonic() - started
        if show:
            outcome = "diverged" if self._diverged else f"validation accuracy {score:.2%}"
            print(f"Trial {int(trial.trial_id)}: {outcome} ({seconds:.0f} s)", flush=True)
        return {OBJECTIVE: score}

    def on_trial_end(self, trial: Trial) -> None:
        if self._diverged:
            trial.status = "FAILED"
        self.oracle.end_trial(trial)

    def save(self) -> None:
        """The oracle saves itself, and a tuner has no state of its own."""


class _StopOnNaN(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.stop_training = not math.isfinite(logs["loss"])
