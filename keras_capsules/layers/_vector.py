"""The base of the layers that route vector capsules."""

import math
from typing import Any

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.layers._routed import RoutedLayer, of_routing
from keras_capsules.routing import Dynamic


class VectorRoutedLayer(RoutedLayer):
    _default_routing = Dynamic
    _has_activations = False

    activation = of_routing("activation")
    leaky = of_routing("leaky")
    learn_prior = of_routing("learn_prior")
    prior = of_routing("prior")

    def __init__(
        self,
        *,
        activation: Any = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        vote_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        shorthand = {"activation": activation, "leaky": leaky, "learn_prior": learn_prior}
        super().__init__(shorthand, **kwargs)
        self.vote_scale = _checks.positive("vote_scale", vote_scale)

    def _add_scaled_matrices(
        self, shape: tuple[int, ...], terms: float, rivals: float, length: float = 0.4
    ) -> None:
        """Add `kernel`.

        A parent starts as a sum of `terms` independent votes, each divided among `rivals`
        parents. The scale gives that sum about `length` for unit children. Past ten rivals it
        grows more slowly: votes large enough to make up for them would make routing run away.
        """
        gain = length * min(rivals, math.sqrt(10 * rivals)) / self.vote_scale
        self._add_matrices(shape, gain / math.sqrt(terms * shape[-1]))

    def _matrices(self) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        return kernel if self.vote_scale == 1 else kernel * self.vote_scale
