"""The models and runs whose files are kept in `released`. Only names of release 0.1 appear here."""

import argparse
import importlib
import inspect
import pkgutil

import keras
import numpy as np
from helpers import TINY, separable, tiny_model

import keras_capsules
from _keras_capsules_cli.parser import make_parser
from keras_capsules import layers, losses

SHAPE = (19, 21, 1)
X, Y = separable(6, SHAPE, 3)
TOKENS = np.array([[3, 1, 4, 0, 0], [1, 5, 0, 0, 0], [2, 6, 5, 3, 5]] * 2, "int32")


def classifier(kind, muon=False, **options):
    model = tiny_model(kind, SHAPE, 3, **options)
    model.compile(muon=muon, learning_rate=0.02)
    return model


def backbone():
    return keras.Sequential([keras.Input(SHAPE), keras.layers.Conv2D(3, 5, strides=2)])


def sequential(shape, dtype, *stack):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.compile(keras.optimizers.Adam(0.02), losses.MarginLoss())
    return model


MODELS = {
    "capsnet-prior": lambda: classifier(
        "capsnet", stem="compact", learn_prior=True, leaky=True, pixel_range=(0, 300)
    ),
    "stm-muon": lambda: classifier("stm", True, stem="pooled", learn_prior=True),
    "stm-backbone": lambda: classifier(
        "stm", True, stem=backbone(), stem_filters=None, reconstruction_weight=0
    ),
    "matrix-muon": lambda: classifier("matrix", True, stem="compact", margin_end=0.7),
    "vector-layers": lambda: sequential(
        SHAPE,
        "float32",
        keras.layers.Rescaling(1 / 64),
        layers.PrimaryCapsule(2, 4, 5, strides=3, kernel_regularizer="l2"),
        layers.ConvCapsule(3, 4, 2, learn_prior=True, activation="e_squash"),
        layers.DenseCapsule(3, 5, learn_prior=True, routing_iterations=2, vote_scale=0.5),
        layers.CapsuleLength(),
    ),
    "matrix-layers": lambda: sequential(
        SHAPE,
        "float32",
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(3, 5, strides=3),
        layers.PrimaryMatrixCapsule(2),
        layers.ConvMatrixCapsule(3, 2, padding="same", algorithm="direct", temperature=4),
        layers.ClassMatrixCapsule(3, inverse_temperature=[0.5, 1, 2]),
    ),
    "text": lambda: sequential(
        (None,),
        "int32",
        keras.layers.Embedding(7, 6, mask_zero=True, embeddings_initializer="he_normal"),
        keras.layers.GRU(8, return_sequences=True),
        layers.SharedCapsule(3, 5, num_shared_matrices=1, learn_prior=True),
        layers.CapsuleLength(),
    ),
}

# Release 0.1 read the words among these as True.
WORDS = {**TINY, "attention": "no", "leaky": "off", "reconstruction_weight": 0}
MATRIX = {"conv_filters": 2, "capsule_types": [2, 2, 2], "stem": "compact"}


def inputs(name):
    return TOKENS if name == "text" else X


def shown(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def options():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: [word for action in parser._actions for word in action.option_strings]
        for name, parser in commands.choices.items()
    }


def public_surface():
    """Each public name's arguments with their defaults, and each command's options."""

    def arguments(function):
        return {
            p.name: [p.kind.name, None if p.default is p.empty else shown(p.default)]
            for p in inspect.signature(function).parameters.values()
            if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }

    def of_class(cls):
        found = {"": {}}
        for base in reversed(cls.__mro__):
            if base.__module__.startswith("keras_capsules"):
                for name, member in vars(base).items():
                    if name == "__init__":
                        found[""] |= arguments(member)
                    elif name[0] != "_" and inspect.isfunction(member):
                        found[name] = arguments(member)
        return found

    names = {}
    for part in (m.name for m in pkgutil.iter_modules(keras_capsules.__path__) if m.name[0] != "_"):
        module = importlib.import_module(f"keras_capsules.{part}")
        for name in getattr(module, "__all__", ()):
            thing = getattr(module, name)
            found = of_class(thing) if inspect.isclass(thing) else {"": arguments(thing)}
            names[f"{module.__name__}.{name}"] = found
    return {"names": names, "options": options()}
