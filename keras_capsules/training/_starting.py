"""The model with which a run starts or goes on."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules.data import ImageData
from keras_capsules.models import _storage
from keras_capsules.models._registry import NamedModel
from keras_capsules.models._task import count_classes
from keras_capsules.training import _batches, _devices, _recipes
from keras_capsules.training._building import build_model
from keras_capsules.training._recipes import Recipe
from keras_capsules.training._run_folder import Progress, RunFolder


def start(
    recipe: Recipe,
    entry: NamedModel,
    given: Any,
    data: ImageData,
    resumed: RunFolder | None,
    strategy: Any,
) -> tuple[Any, Progress]:
    """The compiled model to train, in the state that the run has reached."""
    stored, progress, task = None, Progress(), _batches.task_of(data)
    if given is not None and _devices.replicas(strategy) > 1:
        # Its variables were not made for the replicas, so a copy trains in its place.
        original = build_model(recipe, entry, task)
        original.optimizer.build(original.trainable_variables)  # outside the scope, as they are
        entry = NamedModel(entry.name, lambda input_shape, num_classes: _storage.reloaded(original))
    with strategy.scope():
        if resumed is not None and (latest := resumed.latest()):
            progress = resumed.progress(latest)
            stored = _storage.load_model(latest, compile=True)
            if given is None:
                return stored, progress
        model = build_model(recipe, entry, task)
        if _recipes.is_built_in(entry):
            return model, progress
        model.optimizer.build(model.trainable_variables)
    copy = _storage.checked_copy(model)
    if resumed is not None and stored is not None:
        if not _storage.same_network(copy, stored):
            raise ValueError(
                f"{resumed.path} was started with another network than this `model`. Resume it "
                "with that network or without `model`, or start a new run."
            )
        with strategy.scope():
            model.compile_from_config(stored.get_compile_config())
            model.load_weights(latest)
    return model, progress


def as_builder(model: Any, image_shape: Sequence[int]) -> Any:
    """For a model, a builder of its copies. Anything else is returned as it is."""
    if not isinstance(model, keras.Model):
        return model
    count_classes(model, image_shape)  # only a built model can be copied
    model.image_shape = getattr(model, "image_shape", tuple(image_shape))
    return lambda input_shape, num_classes: _storage.reloaded(model)


def check_fresh_layers(first: Any, second: Any, turn: str) -> None:
    """For two models from one builder, which is to serve each trial or fold."""
    if set(map(id, first.trainable_weights)) & set(map(id, second.trainable_weights)):
        raise ValueError(
            f"The builder gives each model the same trainable layers, so each {turn} would go on "
            "from the last. Make the layers inside the builder, or pass a model instead."
        )
