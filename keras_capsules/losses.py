"""Capsule losses. They take integer, one-hot or multi-hot labels, in any Keras model.

Scores are `(batch, classes)`, or `(batch, *grid, classes)` with a label for each position.
"""

from typing import Any

import keras
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor, register
from keras_capsules.task import is_sparse, to_targets

__all__ = ["CrossEntropyLoss", "MarginLoss", "SpreadLoss"]

_LEAST_PROBABILITY = 1e-20


@register
class MarginLoss(keras.losses.Loss):
    """The margin loss on capsule lengths (Sabour, Frosst and Hinton, 2017).

        Σ_k T_k max(0, m⁺ - |v_k|)² + λ (1 - T_k) max(0, |v_k| - m⁻)²

    Args:
        positive_margin: m⁺, the length that a present class should reach.
        negative_margin: m⁻, the length that an absent class should stay under.
        absent_weight: λ, the weight of absent classes.
        name: As in Keras.
    """

    def __init__(
        self,
        *,
        positive_margin: float = 0.9,
        negative_margin: float = 0.1,
        absent_weight: float = 0.5,
        name: str = "margin_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.positive_margin = _checks.number("positive_margin", positive_margin, high=1)
        self.negative_margin = _checks.number(
            "negative_margin", negative_margin, high=self.positive_margin
        )
        self.absent_weight = _checks.number("absent_weight", absent_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        targets = to_targets(y_true, y_pred.shape, self.dtype)
        present = ops.square(ops.relu(self.positive_margin - y_pred))
        absent = ops.square(ops.relu(y_pred - self.negative_margin))
        return ops.sum(targets * present + self.absent_weight * (1 - targets) * absent, axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "positive_margin": self.positive_margin,
            "negative_margin": self.negative_margin,
            "absent_weight": self.absent_weight,
        }


@register
class SpreadLoss(keras.losses.Loss):
    """The spread loss on capsule activations (Hinton, Sabour and Frosst, 2018).

        Σ over present t and absent k of max(0, m - (a_t - a_k))²

    Args:
        margin: m. A classifier whose capsules have activations, such as `MatrixCapsNet`, replaces
            it with one that rises from `margin_start` to `margin_end`. Elsewhere it is fixed.
        name: As in Keras.
    """

    def __init__(self, *, margin: float = 0.2, name: str = "spread_loss", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.margin = _checks.number("margin", margin, high=1)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        targets = to_targets(y_true, y_pred.shape, self.dtype)
        if is_sparse(y_true, y_pred.shape):  # one present class: no need for all pairs
            gaps = ops.sum(targets * y_pred, axis=-1, keepdims=True) - y_pred
            return ops.sum((1 - targets) * ops.square(ops.relu(self.margin - gaps)), axis=-1)
        gaps = ops.expand_dims(y_pred, -1) - ops.expand_dims(y_pred, -2)
        pairs = ops.expand_dims(targets, -1) * (1 - ops.expand_dims(targets, -2))
        return ops.sum(pairs * ops.square(ops.relu(self.margin - gaps)), axis=(-2, -1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "margin": self.margin}


@register
class CrossEntropyLoss(keras.losses.Loss):
    """Cross-entropy, for the networks that were published with it.

        -Σ_k T_k ln p_k,  and with `multi_label` also  -Σ_k (1 - T_k) ln(1 - p_k)

    Args:
        multi_label: Each class has a probability of its own.
        from_logits: The probabilities are the scores' softmax, or with `multi_label` their sigmoid.
        scale: With `from_logits`, a factor on the scores. Capsule lengths lie too close together
            to be logits as they are, and train well with 10.
        mean_weight: The weight of the added term max(0, mean score - 0.5)². A softmax ignores the
            mean, so capsule lengths may otherwise all drift to 1 and stop learning. They need 10.
        name: As in Keras.
    """

    def __init__(
        self,
        *,
        multi_label: bool = False,
        from_logits: bool = False,
        scale: float = 1.0,
        mean_weight: float = 0.0,
        name: str = "cross_entropy_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.multi_label = _checks.boolean("multi_label", multi_label)
        self.from_logits = _checks.boolean("from_logits", from_logits)
        self.scale = _checks.positive("scale", scale)
        self.mean_weight = _checks.number("mean_weight", mean_weight)
        if self.scale != 1 and not self.from_logits:
            raise ValueError("`scale` applies to logits. Set from_logits=True, or leave it out.")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        loss = self._cross_entropy(to_targets(y_true, y_pred.shape, self.dtype), y_pred)
        if not self.mean_weight:
            return loss
        return loss + self.mean_weight * ops.square(ops.relu(ops.mean(y_pred, axis=-1) - 0.5))

    def _cross_entropy(self, targets: Tensor, y_pred: Tensor) -> Tensor:
        y_pred = y_pred if self.scale == 1 else y_pred * self.scale
        # Keras's own functions would look behind scores that come from a sigmoid.
        if self.from_logits and self.multi_label:
            return ops.sum(ops.softplus(y_pred) - targets * y_pred, axis=-1)
        if self.from_logits:
            return -ops.sum(targets * ops.log_softmax(y_pred), axis=-1)
        terms = targets * ops.log(y_pred + _LEAST_PROBABILITY)
        if self.multi_label:
            terms = terms + (1 - targets) * ops.log(1 - y_pred + _LEAST_PROBABILITY)
        return -ops.sum(terms, axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "multi_label": self.multi_label,
            "from_logits": self.from_logits,
            "scale": self.scale,
            "mean_weight": self.mean_weight,
        }
