"""Look inside a classifier: its poses, couplings and reconstructions, and what routing adds."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Mixin, Tensor
from keras_capsules.layers import Call, EquivariantCapsule, RoutedLayer, recorded_calls
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import _familiarity, _inputs, _probabilities
from keras_capsules.models._inputs import Input
from keras_capsules.ops import pose_angles
from keras_capsules.routing import reports_couplings, switched_off
from keras_capsules.task import Samples, rescale, task_of

_MAX_SAMPLES, _COUPLED_SAMPLES = 1000, 64
_VOTES_IN_A_BATCH = 2**24


class InspectionMixin(Mixin):
    """The methods of `CapsuleClassifier` that show more than its scores."""

    def probabilities(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """Return calibrated probabilities `(batch, classes)`, which allow for class frequencies.

        Each row sums to 1, unless the model is multi-label. A run fits the calibration, and so does
        `evaluation.calibrate`. Training or loading other weights drops it.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return _probabilities.predict_probabilities(self, images, batch_size=batch_size)

    def familiarity(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """Return the share of validation samples that look at least as strange, `(batch,)`.

        Rejecting values below 0.05 keeps about 95% of ordinary samples. A run fits it, and so does
        `models.fit_familiarity`. Training or loading other weights drops it.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return predict_familiarity(self, images, batch_size=batch_size)

    def poses(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """Return the class capsules, `(batch, classes, dim)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return in_batches(self, self.scores_and_poses(), images, batch_size)["poses"]

    def angles(
        self, images: Input, *, batch_size: int = 32, return_certainty: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return each image's rotation, as each class's capsule sees it: `(batch, classes)`.

        The encoder must end in a `layers.EquivariantCapsule`. An angle is in degrees from 0 to 360,
        anticlockwise from a direction that the model chose for the class. So compare angles only
        within a class, and read that of the predicted one.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
            return_certainty: Also return how certain each angle is, as in `ops.pose_angles`.
        """
        if not self.has_angles:
            raise ValueError(
                "This model's poses hold no angle. That needs EquivariantCapsNet, or an encoder "
                "that ends in a layers.EquivariantCapsule."
            )
        poses = self.poses(images, batch_size=batch_size)
        degrees, certainty = map(float_array, pose_angles(poses))
        return (degrees, certainty) if return_certainty else degrees

    @property
    def has_angles(self) -> bool:
        """Whether the poses rotate with the image, so that `angles` applies."""
        last: Any = _compat.source_of(self._poses)
        while getattr(last, "outputs", None):
            last = _compat.source_of(last.outputs[-1])
        return isinstance(last, EquivariantCapsule)

    def couplings(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """Return the last routed layer's couplings, `(batch, *grid, types, classes)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return couplings_of(self, images, batch_size)

    def decode(self, poses: Tensor, *, labels: Tensor = None) -> np.ndarray:
        """Return the decoder's images for class capsules, in the model's pixel range.

        Args:
            poses: `(batch, classes, dim)`, as `poses` gives them, perhaps changed.
            labels: The classes to decode. By default those with the longest pose.
        """
        return ops.convert_to_numpy(self._scaling.from_unit(self._decode(poses, labels)))

    def reconstruct(
        self, images: Input, *, labels: Tensor = None, batch_size: int = 32
    ) -> np.ndarray:
        """Decode each image's class capsule. Sides above `reconstruction_size` come back reduced.

        Args:
            images: As for `predict`.
            labels: The classes to decode. By default the predicted ones.
            batch_size: Images to encode at once.
        """
        outputs = in_batches(self, self.scores_and_poses(), images, batch_size)
        scores, poses = outputs["scores"], outputs["poses"]
        if labels is None:
            labels = scores > 0.5 if self.multi_label else scores.argmax(axis=1)
        return self.decode(poses, labels=labels)

    def scores_and_poses(self) -> keras.Model:
        """Return a plain model of the same layers that gives both in a dict. It has no decoder."""
        return self._averaging_flips(self._scores_and_poses())

    def _scores_and_poses(self) -> keras.Model:
        return keras.Model(self.input, {"scores": self.output, "poses": self._poses})

    def _averaging_flips(self, network: keras.Model) -> keras.Model:
        """Apply `flip_average` to the `scores` of a model that returns a dict."""
        if not self.flip_average:
            return network
        image = keras.Input(self.image_shape, dtype="float32", name="image")
        mirrored, outputs = network(ops.flip(image, len(self.image_shape) - 1)), network(image)
        scores = (outputs["scores"] + mirrored["scores"]) / 2
        return keras.Model(image, {**outputs, "scores": scores})


def feature_model(model: keras.Model) -> keras.Model:
    """Return a model that gives a classifier's outputs and the features for its familiarity."""
    if isinstance(model, InspectionMixin):
        # Poses that rotate with the image would make every new angle unfamiliar.
        network = _familiarity.with_features(
            model._scores_and_poses(), use_poses=not model.has_angles
        )
        return model._averaging_flips(network)
    return _familiarity.with_features(model, use_poses=False)


def predict_familiarity(model: keras.Model, images: Input, *, batch_size: int = 32) -> np.ndarray:
    if (statistics := task_of(model).familiarity_statistics) is None:
        raise ValueError(
            "This model has no familiarity, or lost it when its weights changed. Fit it with "
            "`models.fit_familiarity(model, images)`, on images that it was not trained on."
        )
    network = feature_model(model)
    return in_batches(
        model, lambda x: _familiarity.familiarity(network(x), statistics), images, batch_size
    )


def in_batches(
    model: keras.Model, function: Callable[[Tensor], Tensor], images: Input, batch_size: int
) -> Any:
    """Apply `function` to an array of the model's images, or to a dataset of batches."""
    task = task_of(model)
    batches = images = _inputs.checked_input(task, images)
    if hasattr(images, "shape"):
        size = _checks.integer("batch_size", batch_size)
        batches = (images[start : start + size] for start in range(0, len(images), size))
    results = []
    for batch in batches:
        pixels = ops.convert_to_numpy(batch[0] if isinstance(batch, tuple) else batch)
        result = function(pixels.astype("float32").reshape(-1, *task.image_shape))
        results.append(keras.tree.map_structure(float_array, result))
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *results)


