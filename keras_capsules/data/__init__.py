"""Labelled images, signals and volumes as people keep them: read, checked, split and batched."""

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._load import load
from keras_capsules.data._sample_files import read_image
from keras_capsules.data._split import ImageData, Split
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
