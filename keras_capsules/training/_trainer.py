"""The calls to `model.fit` that take a model through a run's epochs."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _compat, models
from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.data import ImageData, map_samples
from keras_capsules.export import predictor_of
from keras_capsules.models import CapsuleClassifier, NamedModel
from keras_capsules.task import UINT8_RANGE, Task, rescale, task_of
from keras_capsules.training._batches import fit_arguments
from keras_capsules.training._callbacks import Monitor, NormalizationRefresh, TensorCallback
from keras_capsules.training._devices import OneDevice, Strategy, count_replicas
from keras_capsules.training._model import build_model, compile_for_fine_tuning
from keras_capsules.training._run_folder import Progress
from keras_capsules.training._scoring import validation_size
from keras_capsules.training._settings import Settings

Callbacks = Sequence[keras.callbacks.Callback]

_LEAST_PACE = 100  # steps. A sharpness that rises any faster lets one class take all the children
_HEAD_TOLERANCE = {"float32": 1e-3, "mixed_float16": 1e-2, "mixed_bfloat16": 3e-2}


class Trainer:
    """Fits the model of a run or of a search's trial. A backbone is first frozen, then fine-tuned.

    `feature_cache` keeps a frozen backbone's outputs, which the trials of a search share.
    """

    def __init__(
        self,
        settings: Settings,
        builder: NamedModel,
        data: ImageData,
        strategy: Strategy | None = None,
        feature_cache: dict[str | None, ImageData] | None = None,
    ) -> None:
        self._settings, self._builder, self._data = settings, builder, data
        self._strategy = strategy or OneDevice()
        self._feature_cache = {} if feature_cache is None else feature_cache
        self._steps_per_epoch = settings.steps_per_epoch(len(data.train))
        self._head: Head | None = None

    def whole_model(self, fitted: keras.Model) -> keras.Model:
        """Return the model to save, given the one that a callback sees."""
        return fitted if self._head is None else self._head.update_whole_model()

    def fit(
        self,
        model: keras.Model,
        progress: Progress,
        run_callbacks: Callbacks,
        user_callbacks: Callbacks = (),
    ) -> None:
        """Continue from `progress`, which the `run_callbacks` advance.

        A user's callback may stop the run early, so the schedules then rise sooner. It also sees
        the whole model, whereas the run's may see only the head on a frozen backbone. Every
        callback may see several calls to `model.fit`.
        """
        settings, callbacks = self._settings, [*user_callbacks, *run_callbacks]
        frozen = settings.frozen_epochs or 0
        only_logging = all(isinstance(x, keras.callbacks.TensorBoard) for x in user_callbacks)
        progress.monitor = settings.monitor
        progress.grace = frozen if frozen < settings.epochs else 0
        if not progress.step:
            progress.eases_in = True
            progress.validated = validation_size(settings.monitor, self._data)
            progress.prefers_last = settings.patience is None
            progress.may_stop = settings.patience is not None or not only_logging
        if progress.step < frozen * self._steps_per_epoch:
            self._head = self._build_head(model) if only_logging else None
            if not self._fit_frozen(model, range(frozen), progress, callbacks):
                return
        if frozen == settings.epochs:
            return
        backbone = models.backbone_of(model) if settings.backbone else None
        if backbone is not None and not backbone.trainable:
            backbone.trainable = True
            with self._strategy.scope():
                compile_for_fine_tuning(model, settings.fine_tuning_rate, self._data.multi_label)
        epochs = range(frozen, settings.epochs)
        self._fit_epochs(model, settings, self._data, epochs, progress, callbacks)

    def _fit_frozen(
        self, model: keras.Model, epochs: range, progress: Progress, callbacks: Callbacks
    ) -> bool:
        """Run the frozen epochs without augmentation, so that features can be computed once."""
        settings, head = dataclasses.replace(self._settings, augment=()), self._head
        if head is None:
            return self._fit_epochs(model, settings, self._data, epochs, progress, callbacks)
        if settings.backbone not in self._feature_cache:
            self._feature_cache[settings.backbone] = head.compute_features(self._data)
        features = self._feature_cache[settings.backbone]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The pixels look like")  # they are features
            finished = self._fit_epochs(head.model, settings, features, epochs, progress, callbacks)
        head.update_whole_model()
        self._head = None
        return finished

    def _fit_epochs(
        self,
        model: keras.Model,
        settings: Settings,
        data: ImageData,
        epochs: range,
        progress: Progress,
        callbacks: Callbacks,
    ) -> bool:
        """Finish an interrupted epoch, then run the others. Return False if stopped early."""
        steps, validates = self._steps_per_epoch, bool(len(data.validation))
        first, last = steps * epochs.start, steps * epochs.stop
        total, replicas = last - first, count_replicas(self._strategy)
        pace = models.pace_under_ceiling(total, steps) if progress.may_stop else total
        if progress.eases_in:
            pace = max(pace, _LEAST_PACE)
        if isinstance(model, CapsuleClassifier):
            model.schedule_steps, model.schedule_pace = total, pace
        models.plan_optimizer(
            model, models.SchedulePlan(progress.step - first, total, pace), callbacks
        )
        if settings.monitor != "accuracy" and validates:
            callbacks = [Monitor(settings.monitor, data.validation), *callbacks]
        if progress.eases_in:
            batches = fit_arguments(model, settings, data)["x"]
            callbacks = [NormalizationRefresh(progress, batches, validates), *callbacks]
        while progress.step < last:
            if progress.is_out_of_patience(settings.patience):
                return False
            epoch, done = divmod(progress.step, steps)
            arguments = fit_arguments(model, settings, data, progress.step, replicas)
            remaining = range(epoch, epoch + 1 if done else epochs.stop)
            _fit_without_waiting(model, callbacks, remaining, steps - done, **arguments)
            if model.stop_training:
                return False
        return True

    def _build_head(self, whole: keras.Model) -> "Head | None":
        """Return the model's head, if it proves to compute the same. A decoder needs the pixels."""
        backbone: keras.layers.Layer = models.backbone_of(whole)
        has_decoder = getattr(whole, "decoder", None) is not None
        if backbone not in whole.layers or not hasattr(whole, "inputs") or has_decoder:
            return None
        if any(layer.variables for layer in whole.layers[: whole.layers.index(backbone)]):
            return None  # a layer before the backbone learns, or is random
        data, settings = self._data, self._settings
        task = Task(backbone.output.shape[1:], data.class_names, UINT8_RANGE, data.multi_label)
        try:
            with self._strategy.scope(), warnings.catch_warnings(action="ignore"):
                model = build_model(settings, self._builder, task, keras.layers.Identity())
                head = Head(whole, model, backbone)
        except Exception:  # a user's builder may be missing, or fail in any way on such input
            return None
        images = rescale(data.test.images[:2], task_of(whole).pixel_range).astype("float32")
        outputs = whole(images), model(ops.cast(head.extractor(images), "float32"))
        expected, actual = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in outputs)
        tolerance = _HEAD_TOLERANCE[settings.precision] * np.abs(expected).max()
        return head if np.abs(expected - actual).max() <= tolerance else None


