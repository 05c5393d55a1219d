"""The warning for a stack of squashing layers whose capsules have shrunk to nothing."""

import warnings
from collections.abc import Sequence

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Tensor, call_if, tensorflow
from keras_capsules.layers._primary import PrimaryCapsule
from keras_capsules.layers._vector import VectorRoutedLayer
from keras_capsules.ops import SHORTEST


class VanishingWatch:
    """Warns once, of a batch in which no length is long enough to have a gradient."""

    def __init__(self) -> None:
        self._stack: list[str] | None = None  # its layers' names, where they are known
        self._warned = False

    def note_layers(self, layers: Sequence[keras.layers.Layer] | None) -> None:
        if layers is None:
            return
        routed, primary = (
            {x.name for x in layers if isinstance(x, kind)}
            for kind in (VectorRoutedLayer, PrimaryCapsule)
        )
        self._stack = sorted(routed | primary) if max(len(routed), len(primary)) > 1 else []

    @property
    def applies(self) -> bool:
        return self._stack is None or bool(self._stack)

    def check(self, lengths: Tensor) -> None:
        if self.applies and not (tensorflow() and _compat.in_xla()):
            vanished = ops.stop_gradient(lengths) < 1.01 * SHORTEST
            call_if(ops.logical_and(ops.any(vanished), ops.all(vanished)), self._warn)

    def _warn(self) -> None:
        if self._warned:
            return
        self._warned = True
        names = f" after the layers {', '.join(self._stack)}" if self._stack else ""
        warnings.warn(
            f"The capsules' lengths have vanished{names}, so the model gets no gradient from this "
            "batch. Each squash makes a short capsule far shorter. Put a "
            "layers.CapsuleNormalization() after each capsule layer that feeds another. A routed "
            "layer also takes normalize=True.",
            stacklevel=1,
        )
