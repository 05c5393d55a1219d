"""What a run is given, and the checks that refuse it before anything is written."""

import contextlib
import dataclasses
from collections.abc import Sequence

import keras

from keras_capsules._backend import import_tensorflow
from keras_capsules._files import locked, printable
from keras_capsules.data import ImageData, batches_by_step, load_arguments
from keras_capsules.models import NamedModel
from keras_capsules.training._batches import label_matrix
from keras_capsules.training._devices import Strategy, is_chief
from keras_capsules.training._run_folder import RunFolder
from keras_capsules.training._settings import Settings

_MOST_CLASSES = 5000
_MOST_SCORES = 2**26  # of one split, which scoring holds several times over


@dataclasses.dataclass(frozen=True)
class Run:
    """A run or a study. It stores its `settings`, but not the options after them.

    Attributes:
        user_model: The model object that the user passed. It ends with the best epoch's weights.
        user_chose_batch_size: If so, a step may take more memory.
    """

    data: ImageData
    folder: RunFolder
    settings: Settings
    builder: NamedModel
    strategy: Strategy
    _: dataclasses.KW_ONLY
    user_model: keras.Model | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    resume: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    checkpoint_minutes: float = 3.0
    user_chose_batch_size: bool = True
    verbose: bool = True

    @property
    def is_chief(self) -> bool:
        return is_chief(self.strategy)

    @property
    def steps_per_epoch(self) -> int:
        return self.settings.steps_per_epoch(len(self.data.train))

    def print(self, *lines: object) -> None:
        """Print the lines that are not empty, if this process shows its progress."""
        if self.verbose and self.is_chief:
            print(*map(printable, filter(None, lines)), sep="\n")


def lock_folder(folder: RunFolder, strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    """Keep other runs out of the folder. Of several workers, only the chief takes the lock."""
    return locked(folder.path) if is_chief(strategy) else contextlib.nullcontext()


def check_run(run: Run) -> None:
    """Refuse a folder that the run may not use, and options that would fail later."""
    if run.resume:
        run.folder.check_resumable(run.settings, run.data)
    elif run.is_chief:
        run.folder.check_free(run.overwrite, run.settings.backbone)
    check_data(run.settings, run.data)
    _check_class_count(len(run.data.class_names), len(run.data.test))
    if run.tensorboard and run.is_chief:
        import_tensorflow("Writing TensorBoard logs", "Leave out --tensorboard.")
        if printable(run.folder.path) != str(run.folder.path):
            raise ValueError(
                f"TensorBoard cannot write to {printable(run.folder.path)}, whose name is not "
                "valid UTF-8. Choose another folder, or leave out --tensorboard."
            )


def check_data(settings: Settings, data: ImageData) -> None:
    """Refuse settings or data that would fail later. This does not read the test split."""
    _check_class_count(len(data.class_names), len(data.validation))
    if settings.patience and not len(data.validation):
        raise ValueError("`patience` needs validation data. Leave it out, or set some aside.")
    # This refuses unknown augmentations.
    batches_by_step(data, settings.batch_size, settings.augment, settings.seed, balance=False)
    for name in data.class_names:
        if name != name.encode(errors="replace").decode():
            raise ValueError(
                f"The class name {name!a} is not valid UTF-8, so no export or report could hold "
                "it. Rename its folder."
            )


def _check_class_count(classes: int, samples: int) -> None:
    if classes > _MOST_CLASSES:
        raise ValueError(
            f"The data has {classes:,} classes, and a run takes at most {_MOST_CLASSES:,}. Check "
            "that the labels are not the samples' names or numbers (--label-column), or merge "
            "classes."
        )
    if classes * samples > _MOST_SCORES:
        raise ValueError(
            f"Scoring {samples:,} samples in {classes:,} classes would take too much memory. Keep "
            f"the validation and test splits to {_MOST_SCORES // classes:,} samples each."
        )


def check_validation(settings: Settings, data: ImageData) -> None:
    """Refuse validation data on which the best epoch or the thresholds cannot be chosen."""
    name, labels = settings.monitor, data.validation.labels
    needs_two_classes = name in ("auc", "average_precision", "macro_specificity")
    if needs_two_classes and len(labels) and (labels == labels[0]).all():
        raise ValueError(
            f"The validation samples all have the same label, so {name} is not defined on them. "
            "Raise the validation fraction, or monitor accuracy."
        )
    counts = label_matrix(data.validation, data).sum(axis=0)
    for label, count in zip(data.class_names, counts, strict=True):
        if settings.sensitivity and not count and settings.positive_class in (None, label):
            raise ValueError(
                f"No validation sample is {label!r}, so no threshold can be chosen for it. Raise "
                "the validation fraction, or leave out --sensitivity."
            )


def check_test(data: ImageData) -> None:
    """Refuse a test split on which a model that always gives one answer would be perfect.

    The loader cuts no such split, but the data may bring its own, or a run may leave out samples.
    """
    labels = data.test.labels
    if data.multi_label or "fold" in load_arguments(data) or (labels != labels[0]).any():
        return
    raise ValueError(
        f"All {len(labels)} test sample(s) are of the class {data.class_names[labels[0]]!r}, so a "
        "score on them would say nothing. Add samples of the other classes, or test on every "
        "sample in turn with --folds 5 (in Python, `Recipe(folds=5)`)."
    )
