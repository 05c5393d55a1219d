"""The models and runs of release 0.2 whose files are kept in `released`. Only its names appear."""

import keras
import numpy as np
from helpers import TINY
from layouts import pictures
from stored import SHAPE, X

import keras_capsules as kc
from keras_capsules import layers, routing, training

SMALL = {"stem": "compact", "stem_filters": 2}
SIGNAL, VOLUME = (19, 21), (19, 7, 3, 1)
NO_DECODER = {**TINY, "reconstruction_weight": 0}


def compiled(model):
    model.compile(learning_rate=0.02)
    return model


def encoder():
    return keras.Sequential(
        [
            layers.PrimaryCapsule(2, 4, 5, strides=4),
            layers.CapsuleNormalization(),
            layers.ConvCapsule(3, 4, 2, routing=routing.InvertedAttention()),
            layers.SharedCapsule(3, 5, routing=routing.SelfAttention()),
        ]
    )


MODELS = {
    "efficient": lambda: compiled(kc.EfficientCapsNet(SHAPE, 3, **SMALL, reconstruction_weight=0)),
    "inverted": lambda: compiled(
        kc.models.InvertedCapsNet(SHAPE, 3, **SMALL, capsule_types=(2, 3, 2))
    ),
    "variational": lambda: compiled(
        kc.models.VariationalCapsNet(SHAPE, 3, conv_filters=3, capsule_types=(2, 3, 2))
    ),
    "own-encoder": lambda: compiled(
        kc.CapsuleClassifier(SHAPE, 3, encoder=encoder(), decoder_units=(4,))
    ),
    "sharp-signal": lambda: compiled(
        kc.STMCapsNet(SIGNAL, 3, **{**NO_DECODER, "stem": "residual"}, sharpness=1)
    ),
    "volume": lambda: compiled(kc.CapsNet(VOLUME, 3, **NO_DECODER, stem="compact")),
}


def stack():
    """Three routed layers with no normalisation, whose large matrices keep their capsules long."""
    large = {"kernel_initializer": keras.initializers.RandomNormal(stddev=1.5)}
    routed = [layers.DenseCapsule(count, 4, **large) for count in (5, 4, 3)]
    start = [
        keras.Input(SHAPE),
        keras.layers.Rescaling(1 / 255),
        layers.PrimaryCapsule(2, 4, 9, strides=6),
    ]
    return keras.Sequential([*start, *routed, layers.CapsuleLength()])


UNTRAINED = {
    "stack": stack,
    "shortcut": lambda: kc.models.InvertedCapsNet(
        SHAPE, 3, stem_filters=2, capsule_types=(2, 2, 2)
    ),
}


def inputs(name):
    return X.reshape(-1, *{"sharp-signal": SIGNAL, "volume": VOLUME}.get(name, SHAPE))


def patients(root):
    """Images of several sizes, four for each patient. The last dozen copy the first."""
    rng = np.random.default_rng(0)
    scans = [rng.integers(256, size=(8, 6 + i % 7, 1), dtype="uint8") for i in range(48)]
    return pictures(
        root, lambda i: f"{'ab'[i // 4 % 2]}/{i // 4} ({i % 4}).png", scans + scans[:12]
    )


def recipe(name):
    settings = {
        "stopped-run": {"arguments": NO_DECODER, "epochs": 2, "batch_size": 16},
        "search": {"arguments": NO_DECODER, "monitor": "auc"},
        "study": {"model": "cnn", "arguments": {"stem_filters": 2, "head_filters": 2}, "folds": 2},
    }
    settings["patients-study"] = settings["study"]
    settings["patients-run"] = {**settings["study"], "folds": None}
    return training.Recipe(**{"epochs": 1, **settings[name]})
