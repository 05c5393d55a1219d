"""The layers and the regulariser from which a classifier's loss is put together."""

import threading
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers import CapsuleLength
from keras_capsules.layers._base import Layer
from keras_capsules.models import _compiling

_RISE_WITHOUT_END = 2000  # steps over which the margin rises when the run's length is unknown

# The latest scores and their poses, on their way from `call` to `compute_loss`. Replicas are
# traced in separate threads.
_latest = threading.local()


def poses_behind(scores: Tensor) -> Tensor:
    """The poses of the latest call if it gave `scores`, and otherwise None."""
    latest, poses = vars(_latest).pop("pair", (None, None))
    return poses if latest is scores else None


def first_of(scores: Tensor, count: Tensor) -> Tensor:
    """The first `count` rows of the latest call's scores, with their poses behind them."""
    poses, scores = poses_behind(scores), scores[:count]
    _latest.pair = (scores, None if poses is None else poses[:count])
    return scores


def flip_averaged(score: Callable[[Tensor], Tensor], axis: int, samples: Tensor) -> Tensor:
    """The mean score of the samples and their mirror images, with the samples' poses behind it."""
    mirrored = score(keras.tree.map_structure(lambda x: ops.flip(x, axis), samples))
    own = score(samples)  # last, as whatever looks inside the model reads the latest call
    mean = (own + mirrored) / 2
    _latest.pair = (mean, poses_behind(own))
    return mean


@register
class ClassScores(CapsuleLength):
    """Capsule lengths that leave the poses where `compute_loss` finds them."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        scores = super().call(inputs, training)
        _latest.pair = (scores, inputs)
        return scores


@register
class ClassActivations(Layer):
    """`ClassScores` for `[activations, poses]`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False, "dtype": "float32"})

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def call(self, inputs: list[Tensor]) -> Tensor:
        scores = ops.cast(inputs[0], "float32")
        _latest.pair = (scores, inputs[1])
        return scores


class EncoderL2(keras.regularizers.L2):
    """The classifier's L2 term. As a regulariser it holds in any model that wraps the layers."""


def penalize_kernels(layers: list[Any], penalty: EncoderL2) -> None:
    """A kernel with a regulariser of its own keeps that."""
    for layer in layers:
        for weight in _compiling.own_kernels(layer):
            if weight.regularizer is None or isinstance(weight.regularizer, EncoderL2):
                weight.regularizer = penalty


class _SampleMean(keras.losses.Loss):
    """Averages per-sample values as Keras does a loss: weighted, and shared among replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def sample_mean(values: Tensor, sample_weight: Tensor = None) -> Tensor:
    return _SampleMean(name="sample_mean", dtype="float32")(values, values, sample_weight)


class MarginSchedule(keras.layers.Layer):
    """Progress from 0 to 1, which never falls back. It is a layer so that it is saved."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        # Progress at the last plan, the steps planned, and the steps taken since.
        self.state = self.add_weight(
            name="state",
            shape=(3,),
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )
        self.state.assign([0.0, float(_RISE_WITHOUT_END), 0.0])
        self.built = True

    def progress(self) -> Tensor:
        start, planned, taken = ops.unstack(ops.convert_to_tensor(self.state))
        return start + (1 - start) * ops.minimum(taken / planned, 1.0)

    def plan(self, remaining: int | None) -> None:
        """Reach 1 in `remaining` steps; None keeps the present pace."""
        if remaining is not None and remaining > 0:
            progress = float(ops.convert_to_numpy(self.progress()))
            self.state.assign([progress, float(remaining), 0.0])

    def advance(self) -> None:
        self.state.assign(self.state + ops.convert_to_tensor([0.0, 0.0, 1.0]))
