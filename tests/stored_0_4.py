"""The models and runs of release 0.4 whose files are kept in `released`. Only its names appear."""

import keras
from helpers import separable
from stored import SHAPE, X
from stored_0_2 import NO_DECODER, compiled, patients  # noqa: F401

import keras_capsules as kc
from keras_capsules import layers, routing, training


@keras.saving.register_keras_serializable("released")
def root_squash(x):
    return x / keras.ops.sqrt(1 + keras.ops.sum(x * x, axis=-1, keepdims=True))


def ported():
    stopped = routing.Dynamic(stop_gradient=True, use_bias=True)
    encoder = [
        layers.PrimaryCapsule(2, 4, 7, strides=4, use_bias=False, activation=root_squash),
        layers.ConvCapsule(3, 4, 2, dilation_rate=2, routing=stopped),
        layers.SharedCapsule(3, 5, num_shared_matrices=1, share_parents=True, learn_prior=True),
    ]
    decoder = [
        keras.Input((3, 5)),
        keras.layers.Flatten(),
        keras.layers.Dense(19 * 21, "sigmoid"),
        keras.layers.Reshape(SHAPE),
    ]
    parts = {"encoder": keras.Sequential(encoder), "decoder": keras.Sequential(decoder)}
    return kc.CapsuleClassifier(SHAPE, 3, **parts)


MODELS = {
    "deepcaps": lambda: compiled(kc.DeepCaps(SHAPE, 3, num_types=1, class_dim=4)),
    "whitened": lambda: compiled(kc.STMCapsNet(SHAPE, 3, **NO_DECODER, stem="whitened")),
    "wide": lambda: compiled(
        kc.CapsNet(SHAPE, 3, **{**NO_DECODER, "stem_filters": 1}, stem="wide")
    ),
    "paper-stm": lambda: compiled(kc.STMCapsNet(SHAPE, 3, **NO_DECODER, num_shared_matrices=2)),
    "ported": lambda: compiled(ported()),
}

# Enough for familiarity, which needs 40 validation samples.
IMAGES, LABELS = separable(600, (8, 9, 1), 3)
QUERIES = separable(12, (8, 9, 1), 3, seed=1)[0]


def inputs(name):
    return X


def recipe(name):
    cnn = {"model": "cnn", "arguments": {"stem_filters": 1, "head_filters": 2}}
    settings = {
        "stopped-run": {"arguments": NO_DECODER, "epochs": 2, "batch_size": 16},
        "search": {"arguments": NO_DECODER},
        "familiar-run": {"arguments": NO_DECODER, "epochs": 3},
        "patients-study": {**cnn, "folds": 2},
    }
    return training.Recipe(**{"epochs": 1, **settings[name]})
