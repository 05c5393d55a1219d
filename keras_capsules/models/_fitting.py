"""`compile`, `fit`, `evaluate` and `predict`, with defaults, checks and schedules."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import _batches, _compiling, _finite, _inputs, _planning, _replicas
from keras_capsules.models._label_forms import for_any_labels
from keras_capsules.models._planning import Plan
from keras_capsules.models._task import describe, forget_measurements

_NO_CLONE = (
    "`keras.models.clone_model` would give a plain model, without this classifier's decoder, L2 "
    "term and schedules. For a copy, use `type(model).from_config(model.get_config())`. To the "
    "scikit-learn wrappers, which clone a model, pass a function that builds and compiles it."
)
_NO_CLASS_WEIGHT = (
    "Keras applies `class_weight` to a sample's first label alone, so it does not suit a "
    "multi-label model. Pass `sample_weight`, such as the mean of the weights of each sample's "
    "labels."
)


def _arguments(method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    call = inspect.signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    extra = given.pop("kwargs", {})
    return {**given, **extra}


def _batched(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit`, `evaluate` or `predict`, with any arrays made into batches."""
    names = [name for name in ("x", "y", "sample_weight") if name in given]
    batches = _batches.from_arrays(
        [given[name] for name in names], given["batch_size"], given.get("shuffle", False)
    )
    if batches is None:
        return given
    shuffled = {"shuffle": False} if "shuffle" in given else {}
    return {**given, **dict.fromkeys(names), "x": batches, **shuffled}


