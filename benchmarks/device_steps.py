"""What `device_check.py` does with one model at one precision, in a process of its own."""

import importlib
import math
import platform
import time
from typing import Any

import hardware
import keras
import numpy as np
import textbook

import keras_capsules as kc
from keras_capsules._backend import on_cpu
from keras_capsules.training._devices import describe

SHAPE, CLASSES = (28, 28, 1), 10
ROUND, MOST_STEPS = 10, 300


def about() -> tuple[str, bool]:
    """The machine and the versions, and whether it has an accelerator."""
    backend = keras.config.backend()
    return (
        f"{describe(None)}; {platform.system()}, Python {platform.python_version()}, {backend} "
        f"{importlib.import_module(backend).__version__}, Keras {keras.__version__}, "
        f"keras-capsules {kc.__version__}"
    ), not on_cpu()


def down_and_up(x: Any) -> Any:
    """An encoder with the two routed layers of a capsule U-Net."""
    x = keras.layers.Conv2D(16, 5, strides=2, activation="relu")(x)
    x = kc.layers.PrimaryCapsule(4, 8, 3, strides=2)(x)
    x = kc.layers.ConvCapsule(4, 8, 3, strides=2)(x)
    x = kc.layers.ConvCapsuleTranspose(4, 8, 2, strides=2)(x)
    return kc.layers.DenseCapsule(CLASSES, 16)(x)


def build(name: str, form: str, small: bool) -> Any:
    """The compiled model. `form` is `"library"`, `"plain"` (no fast form) or `"textbook"`."""
    filters, types = (16, 4) if small else (256, 32)
    matrix = (16, (4, 4, 4)) if small else (64, (8, 16, 16))
    if form == "textbook":
        if name == "matrix":
            model, loss = textbook.MatrixCapsNet(*matrix, CLASSES), textbook.spread_loss
        else:
            model, loss = textbook.CapsNet(filters, types), textbook.margin_loss
        model.compile("adam", loss, metrics=["accuracy"])
        return model
    if name.endswith("cnn"):
        stem, width = ("whitened", 8) if name == "cnn" else ("equivariant", 4)
        model = kc.models.plain_cnn(
            SHAPE, CLASSES, stem=stem, stem_filters=width if small else None
        )
        model.compile(keras.optimizers.Adam(1e-2), "categorical_crossentropy", metrics=["accuracy"])
        return model
    if name == "matrix":
        model = kc.MatrixCapsNet(SHAPE, CLASSES, conv_filters=matrix[0], capsule_types=matrix[1])
    elif name == "variational":
        model = kc.models.VariationalCapsNet(
            SHAPE, CLASSES, conv_filters=matrix[0], capsule_types=matrix[1]
        )
    elif name == "equivariant":
        model = kc.EquivariantCapsNet(SHAPE, CLASSES, stem_filters=4 if small else None)
    elif name == "transposed":
        model = kc.CapsuleClassifier(SHAPE, CLASSES, encoder=down_and_up)
    elif name == "inverted":
        model = kc.models.InvertedCapsNet(
            SHAPE,
            CLASSES,
            stem="compact",
            stem_filters=8 if small else None,
            capsule_types=matrix[1],
        )
    elif name == "deepcaps":
        model = kc.DeepCaps(SHAPE, CLASSES, num_types=2 if small else 32)
    elif name == "efficient":
        model = kc.EfficientCapsNet(SHAPE, CLASSES, stem_filters=8 if small else None)
    else:
        sizes: dict[str, Any] = {"stem_filters": filters, "primary_types": types}
        if name == "whitened":
            sizes = {
                "stem": "whitened",
                "sharpness": 1,
                **({**sizes, "stem_filters": 8} if small else {}),
            }
        model = (kc.CapsNet if name == "capsnet" else kc.STMCapsNet)(SHAPE, CLASSES, **sizes)
    for layer in model.layers:
        if form == "plain" and hasattr(layer, "algorithm"):
            layer.algorithm = "direct"
    model.compile(schedule_steps=MOST_STEPS, muon=name == "whitened")
    return model


class Clock(keras.callbacks.Callback):
    """Times from the end of the first batch, which may compile, to the end of the last."""

    def _note(self, batch: int, logs: Any) -> None:
        if batch in (0, self.params["steps"] - 1):
            keras.tree.map_structure(keras.ops.convert_to_numpy, logs)  # waits for the device
            self.stamps = [*(self.stamps if batch else []), time.perf_counter()]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._note(batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._note(batch, logs)


class Subject:
    def __init__(self, name: str, precision: str, form: str, small: bool) -> None:
        if precision == "float32" and form != "textbook":
            hardware.forbid_tensor_float()
        keras.config.set_dtype_policy(precision if "mixed" in precision else "float32")
        keras.utils.set_random_seed(0)
        self.model, self.data, self.taken = build(name, form, small), kc.data.load().train, 0
        self.batch = 32 if small or name in ("matrix", "variational") else 128
        self.takes_labels = isinstance(self.model, textbook.CapsNet)

    def _next(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        rows = (self.taken + np.arange(steps * self.batch)) % len(self.data)
        rows = np.random.default_rng(0).permutation(len(self.data))[rows]
        self.taken += len(rows)
        labels = np.eye(CLASSES, dtype="float32")[self.data.labels[rows]]
        return self.data.images[rows].astype("float32"), labels

    def _fit(self, x: np.ndarray, y: np.ndarray, *callbacks: Any) -> dict[str, list[float]]:
        inputs = (x, y) if self.takes_labels else x
        options = {"batch_size": self.batch, "shuffle": False, "verbose": 0}
        return self.model.fit(inputs, y, callbacks=list(callbacks), **options).history

    def _predict(self, x: np.ndarray, y: np.ndarray, *callbacks: Any) -> np.ndarray:
        return self.model.predict(x, batch_size=self.batch, callbacks=list(callbacks), verbose=0)

    def weights(self) -> list[np.ndarray]:
        return self.model.get_weights()

    def first_step(self, weights: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The scores, and the gradients of a real step: the first momentum is proportional."""
        self.model.set_weights(weights)
        batch, optimizer = self._next(1), self.model.optimizer
        scores = self._predict(*batch).astype("float32")
        for _ in range(16):  # float16 skips steps until its loss scale is low enough
            self._fit(*batch)
            if keras.ops.convert_to_numpy(optimizer.iterations):
                break
        momentums = [v for v in optimizer.variables if "momentum" in v.name]
        return scores, [keras.ops.convert_to_numpy(v) for v in momentums]

    def learn(self, accuracy: float) -> int | None:
        """The steps until a round of training batches reaches `accuracy`."""
        for steps in range(ROUND, MOST_STEPS + 1, ROUND):
            logs = self._fit(*self._next(ROUND))
            if not math.isfinite(logs["loss"][0]):
                return None
            if logs["accuracy"][0] >= accuracy:
                return steps
        return None

    def warm_up(self) -> None:
        self._fit(*self._next(1))
        self._predict(*self._next(1))

    def speed(self, seconds: float) -> tuple[float, float, float]:
        """Images a second in training and in inference, and the peak memory."""
        rates = []
        for work in (self._fit, self._predict):
            steps = 2
            for _ in range(2):  # the first pass finds how many steps fill the time
                work(*self._next(steps + 1), clock := Clock())
                rate = steps / (clock.stamps[1] - clock.stamps[0])
                steps = min(max(round(rate * seconds), 2), 200)
            rates.append(rate * self.batch)
        return rates[0], rates[1], hardware.peak_bytes()
