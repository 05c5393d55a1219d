"""Metrics with their intervals, and calibration, for any classifier."""

from keras_capsules.evaluation._calibration import calibrate
from keras_capsules.evaluation._summary import summarize

__all__ = ["calibrate", "summarize"]
