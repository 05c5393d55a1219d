"""The models and runs of release 0.3 whose files are kept in `released`. Only its names appear."""

import keras
from stored import SHAPE, X
from stored_0_2 import NO_DECODER, compiled, patients  # noqa: F401

import keras_capsules as kc
from keras_capsules import layers, training

SQUARE = (19, 19, 1)


def equivariant_cnn():
    model = kc.models.plain_cnn(SQUARE, 3, stem="equivariant", stem_filters=1, head_filters=4)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    return model


def stack():
    return keras.Sequential(
        [
            layers.PrimaryCapsule(2, 4, 7, strides=6),
            layers.ConvCapsuleTranspose(2, 3, 2, strides=2),
            layers.SharedCapsule(3, 5),
        ]
    )


MODELS = {
    "equivariant": lambda: compiled(kc.EquivariantCapsNet(SQUARE, 3, stem_filters=1, mirror=True)),
    "equivariant-cnn": equivariant_cnn,
    "transposed": lambda: compiled(
        kc.CapsuleClassifier(SHAPE, 3, encoder=stack(), reconstruction_weight=0)
    ),
}


def inputs(name):
    return X[:, :, :19] if name.startswith("equivariant") else X


def recipe(name):
    cnn = {"model": "cnn", "arguments": {"stem_filters": 1, "head_filters": 2}}
    settings = {
        "stopped-run": {"arguments": NO_DECODER, "epochs": 2, "batch_size": 16},
        "search": {"arguments": NO_DECODER},
        "patients-study": {**cnn, "seeds": 2, "sensitivity": 0.9, "positive_class": "b"},
    }
    return training.Recipe(**{"epochs": 1, **settings[name]})
