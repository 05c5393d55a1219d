"""Taking a model through a recipe's epochs: with a backbone, first frozen and then fine-tuned."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules.data import ImageData
from keras_capsules.models import CapsuleClassifier, _planning
from keras_capsules.models._registry import NamedModel
from keras_capsules.models.backbones._layer import backbone_in
from keras_capsules.training import _batches, _building, _devices, _recipes
from keras_capsules.training._head import Head
from keras_capsules.training._monitor import Monitor
from keras_capsules.training._run_folder import Progress


class Epochs:
    """`features` keeps a frozen backbone's outputs, which the trials of a search share."""

    def __init__(
        self,
        recipe: Any,
        entry: NamedModel,
        data: ImageData,
        strategy: Any = None,
        features: dict[str, ImageData] | None = None,
    ) -> None:
        self._recipe, self._entry, self._data, self._strategy = recipe, entry, data, strategy
        self._features = {} if features is None else features
        self._steps = _recipes.steps_per_epoch(data, recipe)
        self._head: Head | None = None
        self._may_stop = False

    def whole(self, fitted: Any) -> Any:
        """The model to save, given the one that a callback sees."""
        return fitted if self._head is None else self._head.handed_back()

    def run(
        self, model: Any, progress: Progress, own: Sequence[Any], given: Sequence[Any] = ()
    ) -> None:
        """Go on from `progress`, which the `own` callbacks advance. The user's are `given`."""
        recipe, callbacks = self._recipe, [*given, *own]
        frozen = recipe.frozen_epochs or 0
        only_logs = all(isinstance(callback, keras.callbacks.TensorBoard) for callback in given)
        self._may_stop = recipe.patience is not None or not only_logs
        if progress.step < frozen * self._steps:
            if only_logs:  # a user's callback must see the whole model
                self._head = Head.of(model, recipe, self._entry, self._data, self._scope)
            if not self._frozen(model, progress, callbacks):
                return
        if frozen == recipe.epochs:
            return
        backbone = backbone_in(model) if recipe.backbone else None
        if backbone is not None and not backbone.trainable:
            backbone.trainable = True
            with self._scope():
                _building.recompile(model, recipe.fine_tuning_rate, self._data.multi_label)
        self._stage(model, self._data, recipe.augment, (frozen, recipe.epochs), progress, callbacks)

    def _scope(self) -> Any:
        return contextlib.nullcontext() if self._strategy is None else self._strategy.scope()

    def _frozen(self, model: Any, progress: Progress, callbacks: list[Any]) -> bool:
        epochs = (0, self._recipe.frozen_epochs)
        if self._head is None:
            return self._stage(model, self._data, (), epochs, progress, callbacks)
        if self._recipe.backbone not in self._features:
            self._features[self._recipe.backbone] = self._head.features(self._data)
        features = self._features[self._recipe.backbone]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The pixels look like")  # they are features
            ended = self._stage(self._head.model, features, (), epochs, progress, callbacks)
        self._head.handed_back()
        self._head = None
        return ended

    def _stage(
        self,
        model: Any,
        data: ImageData,
        augment: Sequence[str],
        epochs: tuple[int, int],
        progress: Progress,
        callbacks: list[Any],
    ) -> bool:
        """Finish a broken-off epoch, then run the remaining ones. False if it was stopped."""
        recipe, replicas = self._recipe, _devices.replicas(self._strategy)
        first, last = (self._steps * epoch for epoch in epochs)
        total = last - first
        pace = _planning.pace_under_ceiling(total, self._steps) if self._may_stop else total
        if isinstance(model, CapsuleClassifier):
            model.schedule_steps, model.schedule_pace = total, pace
        _planning.plan_optimizer(model, _planning.Plan(progress.step - first, total, pace))
        if recipe.monitor != "accuracy":
            callbacks = [Monitor(recipe.monitor, data.validation), *callbacks]
        while progress.step < last:
            if progress.is_out_of(recipe.patience):
                return False
            epoch, done = divmod(progress.step, self._steps)
            model.fit(
                **_batches.for_fit(model, recipe, data, progress.step, replicas, augment),
                initial_epoch=epoch,
                epochs=epoch + 1 if done else epochs[1],
                steps_per_epoch=self._steps - done,
                callbacks=callbacks,
                verbose=0,
            )
            if model.stop_training:
                return False
        return True
