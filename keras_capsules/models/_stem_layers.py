"""Keras layers that train faster on a CPU, with the same weights and answers."""

import keras
from keras import ops

from keras_capsules import kernels
from keras_capsules._backend import Tensor, on_cpu, register, tensorflow


@register
class Conv2D(keras.layers.Conv2D):
    """A convolution without bias or activation that trains through the transform where it pays.

    Weights files find it by its class's name, which must stay that of Keras's.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        bare = not self.use_bias and self.activation is keras.activations.linear
        if training and bare:
            arguments = (inputs, ops.convert_to_tensor(self.kernel), self.strides, self.padding)
            if kernels.is_convolution_faster(*arguments):
                return kernels.convolve(*arguments, training=True)
        return kernels.convolve_padding_batch(super().call, inputs, training)


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalisation that trains through TensorFlow's single CPU kernel where it can."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        tf = tensorflow()
        if not (tf and training and self.trainable and on_cpu()) or self.compute_dtype == "float16":
            return super().call(inputs, training=training, mask=mask)
        x, flat = ops.cast(inputs, self.compute_dtype), len(inputs.shape) != 4
        if flat:  # the kernel takes images only
            x = ops.reshape(x, (ops.shape(x)[0], -1, 1, x.shape[-1]))
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma, self.beta, epsilon=self.epsilon
        )
        count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
        variance = variance * (count - 1) / count  # Keras tracks the biased estimate
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + value * (1 - self.momentum))
        return ops.reshape(y, ops.shape(inputs)) if flat else y
