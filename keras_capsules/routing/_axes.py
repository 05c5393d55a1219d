"""Whether a routing may be used where poses turn."""

import numpy as np
from keras import ops

from keras_capsules.ops import Sharing
from keras_capsules.routing._routing import Routing, connect_routing

_PLACES, _TYPES, _PARENTS = 3, 2, 4


def is_rotation_equivariant(routing: Routing, dim: int) -> bool:
    """Whether turning all votes, and moving the children to other places, only turns the parents.

    A copy is tried with random weights, as initial ones often treat all axes alike.
    """
    rng = np.random.default_rng(0)
    copy = type(routing).from_config(routing.get_config())
    connect_routing(copy, Sharing((_PLACES,), _TYPES, 1, True), None)
    votes = rng.normal(0, 0.5, (2, _PLACES * _TYPES, _PARENTS, dim))
    turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]

    def route(x: np.ndarray) -> np.ndarray:
        return np.asarray(ops.convert_to_numpy(copy(ops.convert_to_tensor(x, "float32"))))

    route(votes)
    for weight in copy.trainable_weights:
        weight.assign_add(rng.uniform(0, 0.5, weight.shape).astype("float32"))
    expected, found = route(votes) @ turn, route(np.roll(votes, _TYPES, axis=1) @ turn)
    # Loose, as a GPU rounds its products to 10 bits.
    return bool(np.abs(found - expected).max() <= 1e-2 * np.abs(expected).max())
