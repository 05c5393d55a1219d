"""Classes and builders as a user would write them. The commands get this file with `--import`."""

import keras

import keras_capsules as kc
from keras_capsules import layers, routing

register = keras.saving.register_keras_serializable("tests")


@register
class Mean(routing.Routing):
    def call(self, votes):
        return kc.ops.squash(keras.ops.mean(votes, axis=1))


@register
class Weighted(routing.Routing):
    """Uses every optional part of the contract, and suits both kinds of capsule."""

    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def build(self, votes_shape):
        shape = (self.num_matrices(votes_shape), votes_shape[2])
        self.preference = self.add_weight(name="preference", shape=shape, initializer="zeros")

    def couplings(self, votes):
        logits = self.gain * votes[:, :, :, 0] + self.per_child(self.preference, votes)
        return self.softmax(logits)

    def call(self, votes, activations=None):
        shares = self.couplings(votes)
        if activations is not None:
            shares = shares * activations[:, :, None]
        poses = kc.ops.squash(keras.ops.sum(shares[:, :, :, None] * votes, axis=1))
        return poses if activations is None else (poses, keras.ops.tanh(keras.ops.sum(shares, 1)))


def encoder(num_classes, width=6, last=None):
    return keras.Sequential(
        [
            keras.layers.Conv2D(width, 3, 2, activation="relu"),
            layers.PrimaryCapsule(2, 4, 2, strides=2),
            layers.CapsuleNormalization(),
            layers.DenseCapsule(5, 4, routing=Mean()),
            layers.CapsuleNormalization(),
            layers.DenseCapsule(num_classes, 6, routing=last or routing.Dynamic(iterations=2)),
        ]
    )


def build(input_shape, num_classes, *, width=6, decode=True):
    return kc.CapsuleClassifier(
        input_shape,
        num_classes,
        encoder=encoder(num_classes, width),
        reconstruction_weight=0.0005 * decode,
    )


def build_plain(input_shape, num_classes, *, activation="softmax"):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(num_classes, activation),
        ]
    )
