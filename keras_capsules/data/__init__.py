"""Labelled images as people keep them: read, checked, split and batched."""

from keras_capsules.data._images import read_image
from keras_capsules.data._load import load
from keras_capsules.data._split import ImageData, Split

__all__ = ["ImageData", "Split", "load", "read_image"]
