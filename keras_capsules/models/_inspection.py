"""What reaches a model's capsule layers, wherever in the model they lie."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.layers import Call, RoutedLayer, recorded_calls
from keras_capsules.models import _inputs
from keras_capsules.task import task_of


def in_batches(
    model: keras.Model, function: Callable[[Tensor], Tensor], images: _inputs.Input, batch_size: int
) -> np.ndarray:
    """`function` of an array of the model's images, or of a dataset of batches."""
    task = task_of(model)
    batches = images = _inputs.checked_input(task, images)
    if hasattr(images, "shape"):
        size = _checks.integer("batch_size", batch_size)
        batches = (images[start : start + size] for start in range(0, len(images), size))
    results = []
    for batch in batches:
        pixels = ops.convert_to_numpy(batch[0] if isinstance(batch, tuple) else batch)
        result = function(pixels.astype("float32").reshape(-1, *task.image_shape))
        results.append(float_array(result))
    return np.concatenate(results)


def float_array(x: Tensor) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")))


def random_images(model: keras.Model, count: int) -> np.ndarray:
    task = task_of(model)
    low, high = (task.value_scale or task.pixel_range)[:2]
    return np.random.default_rng(0).uniform(low, high, (count, *task.image_shape)).astype("float32")


def last_call(model: keras.Model, kind: type, images: _inputs.Input = None) -> Call | None:
    """The last call of a layer of this kind as the model scores `images`, or a random one."""
    images = random_images(model, 1) if images is None else images
    with recorded_calls() as calls:
        model(images)
    call = next((call for call in reversed(calls) if isinstance(call.layer, kind)), None)
    if call is None or len(images) > 1:
        return call
    # A classifier may have scored a lone sample beside its copy.
    return Call(call.layer, call.inputs[:1], None if call.mask is None else call.mask[:1])


def couplings_of(model: keras.Model, images: _inputs.Input, batch_size: int) -> np.ndarray:
    def of_batch(x: Tensor) -> Tensor:
        if (call := last_call(model, RoutedLayer, x)) is None:
            raise ValueError("This model has no couplings. That needs a routed layer.")
        return call.layer.couplings(call.inputs, mask=call.mask)

    return in_batches(model, of_batch, images, batch_size)
