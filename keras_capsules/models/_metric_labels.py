"""Adapt Keras's metrics, which each take one form of labels, to take every form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras

from keras_capsules import _compat, _config
from keras_capsules._backend import Tensor, register
from keras_capsules.task import to_targets

Metric: TypeAlias = str | Callable[..., Tensor]
Metrics: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric] | None

_EITHER_FORM = ("accuracy", "mean", "sum", "meanmetricwrapper", "lossfunctionwrapper")


@register
class OneHotLabels(keras.metrics.Metric):
    """Gives a metric of Keras's its labels as rows, whichever form they come in.

    Of two classes, a binary metric such as `Precision` gets class 1 alone, as from a sigmoid.
    """

    def __init__(self, metric: keras.Metric, multi_label: bool = False) -> None:
        super().__init__(name=metric.name)
        self.metric, self.multi_label = metric, multi_label
        _compat.set_direction(self, like=metric)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        if sample_weight is not None and _weighs_each_score(self.metric):
            sample_weight = keras.ops.reshape(sample_weight, (-1, 1))
        labels = self._labels(y_true, y_pred)
        if y_pred.shape[-1] == 2 and not self.multi_label and _is_binary(self.metric):
            labels, y_pred = labels[..., 1:], _positive_score(y_pred, self.metric)
        self.metric.update_state(labels, y_pred, sample_weight)

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return to_targets(y_true, y_pred.shape)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": _config.serialize(self.metric), "multi_label": self.multi_label}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "metric": _config.deserialize(config["metric"])})


@register
class NumberedLabels(OneHotLabels):
    """Gives a metric of Keras's its labels as class numbers, whichever form they come in."""

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return keras.ops.argmax(super()._labels(y_true, y_pred), axis=-1)


def _weighs_each_score(metric: keras.Metric) -> bool:
    """Return whether it is a confusion-matrix metric, which broadcasts weights over scores."""
    return hasattr(metric, "thresholds")


def _is_binary(metric: keras.Metric) -> bool:
    """Return whether it takes each score for a yes or no, and was not told which classes to use."""
    if any(getattr(metric, name, None) is not None for name in ("class_id", "top_k")):
        return False
    names = f"{type(metric).__name__} {metric.name}".lower()
    return (_weighs_each_score(metric) or "binary" in names) and not getattr(
        metric, "multi_label", False
    )


def _positive_score(scores: Tensor, metric: keras.Metric) -> Tensor:
    """Return class 1's share of both scores, which is above 0.5 where that class is predicted."""
    first, second = keras.ops.split(keras.ops.cast(scores, "float32"), 2, axis=-1)
    if _compat.takes_logits(metric):
        return second - first
    return second / keras.ops.maximum(first + second, 1e-30)


def label_form(thing: object) -> str | None:
    """Return `"rows"` or `"numbers"` for a metric or loss of Keras's, and None for any other."""
    code = getattr(thing, "update_state", getattr(thing, "call", thing))
    name = getattr(thing, "__name__", type(thing).__name__).lower()
    wrapper = isinstance(thing, keras.metrics.MeanMetricWrapper | keras.losses.Loss)
    origins = (code, type(thing)) if wrapper else (code,)  # a subclass may bring its own function
    if not all(str(x.__module__).startswith("keras.") for x in origins):
        return None
    if "iou" in name or name in _EITHER_FORM:
        return None
    return "numbers" if "sparse" in name else "rows"


def for_any_labels(metrics: Metrics, multi_label: bool) -> Metrics:
    """Wrap Keras's own metrics among `metrics`, so that they take integer and one-hot labels."""

    def adapted(given: Metric | None) -> Metric | None:
        if given is None or str(given).lower() in ("accuracy", "acc"):  # Keras adapts these
            return given
        if isinstance(given, OneHotLabels):  # from a stored model
            given.multi_label = multi_label
        metric = keras.metrics.get(given)
        if (form := label_form(metric)) is None:
            return given
        if not isinstance(metric, keras.metrics.Metric):
            metric = keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
        if isinstance(given, str):
            metric.name = given
        return (OneHotLabels if form == "rows" else NumberedLabels)(metric, multi_label)

    return keras.tree.map_structure(adapted, metrics)
