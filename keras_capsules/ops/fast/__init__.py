"""The functions of `ops`, made fast. Each is tested against its plain form. All are private."""

from keras_capsules.ops.fast._bilinear import Axis
from keras_capsules.ops.fast._block_votes import block_votes
from keras_capsules.ops.fast._convolution import break_even_batch, plan_axes, transform_conv
from keras_capsules.ops.fast._factored_dynamic import (
    DynamicSettings,
    Gains,
    from_children,
    from_groups,
    from_votes,
)
from keras_capsules.ops.fast._moment_em import from_moments
