"""Metrics with their intervals, calibration and saliency maps, for any classifier."""

from keras_capsules.evaluation._calibration import (
    calibrate,
    calibration_error,
    fit_calibration,
    reliability_bins,
)
from keras_capsules.evaluation._intervals import RESAMPLES, effective_sample_sizes
from keras_capsules.evaluation._metrics import (
    OVERALL_METRICS,
    RANKING_METRICS,
    Answers,
    is_unbalanced,
    label_rows,
    predicted_rows,
    weighted_metrics,
)
from keras_capsules.evaluation._predictions import AVERAGED, Predictions
from keras_capsules.evaluation._saliency import ScoreFunction, occlusion, saliency, score_function
from keras_capsules.evaluation._summary import Findings, summarize
from keras_capsules.evaluation._tables import (
    aligned_table,
    class_table,
    metric_cell,
    metric_label,
    operating_table,
    overall_table,
    untested_classes,
)

__all__ = ["calibrate", "saliency", "summarize"]
