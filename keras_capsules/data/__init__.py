"""Labelled images, signals and volumes as people keep them: read, checked, split and batched."""

from keras_capsules.data._classes import renumber_labels
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._dataset import ImageData, Split, as_dataset
from keras_capsules.data._load import (
    checked_load_arguments,
    fold_of,
    load,
    load_for_scoring,
    reload,
)
from keras_capsules.data._record import read_sample_table
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data._runs import (
    batches_by_step,
    default_augmentations,
    fingerprint,
    has_harmless_shifts,
    load_arguments,
    looks_like_photos,
    map_samples,
    needs_standardizing,
    sample_spec_of,
    samples_named,
    typical_samples,
    with_recorded_splits,
    write_sample_table,
)
from keras_capsules.data._seen import SeenSamples, part_of, without_seen
from keras_capsules.data._store import in_chunks
from keras_capsules.data._unlabelled import Unlabelled, find_sample_files, read_unlabelled
from keras_capsules.data.formats import UnreadableImageError, read_image
from keras_capsules.data.layouts import IN_MEMORY, Patches, read_scene, register_layout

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