def float_array(x: Tensor) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")))


def random_images(model: keras.Model, count: int) -> np.ndarray:
    task = task_of(model)
    low, high = (task.value_scale or task.pixel_range)[:2]
    return np.random.default_rng(0).uniform(low, high, (count, *task.image_shape)).astype("float32")


def last_call(model: keras.Model, kind: type, images: Input = None) -> Call | None:
    """Return the last call of such a layer as the model scores `images`, or a random image."""
    images = random_images(model, 1) if images is None else images
    with recorded_calls() as calls:
        model(images)
    call = next((call for call in reversed(calls) if isinstance(call.layer, kind)), None)
    if call is None or len(images) > 1:
        return call
    # A classifier may have scored a single sample beside its copy.
    return Call(call.layer, call.inputs[:1], None if call.mask is None else call.mask[:1])


def couplings_of(model: keras.Model, images: Input, batch_size: int) -> np.ndarray:
    def batch_couplings(x: Tensor) -> Tensor:
        if (call := last_call(model, RoutedLayer, x)) is None:
            raise ValueError("This model has no couplings. That needs a routed layer.")
        return call.layer.couplings(call.inputs, mask=call.mask)

    return in_batches(model, batch_couplings, images, batch_size)


def routing_effect(
    model: keras.Model, images: Samples, labels: np.ndarray, scores: np.ndarray | None = None
) -> dict[str, float] | None:
    """Measure what routing adds, on up to 1,000 samples. Return None if it cannot be turned off.

    Switched off, every softmax of every routing is uniform. The couplings are the last layer's.
    The samples' `scores` save computing them again.
    """
    if not (len(labels) and any(isinstance(x, RoutedLayer) for x in _compat.all_layers(model))):
        return None
    task, count = task_of(model), min(len(labels), _MAX_SAMPLES)
    order = np.random.default_rng(0).permutation(len(labels))[:count]
    batches = [np.sort(part) for part in np.array_split(order, -(-count // _batch_size(model)))]
    with_routing, without_routing = [], []
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    for batch in batches:
        x = rescale(images[batch], task.pixel_range)
        with switched_off() as reached:
            without_routing.append(float_array(model(x)))
        if not reached:
            return None
        coupled = len(pairs) * len(x) < _COUPLED_SAMPLES
        if scores is not None and not coupled:
            with_routing.append(scores[batch])
            continue
        with recorded_calls() as calls:
            with_routing.append(float_array(model(x)))
        call = next(call for call in reversed(calls) if isinstance(call.layer, RoutedLayer))
        if coupled and reports_couplings(call.layer.routing):
            couplings = float_array(call.layer.couplings(call.inputs, mask=call.mask))
            with switched_off():
                pairs.append(
                    (couplings, float_array(call.layer.couplings(call.inputs, mask=call.mask)))
                )

    truth, effect = labels[np.concatenate(batches)], {}
    for name, parts in (("accuracy", with_routing), ("accuracy_without_routing", without_routing)):
        effect[name] = CapsuleAccuracy(multi_label=task.multi_label)(truth, np.concatenate(parts))
    if pairs:
        couplings, uniform = map(np.concatenate, zip(*pairs, strict=True))
        effect["largest_coupling"] = couplings.max(axis=-1).mean()
        effect["uniform_coupling"] = uniform.max(axis=-1).mean()
        effect["distance_from_uniform"] = np.abs(couplings - uniform).sum() / (2 * uniform.sum())
    return {"samples": count, **{name: round(float(value), 6) for name, value in effect.items()}}


def _batch_size(model: keras.Model) -> int:
    """Return a batch size at which plain routing, which holds all votes, fits in memory."""
    with recorded_calls() as calls:
        model(random_images(model, 4))
    routed = (call for call in calls if isinstance(call.layer, RoutedLayer))
    sizes = (math.prod(call.inputs.shape[1:]) * call.layer.kernel.shape[1] * 4 for call in routed)
    return min(max(_VOTES_IN_A_BATCH // max(sizes, default=1), 8), 128)
