"""The softmax over a child's parents, which are seldom the last axis."""

from typing import Any

from keras import ops

from keras_capsules._backend import Tensor, tensorflow


def exponentials(logits: Tensor, axis: int, leaky: bool) -> tuple[Tensor, Tensor]:
    """`exp(logits - peak)` and the peak along `axis`, which a leak's logit of 0 joins."""
    peak = ops.max(ops.stop_gradient(logits), axis=axis, keepdims=True)
    if leaky:
        peak = ops.maximum(peak, 0.0)
    return ops.exp(logits - peak), peak


def softmax(logits: Tensor, axis: int, leaky: bool = False, training: bool = False) -> Tensor:
    """Softmax without a transpose. `leaky` adds a logit of 0 and drops its share."""

    def forward(logits: Tensor) -> Tensor:
        weights, peak = exponentials(logits, axis, leaky)
        total = ops.sum(weights, axis=axis, keepdims=True)
        return weights * ops.reciprocal(total + ops.exp(-peak) if leaky else total)

    def with_gradient(logits: Tensor) -> tuple[Tensor, Any]:
        y = forward(logits)
        return y, lambda upstream: y * (upstream - ops.sum(upstream * y, axis, keepdims=True))

    # TensorFlow does not fuse the automatic gradient, which takes half as many passes again.
    # Inference stays plain, because a SavedModel does not carry a custom gradient well.
    tf = tensorflow()
    return (
        tf.custom_gradient(with_gradient)(tf.identity(logits))
        if tf and training
        else forward(logits)
    )
