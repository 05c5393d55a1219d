"""The base of the three models: one input, one output, and Keras's own training step."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.layers._base import constructor_arguments
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import _batches, _inputs
from keras_capsules.models._optimizer import ScheduledAdam, ScheduledMuon
from keras_capsules.models._stems import PixelScaling


@contextlib.contextmanager
def dtype_policy(policy: Any) -> Iterator[None]:
    """Build layers under `policy`, or under the global one if it is None."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(before if policy is None else keras.dtype_policies.get(policy))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


class _SampleMean(keras.losses.Loss):
    """Averages per-sample values as Keras does a loss: weighted, and shared among replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def sample_mean(values: Tensor, sample_weight: Tensor = None) -> Tensor:
    return _SampleMean(name="sample_mean", dtype="float32")(values, values, sample_weight)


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


class CapsuleClassifier(keras.Model):
    """A Functional model from images to class scores.

    A subclass passes `encode`, which builds the graph from scaled pixels to the scores, and names
    its last capsule layer `class_capsules`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        encode: Callable[[Tensor], Tensor],
        /,
        *,
        stem: Any,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
            raise ValueError(
                "`input_shape` must be (height, width, channels), without the batch axis; grey "
                f"images have 1 channel, as in (28, 28, 1). Received: {input_shape!r}"
            )
        image_shape = _checks.wholes("input_shape", input_shape)
        num_classes = _checks.whole("num_classes", num_classes, minimum=2)
        names = [str(n) for n in (range(num_classes) if class_names is None else class_names)]
        if len(names) != num_classes:
            raise ValueError(
                f"`class_names` must hold {num_classes} names, one for each class. "
                f"Received: {len(names)}"
            )
        bounds = [_checks.number("pixel_range", value, low=-math.inf) for value in pixel_range]
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise ValueError(f"`pixel_range` must be (lowest, highest). Received: {pixel_range!r}")
        pixel_range = (bounds[0], bounds[1])

        with dtype_policy(dtype):
            image = keras.Input(image_shape, dtype="float32", name="image")
            pixels = PixelScaling(
                pixel_range=pixel_range,
                standardize=bool(standardize),
                scale=1.0 if isinstance(stem, str) else 255.0,
                name="pixel_scaling",
            )(image)
            super().__init__(image, encode(pixels), **kwargs)
        self.image_shape = image_shape
        self.num_classes = num_classes
        self.stem = stem
        self.multi_label = bool(multi_label)
        self.class_names = names
        self.pixel_range = pixel_range
        self.standardize = bool(standardize)
        self.schedule_steps: int | None = None

    # What each paper decides.

    def _default_loss(self) -> keras.losses.Loss:
        raise NotImplementedError

    def _default_learning_rate(self) -> float:
        raise NotImplementedError

    def _symbolic_poses(self) -> Tensor:
        return keras.tree.flatten(self.get_layer("class_capsules").output)[-1]

    # Training.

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
            loss: `"auto"` is the paper's loss.
            metrics: `"auto"` is `accuracy`.
            learning_rate: The peak rate of the `"auto"` optimiser.
            schedule_steps: The length of the schedules in batches, counted over all calls to
                `fit`. By default each `fit` works out its own length.
            muon: Have the `"auto"` optimiser train the inner convolutions with Muon.
        """
        if optimizer == "auto":
            rate = self._default_learning_rate() if learning_rate is None else learning_rate
            kind = ScheduledMuon if muon else ScheduledAdam
            optimizer = kind(learning_rate=_checks.positive("learning_rate", rate))
        elif muon:
            raise ValueError('`muon` belongs to optimizer="auto". Leave out one of the two.')
        elif learning_rate is not None:
            raise ValueError(
                '`learning_rate` belongs to optimizer="auto". Set the rate on your own optimiser.'
            )
        if schedule_steps is not None:
            schedule_steps = _checks.whole("schedule_steps", schedule_steps)
        accuracy = [CapsuleAccuracy(multi_label=self.multi_label)]
        super().compile(
            optimizer=optimizer,
            loss=self._default_loss() if loss == "auto" else loss,
            metrics=accuracy if metrics == "auto" else metrics,
            **kwargs,
        )
        self._requested_jit = kwargs.get("jit_compile", "auto")
        self.schedule_steps = schedule_steps
        if schedule_steps:
            self._plan_run(0, schedule_steps)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """`keras.Model.fit`, after checking the data and fitting the schedules to the run."""
        given = _arguments(super().fit, args, kwargs)
        steps = _inputs.steps_per_epoch(given)
        given["x"] = _inputs.checked(self, given["x"], given["y"])
        if isinstance(given["validation_data"], tuple | list):
            _inputs.checked(self, *given["validation_data"][:2])
            size = given["validation_batch_size"] or given["batch_size"]
            if (batches := _batches.from_arrays(given["validation_data"], size)) is not None:
                given["validation_data"] = batches
        else:
            given["validation_data"] = _inputs.checked(self, given["validation_data"])
        if self.compiled:
            if self.schedule_steps:
                done = int(ops.convert_to_numpy(self.optimizer.iterations))
                self._plan_run(done, self.schedule_steps)
            elif steps:
                self._plan_run(given["initial_epoch"] * steps, given["epochs"] * steps)
            else:
                self._plan_run(0, None)
        needs_arrays = given["validation_split"] or given["class_weight"]
        return super().fit(**(given if needs_arrays else _batched(given)))

    def _plan_run(self, done: int, total: int | None) -> None:
        optimizer = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        if isinstance(optimizer, ScheduledAdam):
            optimizer.plan(done, total)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("_use_cached_eval_dataset"):  # `fit` has checked its validation data
            return super().evaluate(*args, **kwargs)
        given = _arguments(super().evaluate, args, kwargs)
        given["x"] = _inputs.checked(self, given["x"], given["y"])
        return super().evaluate(**_batched(given))

    # Looking inside.

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Class scores `(batch, classes)`, each from 0 to 1. They need not sum to 1."""
        given = _arguments(super().predict, (_inputs.checked(self, x), *args), kwargs)
        return super().predict(**_batched(given))

    def poses(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """The class capsules, `(batch, classes, dim)`."""
        return self._compute(self._symbolic_poses(), lambda poses: poses, images, batch_size)

    def couplings(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """How the last layer's children chose their class: `(batch, *grid, types, classes)`."""
        layer = self.get_layer("class_capsules")
        return self._compute(layer.input, layer.couplings, images, batch_size)

    def _compute(
        self, tensor: Tensor, finish: Callable[[Tensor], Tensor], images: Any, batch_size: int
    ) -> np.ndarray:
        """`finish` of one of the graph's tensors, for an array or a dataset of batches."""
        images = _inputs.checked(self, images)
        batches = images
        if hasattr(images, "shape"):
            size = _checks.whole("batch_size", batch_size)
            batches = (images[start : start + size] for start in range(0, len(images), size))
        part = keras.Model(self.input, tensor)
        results = []
        for batch in batches:
            pixels = ops.convert_to_numpy(batch[0] if isinstance(batch, tuple) else batch)
            result = finish(part(pixels.astype("float32").reshape(-1, *self.image_shape)))
            results.append(ops.convert_to_numpy(ops.cast(result, "float32")))
        return np.concatenate(results)

    # Saving.

    def get_config(self) -> dict[str, Any]:
        names = set(constructor_arguments(type(self))) - {"input_shape", "dtype"}
        return {
            **{name: getattr(self, name) for name in sorted(names)},
            "input_shape": self.image_shape,
            "stem": keras.saving.serialize_keras_object(self.stem),
            "dtype": self.dtype_policy.name,
            "name": self.name,
            "frozen_layers": [layer.name for layer in self._parts() if not layer.trainable],
        }

    def _parts(self) -> list[keras.layers.Layer]:
        return self.layers

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        frozen = config.pop("frozen_layers", [])
        if isinstance(config["stem"], dict):
            config["stem"] = keras.saving.deserialize_keras_object(config["stem"], custom_objects)
        model = cls(**config)  # type: ignore[call-arg]
        for layer in model._parts():
            if layer.name in frozen and layer.trainable:
                layer.trainable = False
        return model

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
