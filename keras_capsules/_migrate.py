"""All that knows of earlier releases. What they stored goes in, and today's form comes out.

The tables here record what a release did, so they never follow a change in today's defaults.
`tests/released/` holds files that each release wrote.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import WeightStore
from keras_capsules.task import Preprocessing, stratified_order

T = TypeVar("T")

# Release 0.1 took any word for True, even "no", and stored the word.
_MODELS_OF_0_1 = {"CapsNet": "capsnet", "STMCapsNet": "stm", "MatrixCapsNet": "matrix"}
_SWITCHES_OF_0_1 = {
    *("attention", "leaky", "learn_prior", "per_type", "standardize", "multi_label"),
    *("normalize_cost", "coordinate_addition", "muon", "class_weights"),
}


def _without_words(stored: Mapping[str, Any]) -> dict[str, Any]:
    words = {name for name in stored.keys() & _SWITCHES_OF_0_1 if isinstance(stored[name], str)}
    return {**stored, **{name: bool(stored[name]) for name in words}}


# Models and their weights.
_LINEAR_VOTES = {"vote_scale": "linear"}


def without_samples(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.3 stored hashes of the training samples and groups in a model, as `seen`."""
    return {name: value for name, value in stored.items() if name != "seen"}


def classifier_config(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    owner = cls.__init__.__qualname__.partition(".")[0]  # type: ignore[misc]
    if owner in ("CapsNet", "STMCapsNet", "EquivariantCapsNet"):
        stored = {**_LINEAR_VOTES, **stored}
    return without_samples(_without_words(stored) if owner in _MODELS_OF_0_1 else stored)


def freeze_named_layers(
    layers: Sequence[keras.layers.Layer], frozen: Sequence[str | list[int]]
) -> list[list[int]]:
    """Release 0.1 stored the outer frozen layers' names. Returns the places that others store."""
    for layer in layers:
        if layer.name in frozen and layer.trainable:
            layer.trainable = False
    return [entry for entry in frozen if not isinstance(entry, str)]


def routed_layer_weights(store: WeightStore, routing: keras.layers.Layer) -> WeightStore:
    """A routed layer's own weights.

    Release 0.1 stored the routing's weights among them, and those go to `routing` here.
    """
    kernel, *others = [store[str(index)] for index in range(len(store.keys()))] or [None]
    if kernel is None:
        return store
    if others and all(x.shape for x in others) and len(others) == len(routing.weights):
        routing.load_own_variables({str(index): x for index, x in enumerate(others)})
        # Keras goes on to load the routing, for which the file holds nothing.
        vars(routing)["load_own_variables"] = lambda _: vars(routing).pop("load_own_variables")
        others = []
    return {str(index): value for index, value in enumerate([kernel, *others])}


def linear_vote_scale(gain: float, classes: int, children: int) -> float:
    """Until 0.3, a network's vote scale grew in proportion to its classes."""
    return min(gain * classes / children, 1.0)


def plain_model(model: keras.Model, task: Mapping[str, Any]) -> None:
    """Release 0.2 stored what `jit_compile="auto"` came to on its own backend."""
    if "value_scale" not in task and model.compiled and model.jit_compile:
        model.jit_compile = _compat.auto_jit(model)


def has_transposed_axes(name: str, reading: Preprocessing) -> bool:
    """Until 0.3, a NIfTI file's first side ran from left to right, and `flip` reversed that."""
    return reading.version == 1 and name.lower().endswith((".nii", ".nii.gz"))


# Runs and searches.
# A setting that is added gets an entry here, with the value that runs had before it existed.
_BEFORE_IT_EXISTED: dict[str, object] = {
    **dict.fromkeys(("folds", "backbone", "backbone_size", "frozen_epochs", "fine_tuning_rate")),
    **dict.fromkeys(("fold_seed", "seeds", "sensitivity", "positive_class")),
    "monitor": "accuracy",
    "muon": False,
    "timed": False,
}
# And so does an argument for which a model gets a default.
_BEFORE_THE_DEFAULT: dict[str, dict[str, object]] = {
    "stm": {"loss": None, "l2_weight": 1e-4, **_LINEAR_VOTES},
    "capsnet": {**_LINEAR_VOTES},
    "equivariant": {**_LINEAR_VOTES},
    "cnn": {"average_over_places": False, "stem": "compact", "l2_weight": 1e-4},
}


def settings(stored: Mapping[str, Any], sample_kind: str) -> dict[str, Any]:
    """The `settings` of a run or a search. Until 0.2 they did not state the kind of sample."""
    found = {**_BEFORE_IT_EXISTED, **stored}
    if "sample_kind" not in stored:
        found = _settings_of_0_1_or_0_2(found, sample_kind)
    if "model_defaults" in found:
        before = _BEFORE_THE_DEFAULT.get(found["model"], {})
        found["model_defaults"] = {**before, **_rate_with_muon(found), **found["model_defaults"]}
    return found


def _rate_with_muon(found: Mapping[str, Any]) -> dict[str, float]:
    """Before Muon had a default rate of its own on images, it took the network's."""
    stem = {**found["model_defaults"], **found["arguments"]}.get("stem")
    ours = found["model"] in ("stm", "capsnet") and stem in ("compact", "pooled", "residual")
    on_images = found["sample_kind"] == "image" and not found["backbone"]
    return {"learning_rate": 5e-3} if ours and on_images and found["muon"] else {}


def _settings_of_0_1_or_0_2(stored: Mapping[str, Any], sample_kind: str) -> dict[str, Any]:
    found = {**stored, "sample_kind": sample_kind, "passes": stored.get("passes") or 1}
    if found["model"] in _MODELS_OF_0_1.values():
        found = _without_words({**found, "arguments": _without_words(found["arguments"])})
    has_sharpness = found.pop("defaults", 1) > 1 and not found["backbone"]
    if (defaults := _model_defaults(found["model"], sample_kind, has_sharpness)) is not None:
        found["model_defaults"] = defaults
    return found


def _model_defaults(model: str, kind: str, has_sharpness: bool) -> dict[str, Any] | None:
    """Those of a built-in model in 0.1 and 0.2, which stored only the number of their edition."""
    images = kind == "image"
    vector = {"stem": "compact", "sharpness": 1.0 if images and has_sharpness else None}
    table: dict[str, dict[str, Any]] = {
        "capsnet": vector,
        "stm": {**vector, "num_shared_matrices": 1} if kind == "signal" else vector,
        "matrix": {} if images else {"capsule_types": [8, 8, 8], "learning_rate": 1e-2},
        "cnn": {"learning_rate": 1e-2},
        "efficient": {},
        "inverted": {"stem": "compact", "capsule_types": [16, 16, 16]},
        "variational": {"capsule_types": [8, 8, 8], **({} if images else {"conv_filters": 32})},
    }
    return table.get(model)


def load_data(
    load: Callable[[dict[str, Any]], T], arguments: Mapping[str, Any], is_same: Callable[[T], bool]
) -> T:
    """Load the data of a run of 0.1 or 0.2, in the first way that gives the same samples.

    Those releases stretched samples, looked for no groups, and ignored copies. A user's own layout
    could bring groups. A `label_column` that the data does not have was ignored, and stored.
    """
    old = {"resize": "stretch", "copies": "ignored", **arguments}
    names_groups = old.get("group_column") or old.get("group_pattern")
    attempts = [old] if names_groups else [{**old, "group_column": "none"}, old]
    if old.get("label_column"):
        attempts.append({**attempts[0], "label_column": None})
    for attempt in attempts:
        with contextlib.suppress(ValueError):
            if is_same(data := load(attempt)):
                return data
    return load(attempts[0])  # the caller reports its error, or that its samples differ


def lacks_arguments(stored: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Return whether a resumed run of 0.2 stores data arguments that a user's own data lacks."""
    return splits_at_random(stored["data"]) and not splits_at_random(arguments)


def explain_other_samples(stored: Mapping[str, Any]) -> str:
    """Return why unchanged data may not give the samples of a run or search, or "" if it must."""
    if "form" in stored:
        return ""
    if "sample_kind" in stored["settings"] or stored["settings"].get("defaults", 1) > 1:
        cause = "0.2, which kept no list of its samples, and misread some layouts and files"
    else:
        cause = "0.1, which misread some layouts and ordered files differently on Windows"
    return (
        f"It was begun with release {cause}. So the data or the options have changed, or today "
        "they give other samples. Its model, results, report and exports still work. To train "
        "further, start a new run. On new data, --backbone can start it from this model."
    )


# Splits. Until 0.3 samples were split at random. Runs of 0.1 and 0.2 list none of them, and a study
# of 0.3 lists no fold that it had not begun, so those are drawn again in the same way. A `table` is
# that of the samples, and its column `unit` numbers the groups and copies that must stay whole.


def splits_at_random(arguments: Mapping[str, Any]) -> bool:
    """Return whether these are the data arguments that `load_data` gives a run of 0.1 or 0.2."""
    return arguments.get("copies") == "ignored"


def without_ignored_copies(table: Any, arguments: Mapping[str, Any]) -> Any:
    """Return a table of samples that names no copies, if the run ignored them."""
    return table.assign(copy=table.index) if splits_at_random(arguments) else table


def random_splits(
    table: Any,
    strata: np.ndarray,
    fractions: Mapping[str, float],
    seed: int,
    split_from_end: Callable[..., dict[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """Return the rows of each split, and the others as `"train"` in the order that `limit` cuts."""
    order, copies = stratified_order(strata, seed), table["copy"].to_numpy()
    if (table["group"] == "").all() and table["copy"].nunique() >= 0.95 * len(table):
        parts = split_from_end(order, copies, fractions)
    else:
        parts = _random_units(strata, table["unit"].to_numpy(), fractions, seed)
        order = split_from_end(order, copies, {})["train"]
        parts["train"] = order[parts["train"][order]]
    return {name: table.index.to_numpy()[part] for name, part in parts.items()}


def _random_units(
    strata: np.ndarray, units: np.ndarray, fractions: Mapping[str, float], seed: int
) -> dict[str, np.ndarray]:
    """Return a mask for each split and for `"train"`, from the best of several draws.

    A unit counts as its rarest class, whose units fill each split as near to its share as they can.
    """
    rng, sizes = np.random.default_rng(seed), np.bincount(units)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, units, rarity[strata])

    def draw() -> dict[str, np.ndarray]:
        shuffled, parts = rng.permutation(len(sizes)), np.zeros(len(sizes), int)
        for rank in np.unique(rarest):
            members = shuffled[rarest[shuffled] == rank]
            spare = members[1:]  # the first stays, so that training sees the class
            for part, fraction in enumerate(fractions.values(), 1):
                lacking = fraction * sizes[members].sum()
                for k, unit in enumerate(spare.tolist()):
                    if k == 0 or sizes[unit] < 2 * lacking:
                        parts[unit], lacking = part, lacking - sizes[unit]
                spare = spare[parts[spare] == 0]
        return {name: parts[units] == part for part, name in enumerate(("train", *fractions))}

    def faults(masks: dict[str, np.ndarray]) -> tuple[int, ...]:
        missing = [len(np.unique(strata)) - len(np.unique(strata[x])) for x in masks.values()]
        too_large = sum(masks[name].mean() > 3 * share for name, share in fractions.items())
        return *missing[:2], too_large, *missing[2:]

    best = draw()
    for _ in range(min(50, 50_000 // len(sizes))):
        if not any(faults(best)):
            break
        best = min(best, draw(), key=faults)
    return best


def with_blocks_as_groups(table: Any, rows: np.ndarray, folds: int) -> Any:
    """Release 0.3 cut the overlapping `rows` of SVHN into four groups for each fold."""
    table = table.assign(group=0)
    table.loc[rows, "group"] = np.arange(len(rows)) * 4 * folds // len(rows)
    return table


def random_folds(table: Any, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each sample's fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    units, numbers = table["unit"].to_numpy(), np.zeros(len(table), int)
    if (table["group"] == "").all():  # the first of each set of copies decides for the others
        splitter, rows = StratifiedKFold, np.flatnonzero(~table["unit"].duplicated())
    else:
        splitter, rows = StratifiedGroupKFold, np.arange(len(table))
    with warnings.catch_warnings(action="ignore"):  # that a rare class is missing from a fold
        folds = splitter(count, shuffle=True, random_state=seed)
        for number, (_, test) in enumerate(folds.split(rows, strata[rows], units[rows])):
            numbers[units[rows[test]]] = number
    return numbers[units]
