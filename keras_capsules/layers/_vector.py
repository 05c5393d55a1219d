"""The base of the layers that route vector capsules."""

import math
from typing import Any

from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Tensor
from keras_capsules.layers._normalization import CapsuleNormalization
from keras_capsules.layers._routed import RoutedLayer, of_routing
from keras_capsules.routing import Dynamic

# The usual initial scale has to keep short children from fading. Normalised ones do not need
# that, and with matrices this much smaller a deep stack learns several points more in few epochs.
_AFTER_NORMALIZATION = 0.3


class VectorRoutedLayer(RoutedLayer):
    _default_routing = Dynamic
    _has_activations = False

    activation = of_routing("activation")
    leaky = of_routing("leaky")
    learn_prior = of_routing("learn_prior")
    sharpness = of_routing("sharpness")
    anneal = of_routing("anneal")
    prior = of_routing("prior")

    def __init__(
        self,
        *,
        activation: Any = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        sharpness: float | None = None,
        anneal: bool = True,
        vote_scale: float = 1.0,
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
        self._initial_share = 1.0

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.built and isinstance(_compat.source_of(inputs), CapsuleNormalization):
            self._initial_share = _AFTER_NORMALIZATION
        return super().__call__(inputs, *args, **kwargs)

    def _add_scaled_matrices(
        self, shape: tuple[int, ...], terms: float, rivals: float, length: float = 0.4
    ) -> None:
        """Add `kernel`.

        A parent starts as a sum of `terms` independent votes, each divided among `rivals`
        parents. The scale gives that sum about `length` for unit children. Past ten rivals it
        grows more slowly: votes large enough to make up for them would make routing run away.
        """
        gain = length * min(rivals, math.sqrt(10 * rivals)) / self.vote_scale
        self._add_matrices(shape, self._initial_share * gain / math.sqrt(terms * shape[-1]))

    def _matrices(self) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        return kernel if self.vote_scale == 1 else kernel * self.vote_scale
