"""Compiling any classifier for a run, with what the user has compiled it with already."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_capsules import _checks, _compat, layers
from keras_capsules.losses import CrossEntropyLoss, MarginLoss, SpreadLoss
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    CapsuleClassifier,
    explaining_save_errors,
    for_any_labels,
    inner_optimizer,
    prepare_replicas,
    scheduled_optimizer,
    select_for_muon,
)
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon

_PLAIN_LEARNING_RATE = 1e-3
_LENGTH_SCALE = 10.0
_FEW_CLASSES = 20  # up to which the margin loss is as good as cross-entropy


def compile_for_run(
    model: keras.Model,
    rate: float | None,
    muon: bool,
    loss_arguments: Mapping[str, Any],
    multi_label: bool,
) -> None:
    """A compiled model keeps its loss, metrics and kind of optimiser, whose state starts anew."""
    options: dict[str, Any] = {}
    if model.compiled:
        with explaining_save_errors():
            options = keras.saving.deserialize_keras_object(model.get_compile_config())
    own = inner_optimizer(options.get("optimizer"))
    if own is None:
        default = getattr(model, "default_learning_rate", _PLAIN_LEARNING_RATE)
        options["optimizer"] = scheduled_optimizer(rate or default, muon)
    elif muon and type(own) is ScheduledAdam:  # as `compile()` or an earlier run left it
        options["optimizer"] = ScheduledMuon.from_config(own.get_config())
        _adjust(options["optimizer"], rate, muon)
    else:
        _adjust(own, rate, muon)
    if options.get("loss") is None:
        options["loss"] = _default_loss(model, multi_label)
    margins = dict(loss_arguments)
    if (name := margins.pop("loss", None)) == "auto":
        many = not (margins or multi_label) and model.output_shape[-1] > _FEW_CLASSES
        name = "cross_entropy" if many else None
    if name is not None:
        options["loss"] = _named_loss(name, options["loss"], multi_label)
    if margins:
        options["loss"] = _with_margins(options["loss"], margins)

    # Runs are judged by one definition of accuracy.
    given = keras.tree.flatten(options.get("metrics") or [])
    others = [m for m in given if getattr(m, "name", m) not in ("accuracy", "acc")]
    options["metrics"] = for_any_labels(
        [CapsuleAccuracy(multi_label=multi_label), *others], multi_label
    )
    if options.get("steps_per_execution", 1) != 1:
        raise ValueError("A run counts single steps. Compile without `steps_per_execution`.")
    options["weighted_metrics"] = for_any_labels(options.get("weighted_metrics"), multi_label)
    if not isinstance(model, CapsuleClassifier):
        select_for_muon(options["optimizer"], model, _compat.all_layers(model))
        # Keras would wrap it here but not on loading, and then drop the optimiser's stored state.
        scaler = keras.optimizers.LossScaleOptimizer
        if model.dtype_policy.name == "mixed_float16" and type(options["optimizer"]) is not scaler:
            options["optimizer"] = scaler(options["optimizer"])
    model.compile(**options)
    prepare_replicas(model)


def recompile(model: keras.Model, rate: float | None, multi_label: bool) -> None:
    """For fine-tuning, with a new optimiser. Muon's steps would be too bold, so Adam takes over."""
    options = keras.saving.deserialize_keras_object(model.get_compile_config())
    if isinstance(inner_optimizer(options["optimizer"]), ScheduledMuon):
        model.compile(**{**options, "optimizer": ScheduledAdam()})
    compile_for_run(model, rate, False, {}, multi_label)


def _adjust(optimizer: keras.optimizers.Optimizer, rate: float | None, muon: bool) -> None:
    if muon and not isinstance(optimizer, ScheduledMuon):
        raise ValueError(
            "`muon` does not apply to a model that is compiled with its own optimiser. Leave out "
            "one of the two."
        )
    if rate is not None:
        try:
            optimizer.learning_rate = rate
        except TypeError:
            raise ValueError(
                "`learning_rate` does not apply to an optimiser with a schedule of its own. "
                "Compile the model with a plain rate, or not at all."
            ) from None


def _default_loss(model: keras.Model, multi_label: bool) -> keras.losses.Loss:
    """The loss that suits the model's last layer."""
    if isinstance(model, CapsuleClassifier):
        return model.default_loss()
    last = model
    while getattr(last, "outputs", None):
        last = _compat.source_of(last.outputs[0])
    activation = getattr(getattr(last, "activation", None), "__name__", None)
    if isinstance(last, layers.CapsuleLength):
        return MarginLoss()
    if isinstance(last, layers.ClassMatrixCapsule):
        return SpreadLoss()
    if activation == "sigmoid":
        return keras.losses.BinaryCrossentropy()
    if not multi_label and (activation == "softmax" or isinstance(last, keras.layers.Softmax)):
        return keras.losses.SparseCategoricalCrossentropy()
    if not multi_label and activation == "linear":
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    ending = (
        "a sigmoid, as the data has several labels for an image" if multi_label else "a softmax"
    )
    raise ValueError(
        f"No default loss suits the last layer of `{model.name}`. End it with {ending}, or compile "
        "it with its loss."
    )


def _named_loss(name: str, own: object, multi_label: bool) -> object:
    """The loss on capsule lengths that the setting `loss` names."""
    _checks.one_of("loss", name, ("auto", "margin", "cross_entropy"))
    if not isinstance(own, MarginLoss):
        raise ValueError(
            "The setting `loss` is for models whose scores are capsule lengths, and whose own loss "
            "is MarginLoss. Leave it out."
        )
    if name == "margin":
        return own
    if multi_label:
        raise ValueError(
            "Cross-entropy on capsule lengths picks one class, but the data has several labels "
            "for a sample. Set loss=margin."
        )
    return CrossEntropyLoss(from_logits=True, scale=_LENGTH_SCALE)


def _with_margins(loss: object, margins: Mapping[str, float]) -> MarginLoss:
    first = keras.tree.flatten(loss)[0]
    if not isinstance(first, MarginLoss):
        name = getattr(first, "__name__", first if isinstance(first, str) else type(first).__name__)
        raise ValueError(
            f"This model has no setting {next(iter(margins))!r}, which belongs to MarginLoss: "
            f"its loss is {name}."
        )
    return type(first).from_config({**first.get_config(), **margins})