class Head:
    """A copy of a model without its frozen backbone, which trains on features computed once."""

    def __init__(
        self, whole: keras.Model, model: keras.Model, backbone: keras.layers.Layer
    ) -> None:
        for each in (whole, model):
            if not each.optimizer.built:
                each.optimizer.build(each.trainable_variables)
        self.model, self._whole = model, whole
        self.extractor = keras.Model(whole.inputs[0], backbone.output)
        in_backbone = set(map(id, backbone.weights))
        originals = [x for x in whole.weights if id(x) not in in_backbone]
        copies = [*model.weights, *model.optimizer.variables]
        self._pairs = list(zip(copies, [*originals, *whole.optimizer.variables], strict=True))
        for copy, original in self._pairs:
            copy.assign(original)

    def compute_features(self, data: ImageData) -> ImageData:
        task = dataclasses.replace(task_of(self._whole), calibration=None, thresholds=None)
        extractor = predictor_of(self.extractor, task)
        return map_samples(data, extractor.scores, self.extractor.output_shape[1:])

    def update_whole_model(self) -> keras.Model:
        """Copy the head's weights and optimizer state to the whole model, and return that."""
        for copy, original in self._pairs:
            original.assign(copy)
        return self._whole


def _fit_without_waiting(
    model: keras.Model,
    callbacks: Sequence[keras.callbacks.Callback],
    epochs: range,
    steps: int,
    **data: Any,
) -> None:
    """Call `model.fit` on the `fit_arguments`, so that the device does not wait for the host.

    Keras turns each step's logs into numbers, which waits for that step. Here it does so only if a
    callback is not a `TensorCallback`. On TensorFlow it also takes each batch through `tf.data`,
    which brings one that was augmented on the device back to the host.
    """
    callback_list: object = list(callbacks)
    if takes_tensors := all(isinstance(callback, TensorCallback) for callback in callbacks):
        callback_list = _TensorCallbackList(
            callback_list, add_history=True, model=model, verbose=0, epochs=epochs.stop, steps=steps
        )
    with contextlib.ExitStack() as stack:
        if tensorflow():
            stack.enter_context(_feeding_directly(model, data["x"]))
        if tensorflow() and takes_tensors:  # another callback may evaluate data of another form
            stack.enter_context(_validating_in_one_trace(model, data["validation_data"]))
        model.fit(
            **data,
            initial_epoch=epochs.start,
            epochs=epochs.stop,
            steps_per_epoch=steps,
            callbacks=callback_list,
            verbose=0,
        )


