"""Keras's metrics each take one form of labels. A classifier takes every form."""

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
    """Gives a metric of Keras's its labels as rows, whichever form they come in."""

    def __init__(self, metric: keras.Metric) -> None:
        super().__init__(name=metric.name)
        self.metric = metric
        _compat.set_direction(self, like=metric)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        if sample_weight is not None and _weighs_each_score(self.metric):
            sample_weight = keras.ops.reshape(sample_weight, (-1, 1))
        self.metric.update_state(self._labels(y_true, y_pred), y_pred, sample_weight)

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return to_targets(y_true, y_pred.shape)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": _config.stored(self.metric)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(_config.restored(config["metric"]))


@register
class NumberedLabels(OneHotLabels):
    """The same for a metric that takes class numbers."""

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return keras.ops.argmax(super()._labels(y_true, y_pred), axis=-1)


def _weighs_each_score(metric: keras.Metric) -> bool:
    """The confusion-matrix metrics broadcast their weights against the scores."""
    return hasattr(metric, "thresholds")


def label_form(thing: object) -> str | None:
    """`"rows"` or `"numbers"` for a metric or loss of Keras's. Only its author knows another's."""
    code = getattr(thing, "update_state", getattr(thing, "call", thing))
    name = getattr(thing, "__name__", type(thing).__name__).lower()
    wrapper = isinstance(thing, keras.metrics.MeanMetricWrapper | keras.losses.Loss)
    origins = (code, type(thing)) if wrapper else (code,)  # a subclass may bring its own function
    if not all(str(x.__module__).startswith("keras.") for x in origins):
        return None
    if "iou" in name or name in _EITHER_FORM:
        return None
    return "numbers" if "sparse" in name else "rows"


def for_any_labels(metrics: Metrics) -> Metrics:
    """Keras's own metrics among `metrics`, made to take integer and one-hot labels alike."""

    def adapted(given: Metric | None) -> Metric | None:
        if given is None or str(given).lower() in ("accuracy", "acc"):  # Keras adapts these
            return given
        metric = keras.metrics.get(given)
        if (form := label_form(metric)) is None:
            return given
        if not isinstance(metric, keras.metrics.Metric):
            metric = keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
        if isinstance(given, str):
            metric.name = given
        return (OneHotLabels if form == "rows" else NumberedLabels)(metric)

    return keras.tree.map_structure(adapted, metrics)
