"""Faster forms of the functions in `ops`. Each is tested against its plain form. None is public."""

from keras_capsules.ops.fast._convolution import Axis, break_even_batch, plan_axes, transform_conv
from keras_capsules.ops.fast._dynamic_routing import (
    DynamicSettings,
    Gains,
    route_children,
    route_groups,
    route_votes,
)
from keras_capsules.ops.fast._em_routing import block_matrix_votes, route_by_moments
