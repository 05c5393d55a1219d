"""A run's batches, in the form that its model and its loss take."""

from typing import Any

import keras

from keras_capsules.data import ImageData, _runs
from keras_capsules.models._label_forms import label_form
from keras_capsules.models._task import Task, describe, rescale


def task_of(data: ImageData) -> Task:
    return Task(data.image_shape, list(data.class_names), (0.0, 255.0), data.multi_label)


def training_batches(recipe: Any, data: ImageData, first_step: int = 0) -> Any:
    """For a `completed` recipe."""
    return _runs.endless_batches(
        data, recipe.batch_size, recipe.augment, recipe.seed, first_step, recipe.class_weights
    )


def for_fit(model: Any, recipe: Any, data: ImageData, first_step: int = 0) -> dict[str, Any]:
    """The arguments of `model.fit` that hold the data."""
    validation = data.validation.dataset(batch_size=recipe.batch_size)
    return {
        "x": _adapted(training_batches(recipe, data, first_step), model),
        "validation_data": _adapted(validation, model),
        "shuffle": False,
    }


def _adapted(batches: Any, model: Any) -> Any:
    import tensorflow as tf

    task, loss = describe(model), keras.tree.flatten(model.loss)[0]
    adaptive = loss in ("crossentropy", "ce")  # Keras picks by the labels
    form = None if adaptive else label_form(keras.losses.get(loss))
    if form == "numbers" and task.multi_label:
        raise ValueError("A sparse loss cannot take several labels for an image. Use another.")
    one_hot = form == "rows" and not task.multi_label
    if not one_hot and task.pixel_range == (0, 255):
        return batches

    @tf.autograph.experimental.do_not_convert
    def adapt(images: Any, labels: Any, *weights: Any) -> Any:
        labels = tf.one_hot(labels, task.num_classes) if one_hot else labels
        return rescale(tf.cast(images, "float32"), task.pixel_range), labels, *weights

    return batches.map(adapt)
