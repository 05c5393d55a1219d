"""Metrics for capsule scores."""

from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Tensor, register
from keras_capsules.task import to_targets

__all__ = ["CapsuleAccuracy"]


@register
class CapsuleAccuracy(keras.metrics.Mean):
    """Accuracy for integer, one-hot or multi-hot labels.

    Args:
        multi_label: If true, an image is right when the classes that score above 0.5 are exactly
            its labels. Otherwise it is right when its best class is among them.
        name: As in Keras.
    """

    def __init__(self, *, multi_label: bool = False, name: str = "accuracy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.multi_label = _checks.boolean("multi_label", multi_label)
        _compat.set_direction(self)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_pred = ops.convert_to_tensor(y_pred)
        targets = to_targets(y_true, y_pred.shape)
        if self.multi_label:
            correct = ops.all(ops.equal(y_pred > 0.5, targets > 0.5), axis=-1)
        else:
            best = ops.one_hot(ops.argmax(y_pred, axis=-1), y_pred.shape[-1])
            correct = ops.sum(best * targets, axis=-1) >= ops.maximum(ops.max(targets, -1), 1e-6)
        super().update_state(ops.cast(correct, self.dtype), sample_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multi_label": self.multi_label}
