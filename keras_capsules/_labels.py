"""Integer, one-hot and multi-hot labels, brought to one form."""

from keras import ops

from keras_capsules._backend import Tensor, require


def label_rule(classes: int) -> str:
    return (
        f"Labels must be whole numbers from 0 to {classes - 1}, or rows of {classes} values from "
        "0 to 1. Renumber the labels from 0, or build the model with more classes."
    )


def is_sparse(labels: Tensor, classes: int) -> bool:
    return len(labels.shape) == 1 or labels.shape[-1] == 1 != classes


def to_targets(labels: Tensor, classes: int, dtype: str = "float32") -> Tensor:
    """Labels as `(batch, classes)`. A label out of range raises, or where it cannot, gives NaN."""
    labels = ops.cast(labels, dtype)
    if classes == 1:
        return ops.reshape(labels, (-1, 1))
    if not is_sparse(labels, classes):
        if labels.shape[-1] not in (None, classes):
            raise ValueError(f"{label_rule(classes)} Received shape: {tuple(labels.shape)}")
        return labels
    labels = ops.reshape(labels, (-1, 1))
    targets = ops.cast(ops.equal(labels, ops.arange(classes, dtype=dtype)), dtype)
    found = ops.sum(targets, axis=-1, keepdims=True)
    require(ops.all(found > 0), label_rule(classes))
    return targets / found