class ScheduledModel(_compat.Model):
    """The part of `CapsuleClassifier` that surrounds Keras's own training step."""

    default_learning_rate: float
    multi_label: bool
    schedule_steps: int | None = None
    schedule_pace: int | None = None  # the `Plan.pace` that goes with `schedule_steps`
    calibration: tuple[float, ...] | None = None
    value_scale: Sequence[float] | None = None
    check_samples: np.ndarray | None = None  # real ones, for lossy exports. They are never saved

    def _own_layers(self) -> list[Any]:
        """The encoder's layers that L2 and Muon apply to."""
        raise NotImplementedError

    def default_loss(self) -> keras.losses.Loss:
        raise NotImplementedError

    def compile(
        self,
        optimizer: Any = "auto",
        loss: Any = "auto",
        *,
        metrics: Any = "auto",
        learning_rate: float | None = None,
        schedule_steps: int | None = None,
        muon: bool = False,
        **kwargs: Any,
    ) -> None:
        """Configure training. Other arguments are those of `keras.Model.compile`.

        Args:
            optimizer: `"auto"` is Adam, with a warm-up and a cosine decay over each `fit`.
            loss: `"auto"` is the model's `default_loss`.
            metrics: `"auto"` is `accuracy`. Keras's metrics take integer and one-hot labels alike.
            learning_rate: The peak rate of the `"auto"` optimiser.
            schedule_steps: The length of the schedules in batches, counted over all calls to
                `fit`. By default each `fit` works out its own length. It takes more than 20 epochs
                for a ceiling: only the decay of the learning rate is then spread over them all.
            muon: Have the `"auto"` optimiser train the inner convolutions with Muon.
        """
        muon = _checks.flag("muon", muon)
        if optimizer == "auto":
            rate = self.default_learning_rate if learning_rate is None else learning_rate
            optimizer = _compiling.scheduled_optimizer(rate, muon)
        elif muon:
            raise ValueError('`muon` belongs to optimizer="auto". Leave out one of the two.')
        elif learning_rate is not None:
            raise ValueError(
                '`learning_rate` belongs to optimizer="auto". Set the rate on your own optimiser.'
            )
        if schedule_steps is not None:
            schedule_steps = _checks.whole("schedule_steps", schedule_steps)
        _compiling.select_for_muon(optimizer, self, self._own_layers())
        accuracy = [CapsuleAccuracy(multi_label=self.multi_label)]
        super().compile(
            optimizer=optimizer,
            loss=self.default_loss() if loss == "auto" else loss,
            metrics=accuracy if metrics == "auto" else for_any_labels(metrics),
            weighted_metrics=for_any_labels(kwargs.pop("weighted_metrics", None)),
            **kwargs,
        )
        _replicas.prepare(self)
        self._requested_jit = kwargs.get("jit_compile", "auto")
        self.schedule_steps, self.schedule_pace = schedule_steps, None
        if schedule_steps:
            self._plan_run(Plan(0, schedule_steps, schedule_steps))

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """`keras.Model.fit`, after checking the data and fitting the schedules to the run."""
        given = _arguments(super().fit, args, kwargs)
        task, steps = describe(self), _inputs.steps_per_epoch(given)
        unmeasured = dataclasses.replace(task, value_scale=None)  # training may change the scale
        given["x"] = _inputs.checked(unmeasured, given["x"], given["y"], given["sample_weight"])
        self._check_class_weight(given["class_weight"])
        task = dataclasses.replace(task, value_scale=_inputs.scale_after(task, given["x"]))
        if isinstance(given["validation_data"], tuple | list):
            _inputs.checked(task, *given["validation_data"][:3])
            size = given["validation_batch_size"] or given["batch_size"]
            if (batches := _batches.from_arrays(given["validation_data"], size)) is not None:
                given["validation_data"] = batches
        else:
            given["validation_data"] = _inputs.checked(task, given["validation_data"])
        if self.compiled:
            given["callbacks"] = self._with_planning(given, steps)
        self.calibration, self.value_scale = None, task.value_scale
        self.check_samples = _inputs.few_of(task, given["x"])
        try:
            return super().fit(**(given if given["validation_split"] else _batched(given)))
        finally:
            self.value_scale = task.value_scale  # a callback may have restored an earlier epoch

    def _check_class_weight(self, weights: Any) -> None:
        _finite.required((None, weights))
        if weights is not None and self.multi_label:
            raise ValueError(_NO_CLASS_WEIGHT)

    def _with_planning(self, given: dict[str, Any], steps: int | None) -> Any:
        """Plan the call to `fit` with these arguments, and give the callbacks that it needs."""

        def plan_from(epoch: int) -> None:
            self._plan_run(self._plan_of_fit(epoch, given["epochs"], steps))

        plan_from(given["initial_epoch"])
        callbacks = given["callbacks"]
        if not callbacks or isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        return [_planning.Replanning(plan_from), *keras.tree.flatten(callbacks)]

    def _plan_of_fit(self, epoch: int, epochs: int, steps: int | None) -> Plan:
        if total := self.schedule_steps:
            each = _compiling.unwrapped(self.optimizer).gradient_accumulation_steps or 1
            done = each * int(ops.convert_to_numpy(self.optimizer.iterations))
            return Plan(done, total, self.schedule_pace or total)
        if not steps:
            return Plan()
        total = epochs * steps
        return Plan(epoch * steps, total, _planning.pace_under_ceiling(total, steps))

    def _plan_run(self, plan: Plan) -> None:
        _planning.plan_optimizer(self, plan)

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        forget_measurements(self)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        forget_measurements(self)

    def set_state_tree(self, state_tree: Any) -> None:
        super().set_state_tree(state_tree)
        forget_measurements(self)

    def _about_to_be_cloned(self) -> None:
        raise ValueError(_NO_CLONE)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if _compat.is_validating(kwargs):  # `fit` has checked its validation data
            return super().evaluate(*args, **kwargs)
        given = _arguments(super().evaluate, args, kwargs)
        given["x"] = _inputs.checked(describe(self), given["x"], given["y"], given["sample_weight"])
        return super().evaluate(**_batched(given))

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Class scores `(batch, classes)`, each from 0 to 1. They need not sum to 1."""
        given = _arguments(super().predict, (_inputs.checked(describe(self), x), *args), kwargs)
        return super().predict(**_batched(given))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._check_class_weight(_arguments(super().train_on_batch, args, kwargs)["class_weight"])
        if self.compiled and not self.schedule_steps and _planning.has_ended(self.optimizer):
            _planning.plan_optimizer(self, Plan())  # or it would go on at the last fit's final rate
        logs = self._on_batch(super().train_on_batch, args, kwargs)
        forget_measurements(self)
        return logs

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_batch(super().test_on_batch, args, kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_batch(super().predict_on_batch, args, kwargs)

    def _on_batch(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = _arguments(method, args, kwargs)
        _finite.required([given.get(name) for name in ("x", "y", "sample_weight")])
        return method(**given)

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        # Keras would store what "auto" came to here, which is very slow on another backend.
        return config and {
            **config,
            "jit_compile": self._requested_jit,
            "schedule_steps": self.schedule_steps,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)
