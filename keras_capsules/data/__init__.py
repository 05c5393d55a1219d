"""Labelled images, signals and volumes as people keep them: read, checked, split and batched."""

from keras_capsules.data._classes import renumber
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._dataset import ImageData, Split, as_dataset
from keras_capsules.data._load import completed, fold_of, load, load_for_scoring, reload
from keras_capsules.data._record import read_record
from keras_capsules.data._resizing import Form
from keras_capsules.data._runs import (
    as_recorded,
    batches_by_step,
    fingerprint,
    form_of,
    has_harmless_shifts,
    load_arguments,
    looks_like_photos,
    samples_named,
    transformed,
    typical_samples,
    usual_augment,
    wants_standardizing,
    write_record,
)
from keras_capsules.data._seen import Seen, part_of, without_seen
from keras_capsules.data._store import blocks
from keras_capsules.data._unlabelled import Unlabelled, files_at, samples_in
from keras_capsules.data.formats import UnreadableImageError, read_image
from keras_capsules.data.layouts import IN_MEMORY, Patches, register_layout, scene_at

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
