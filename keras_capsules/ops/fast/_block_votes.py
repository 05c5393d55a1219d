"""Matrix capsules' votes as one large product."""

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor


def block_votes(poses: Tensor, kernel: Tensor) -> Tensor:
    """`matrix_votes` through block-diagonal 16 by 16 matrices.

    That is four times the arithmetic but much less time, as the votes come out in order.
    """
    children, parents = kernel.shape[:2]
    place = np.einsum("bf,cg,ae->bcafeg", *[np.eye(4, dtype="float32")] * 3).reshape(16, 256)
    blocks = ops.matmul(ops.reshape(kernel, (-1, 16)), ops.cast(place, kernel.dtype))
    blocks = ops.transpose(ops.reshape(blocks, (children, parents, 16, 16)), (0, 2, 1, 3))
    poses = ops.transpose(poses, (1, 0, 2))
    votes = ops.matmul(poses, ops.reshape(blocks, (children, 16, parents * 16)))
    return ops.reshape(votes, (children, -1, parents, 16))
