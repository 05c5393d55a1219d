"""The softmax over a child's parents, which are seldom the last axis."""

from keras import ops

from keras_capsules._backend import Tensor, is_quantizing_to_int8, max_keepdims


def exponentials(logits: Tensor, axis: int, leaky: bool) -> tuple[Tensor, Tensor]:
    """`exp(logits - peak)` and the peak along `axis`, which a leak's logit of 0 joins."""
    peak = max_keepdims(ops.stop_gradient(logits), axis)
    if leaky:
        peak = ops.maximum(peak, 0.0)
    return ops.exp(logits - peak), peak


def softmax(logits: Tensor, *, axis: int = -1, leaky: bool = False) -> Tensor:
    """Softmax without a transpose. `leaky` adds a logit of 0 and drops its share."""
    if is_quantizing_to_int8() and not leaky:  # TFLite has its own, over the last axis
        return ops.swapaxes(ops.softmax(ops.swapaxes(logits, axis, -1)), axis, -1)
    weights, peak = exponentials(logits, axis, leaky)
    total = ops.sum(weights, axis=axis, keepdims=True)
    return weights * ops.reciprocal(total + ops.exp(-peak) if leaky else total)