@contextlib.contextmanager
def _feeding_directly(model: keras.Model, batches: keras.utils.PyDataset) -> Iterator[None]:
    """Give each step its batch without `tf.data`, while a thread prepares the next."""

    def prefetch(thread: concurrent.futures.Executor) -> Iterator[Tensor]:
        upcoming = thread.submit(batches.__getitem__, 0)
        for number in itertools.count(1):
            batch, upcoming = upcoming.result(), thread.submit(batches.__getitem__, number)
            yield _distribute(batch, model.distribute_strategy)

    with model.distribute_strategy.scope():
        _compat.build_for(model, batches[0])
    model.make_train_function()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        step, ready = model.train_function, prefetch(thread)
        model.train_function = lambda unused_iterator: step([next(ready)])
        try:
            yield
        finally:
            model.train_function = step


@contextlib.contextmanager
def _validating_in_one_trace(model: keras.Model, batches: Any) -> Iterator[None]:
    """Trace the test step for any batch size. Keras would trace it again for the last batch."""
    model.make_test_function()
    step = model.test_function
    if batches and not model.run_eagerly and model.distribute_strategy.num_replicas_in_sync == 1:
        for_any_size = tensorflow().function(
            lambda batch: step([batch]), [batches.element_spec], autograph=False
        )
        model.test_function = lambda iterator: for_any_size(next(iterator))
    try:
        yield
    finally:
        model.test_function = step


def _distribute(batch: tuple[Tensor, ...], strategy: Any) -> object:
    """Split a batch among the replicas, of which the last may get fewer samples."""
    if strategy.num_replicas_in_sync == 1:
        return batch
    size = math.ceil(len(batch[0]) / strategy.num_replicas_in_sync)

    def share(replica: Any) -> tuple[Tensor, ...]:
        start = size * replica.replica_id_in_sync_group
        return tuple(keras.ops.convert_to_tensor(part[start : start + size]) for part in batch)

    return strategy.experimental_distribute_values_from_function(share)


class _TensorCallbackList(keras.callbacks.CallbackList):
    def on_train_batch_end(self, batch: int, logs: dict[str, Tensor] | None = None) -> None:
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs)

    def on_test_batch_end(self, batch: int, logs: dict[str, Tensor] | None = None) -> None:
        for callback in self.callbacks:
            callback.on_test_batch_end(batch, logs)
