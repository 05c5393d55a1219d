"""Labelled images, signals and volumes as people keep them: read, checked, split and batched."""

from keras_capsules.data._classes import renumber
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._feeding import as_dataset
from keras_capsules.data._load import completed, load, load_for_scoring
from keras_capsules.data._record import read_record, write_record, write_test_record
from keras_capsules.data._resizing import Form
from keras_capsules.data._runs import (
    batches_by_step,
    fingerprint,
    fold_of,
    form_of,
    has_harmless_shifts,
    has_upright_last_side,
    load_arguments,
    looks_like_photos,
    reload,
    samples_named,
    training_blocks,
    transformed,
    typical_samples,
    usual_augment,
    wants_standardizing,
)
from keras_capsules.data._seen import Seen, part_of, without_seen
from keras_capsules.data._split import ImageData, Split
from keras_capsules.data._store import blocks
from keras_capsules.data._unlabelled import Unlabelled, files_at, samples_in
from keras_capsules.data.formats import UnreadableImageError, read_image
from keras_capsules.data.layouts import register_layout

__all__ = [
    "Contents",
    "ImageData",
    "Layout",
    "Options",
    "Part",
    "Split",
    "load",
    "read_image",
    "register_layout",
]
