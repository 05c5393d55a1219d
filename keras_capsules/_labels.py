"""Integer, one-hot and multi-hot labels, brought to one form."""

from keras import ops

from keras_capsules._backend import Shape, Tensor, require


def label_rule(classes: int) -> str:
    return (
        f"Labels must be whole numbers from 0 to {classes - 1}, or rows of {classes} values from "
        "0 to 1. Renumber the labels from 0, or build the model with more classes."
    )


def is_sparse(labels: Tensor, scores_shape: Shape) -> bool:
    """Whether the labels are class numbers, with or without a last axis of 1."""
    return len(labels.shape) < len(scores_shape) or labels.shape[-1] == 1 != scores_shape[-1]


def to_targets(labels: Tensor, scores_shape: Shape, dtype: str = "float32") -> Tensor:
    """Labels in the scores' shape. A label out of range raises, or where it cannot, gives NaN."""
    labels, classes = ops.cast(labels, dtype), scores_shape[-1]
    sparse = classes > 1 and is_sparse(labels, scores_shape)
    if len(labels.shape) == len(scores_shape) - 1:
        labels = ops.expand_dims(labels, -1)
    expected = (*scores_shape[1:-1], 1 if sparse else classes)
    sizes = zip(labels.shape[1:], expected, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differ or len(labels.shape) != len(scores_shape):
        raise ValueError(
            f"{label_rule(classes)} Received shape {tuple(labels.shape)} for scores of shape "
            f"{tuple(scores_shape)}."
        )
    if not sparse:
        return labels
    targets = ops.cast(ops.equal(labels, ops.arange(classes, dtype=dtype)), dtype)
    found = ops.sum(targets, axis=-1, keepdims=True)
    require(ops.all(found > 0), label_rule(classes))
    return targets / found
