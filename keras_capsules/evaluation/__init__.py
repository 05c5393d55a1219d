"""Metrics with their intervals, and calibration, for any classifier."""

from keras_capsules.evaluation._bootstrap import effective_units, weighted_metrics
from keras_capsules.evaluation._calibration import (
    calibrate,
    calibration_error,
    claims,
    fit_calibration,
    reliability_bins,
)
from keras_capsules.evaluation._labels import as_rows, chosen, is_unbalanced
from keras_capsules.evaluation._metrics import OVERALL_METRICS, RANKING_METRICS, Answers
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.evaluation._summary import Summary, summarize
from keras_capsules.evaluation._tables import (
    aligned_table,
    class_table,
    metric_cell,
    metric_label,
    overall_table,
)

__all__ = ["calibrate", "summarize"]
