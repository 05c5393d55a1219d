"""The validation metric that picks the best epoch, where that is not accuracy."""

from typing import Any

import keras

from keras_capsules.data import Split
from keras_capsules.evaluation import _calibration, _labels, _metrics
from keras_capsules.export import _predictor
from keras_capsules.models import _probabilities


class Monitor(keras.callbacks.Callback):
    """Adds `val_NAME` to the logs, as it would be if the run ended with this epoch."""

    def __init__(self, name: str, validation: Split) -> None:
        super().__init__()
        self._name, self._validation = name, validation
        self._predictor: _predictor.Predictor | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._predictor = predictor = self._predictor or _predictor.from_keras(self.model)
        scores, labels = predictor.scores(self._validation.images), self._validation.labels
        value, several = 0.0, predictor.multi_label
        if abs(scores).max() < float("inf"):  # otherwise the run is about to be stopped
            calibration = _calibration.fit(scores, labels, several)
            probabilities = _probabilities.from_scores(scores, calibration, several)
            truth = _labels.as_rows(labels, scores)
            value = float(_metrics.measure(truth, probabilities, several)[0][self._name])
        logs[f"val_{self._name}"] = value


def check(name: str, validation: Split) -> None:
    labels = validation.labels
    if name in ("auc", "average_precision", "macro_specificity") and (labels == labels[0]).all():
        raise ValueError(
            f"The validation samples all have the same label, so {name} is not defined on them. "
            "Raise the validation fraction, or monitor accuracy."
        )
