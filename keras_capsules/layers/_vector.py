"""The base of the layers that route vector capsules."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
from keras import ops

from keras_capsules import _checks, _compat, _migrate
from keras_capsules._backend import Tensor, WeightStore
from keras_capsules.layers._normalization import CapsuleNormalization, normalized
from keras_capsules.layers._routed import RoutedLayer
from keras_capsules.ops import Activation, apply_mask, clip_sample_norms
from keras_capsules.routing import Dynamic, InvertedAttention, Routing

# The usual initial scale has to keep short children from fading. Normalised ones do not need
# that, and with matrices this much smaller a deep stack learns several points more in few epochs.
_AFTER_NORMALIZATION = 0.3
_ROUTED_BY = "_capsules_routed_by"
_NORMALIZATIONS = (
    CapsuleNormalization,
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
)


class VectorRoutedLayer(RoutedLayer):
    _default_routing = Dynamic
    _has_activations = False
    _starts_long: ClassVar[bool] = False  # whether one more routed layer can learn from its output

    def __init__(
        self,
        *,
        activation: str | Activation | None = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        sharpness: float | None = None,
        anneal: bool = True,
        vote_scale: float = 1.0,
        normalize: bool | None = None,
        **kwargs: Any,
    ) -> None:
        shorthand = {
            "activation": activation,
            "leaky": leaky,
            "learn_prior": learn_prior,
            "sharpness": sharpness,
            "anneal": anneal,
        }
        super().__init__(shorthand, **kwargs)
        self.vote_scale = _checks.positive("vote_scale", vote_scale)
        self.normalize = None if normalize is None else _checks.boolean("normalize", normalize)
        self._after_normalization = False

    def __call__(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        earlier = _routed_before(inputs)
        if not self.built:
            self._after_normalization = isinstance(_compat.source_of(inputs), CapsuleNormalization)
            if self.normalize is None:
                self.normalize = _have_faded(earlier)
        outputs = super().__call__(inputs, *args, **kwargs)
        if not isinstance(outputs, keras.KerasTensor):
            _compat.attach(outputs, _ROUTED_BY, (*earlier, self))
        return outputs

    def load_own_variables(self, store: WeightStore) -> None:
        """The weights decide whether the layer normalises, as they were trained that way."""
        own = dict(_migrate.routed_layer_weights(store, self.routing))
        if self.built and "1" in own and not self.normalize:
            self.normalize = True
            _compat.add_late_weight(self, self._add_normalization_switch)
        if own and self.normalize:
            own.setdefault("1", 0.0)
        keras.layers.Layer.load_own_variables(self, own)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {k: v for k, v in config.items() if k != "normalize" or v is not False}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        if "normalize" not in config:
            layer.normalize = False
        return layer

    def _add_scaled_matrices(
        self, shape: tuple[int, ...], terms: float, rivals: float, length: float = 0.4
    ) -> None:
        """Add `kernel`.

        A parent starts as a sum of `terms` independent votes, each divided among `rivals`
        parents. The scale gives that sum about `length` for unit children. Past ten rivals it
        grows more slowly: votes large enough to make up for them would make routing run away.
        """
        gain = length * min(rivals, math.sqrt(10 * rivals)) / self.vote_scale
        self.normalize = bool(self.normalize)
        if self.normalize or self._after_normalization:
            gain *= _AFTER_NORMALIZATION
        self._add_matrices(shape, gain / math.sqrt(terms * shape[-1]))
        if self.normalize:
            self._add_normalization_switch()

    def _add_normalization_switch(self) -> None:
        self.normalization_on = self.add_weight(
            name="normalization_on", shape=(), initializer="ones", trainable=False, autocast=False
        )

    def _children(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """A masked child becomes zero, and so adds to no parent."""
        children = ops.cast(clip_sample_norms(apply_mask(inputs, mask)), self.variable_dtype)
        if not self.normalize:
            return children
        on = ops.convert_to_tensor(self.normalization_on)
        return on * normalized(children, mask) + (1 - on) * children

    def _matrices(self) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        return kernel if self.vote_scale == 1 else kernel * self.vote_scale


def _routed_before(inputs: Tensor) -> Sequence[keras.layers.Layer]:
    """Return the layers that these capsules have come through since they were last normalised.

    A subclassed model has no graph. There, a routed layer's output carries that list itself.
    """
    earlier = _compat.layers_behind(inputs, since=_NORMALIZATIONS)
    return _compat.attached(inputs, _ROUTED_BY) or () if earlier is None else earlier


def _have_faded(earlier: Sequence[keras.layers.Layer]) -> bool:
    """Whether these layers leave capsules too short to learn from."""
    routed = [x for x in earlier if isinstance(x, VectorRoutedLayer) and _squashes(x.routing)]
    return len(routed) > 1 or any(not layer._starts_long for layer in routed)


def _squashes(routing: Routing) -> bool:
    """A routing of the user's own is taken to, unless it has an `activation` of None."""
    return bool(getattr(routing, "activation", True)) and not isinstance(routing, InvertedAttention)
