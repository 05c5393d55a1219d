"""A stand-in for a model whose backbone is frozen, which trains on features computed once."""

import dataclasses
import warnings
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_capsules.data import ImageData, map_samples
from keras_capsules.export import predictor_of
from keras_capsules.models import NamedModel, backbone_of
from keras_capsules.task import UINT8_RANGE, Task, rescale, task_of
from keras_capsules.training._devices import Strategy
from keras_capsules.training._model import build_model
from keras_capsules.training._settings import ModelSettings

_TOLERANCE = {"float32": 1e-3, "mixed_float16": 1e-2, "mixed_bfloat16": 3e-2}


class Head:
    """The same builder's model with nothing in the backbone's place, and its own variables."""

    def __init__(
        self, whole: keras.Model, model: keras.Model, backbone: keras.layers.Layer
    ) -> None:
        self.model, self._whole = model, whole
        self._extractor = keras.Model(whole.inputs[0], backbone.output)
        left_out = set(map(id, backbone.weights))
        rest = [weight for weight in whole.weights if id(weight) not in left_out]
        theirs = [*rest, *whole.optimizer.variables]
        self._pairs = list(zip([*model.weights, *model.optimizer.variables], theirs, strict=True))
        for own, other in self._pairs:
            own.assign(other)

    @classmethod
    def of(
        cls,
        whole: keras.Model,
        settings: ModelSettings,
        builder: NamedModel,
        data: ImageData,
        strategy: Strategy,
    ) -> Self | None:
        """None unless it proves to be the same function. A decoder, for one, needs the pixels."""
        backbone: keras.layers.Layer = backbone_of(whole)
        place = whole.layers.index(backbone) if backbone in whole.layers else None
        if (
            place is None
            or not hasattr(whole, "inputs")
            or getattr(whole, "decoder", None) is not None
        ):
            return None
        if any(layer.variables for layer in whole.layers[:place]):  # it learns, or is random
            return None
        task = Task(backbone.output.shape[1:], data.class_names, UINT8_RANGE, data.multi_label)
        try:
            with strategy.scope(), warnings.catch_warnings(action="ignore"):
                model = build_model(settings, builder, task, keras.layers.Identity())
                for each in (whole, model):
                    if not each.optimizer.built:
                        each.optimizer.build(each.trainable_variables)
                head = cls(whole, model, backbone)
        except Exception:  # a user's builder may be absent, or fail in any way on such input
            return None
        images = rescale(data.test.images[:2], task_of(whole).pixel_range).astype("float32")
        both = whole(images), model(ops.cast(head._extractor(images), "float32"))
        first, second = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in both)
        agree = np.abs(first - second).max() <= _TOLERANCE[settings.precision] * np.abs(first).max()
        return head if agree else None

    def features(self, data: ImageData) -> ImageData:
        task = dataclasses.replace(task_of(self._whole), calibration=None, thresholds=None)
        extractor = predictor_of(self._extractor, task)
        return map_samples(data, extractor.scores, self._extractor.output_shape[1:])

    def handed_back(self) -> keras.Model:
        """The whole model, brought to this one's state."""
        for own, other in self._pairs:
            other.assign(own)
        return self._whole
