"""Taking a model through a run's epochs: with a backbone, first frozen and then fine-tuned."""

import dataclasses
import warnings
from collections.abc import Sequence

import keras

from keras_capsules.data import ImageData
from keras_capsules.models import (
    CapsuleClassifier,
    NamedModel,
    SchedulePlan,
    backbone_of,
    pace_under_ceiling,
    plan_optimizer,
)
from keras_capsules.training import _devices, _steps
from keras_capsules.training._batches import fit_arguments
from keras_capsules.training._callbacks import Monitor, NormalizationRefresh
from keras_capsules.training._compilation import recompile
from keras_capsules.training._devices import Strategy
from keras_capsules.training._head import Head
from keras_capsules.training._run_folder import Progress
from keras_capsules.training._settings import Settings

Callbacks = Sequence[keras.callbacks.Callback]
_LEAST_PACE = 100  # steps. A sharpness that rises any faster lets one class take all the children


class Epochs:
    """The calls to `model.fit` of a run, or of a search's trial.

    `features` keeps a frozen backbone's outputs, which the trials of a search share.
    """

    def __init__(
        self,
        settings: Settings,
        builder: NamedModel,
        data: ImageData,
        strategy: Strategy | None = None,
        features: dict[str | None, ImageData] | None = None,
    ) -> None:
        self._settings, self._builder, self._data = settings, builder, data
        self._strategy = strategy or _devices.OneDevice()
        self._features = {} if features is None else features
        self._steps = settings.steps_per_epoch(len(data.train))
        self._head: Head | None = None

    def whole(self, fitted: keras.Model) -> keras.Model:
        """The model to save, given the one that a callback sees."""
        return fitted if self._head is None else self._head.handed_back()

    def fit(
        self, model: keras.Model, progress: Progress, own: Callbacks, users: Callbacks = ()
    ) -> None:
        """Go on from `progress`, which the `own` callbacks advance.

        One of the `users` may stop the run early, so what rises in training then rises sooner. It
        also sees the whole model, whereas ours may see a frozen backbone's head alone. Every
        callback may see several calls to `model.fit`.
        """
        settings, callbacks = self._settings, [*users, *own]
        frozen = settings.frozen_epochs or 0
        only_logs = all(isinstance(callback, keras.callbacks.TensorBoard) for callback in users)
        progress.monitor, progress.grace = settings.monitor, frozen * (frozen < settings.epochs)
        if not progress.step:
            progress.eases_in = True
            progress.validated = len(self._data.validation)
            progress.may_stop = settings.patience is not None or not only_logs
        if progress.step < frozen * self._steps:
            if only_logs:  # a user's callback must see the whole model
                self._head = Head.of(model, settings, self._builder, self._data, self._strategy)
            if not self._frozen(model, range(frozen), progress, callbacks):
                return
        if frozen == settings.epochs:
            return
        backbone = backbone_of(model) if settings.backbone else None
        if backbone is not None and not backbone.trainable:
            backbone.trainable = True
            with self._strategy.scope():
                recompile(model, settings.fine_tuning_rate, self._data.multi_label)
        self._stage(
            model, settings, self._data, range(frozen, settings.epochs), progress, callbacks
        )

    def _frozen(
        self, model: keras.Model, epochs: range, progress: Progress, callbacks: Callbacks
    ) -> bool:
        """These epochs are not augmented, so the backbone's features may be computed once."""
        settings = dataclasses.replace(self._settings, augment=())
        if self._head is None:
            return self._stage(model, settings, self._data, epochs, progress, callbacks)
        if settings.backbone not in self._features:
            self._features[settings.backbone] = self._head.features(self._data)
        features = self._features[settings.backbone]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The pixels look like")  # they are features
            ended = self._stage(self._head.model, settings, features, epochs, progress, callbacks)
        self._head.handed_back()
        self._head = None
        return ended

    def _stage(
        self,
        model: keras.Model,
        settings: Settings,
        data: ImageData,
        epochs: range,
        progress: Progress,
        callbacks: Callbacks,
    ) -> bool:
        """Finish a broken-off epoch, then run the remaining ones. False if it was stopped."""
        first, last = self._steps * epochs.start, self._steps * epochs.stop
        total, replicas = last - first, _devices.replicas(self._strategy)
        pace = pace_under_ceiling(total, self._steps) if progress.may_stop else total
        if progress.eases_in:
            pace = max(pace, _LEAST_PACE)
        if isinstance(model, CapsuleClassifier):
            model.schedule_steps, model.schedule_pace = total, pace
        plan_optimizer(model, SchedulePlan(progress.step - first, total, pace), callbacks)
        if settings.monitor != "accuracy" and len(data.validation):
            callbacks = [Monitor(settings.monitor, data.validation), *callbacks]
        if progress.eases_in:
            batches = fit_arguments(model, settings, data)["x"]
            callbacks = [
                NormalizationRefresh(progress, batches, bool(len(data.validation))),
                *callbacks,
            ]
        while progress.step < last:
            if progress.is_out_of(settings.patience):
                return False
            epoch, done = divmod(progress.step, self._steps)
            arguments = fit_arguments(model, settings, data, progress.step, replicas)
            ahead = range(epoch, epoch + 1 if done else epochs.stop)
            _steps.fit(model, callbacks, ahead, self._steps - done, **arguments)
            if model.stop_training:
                return False
        return True
