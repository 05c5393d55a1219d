"""Metrics against scikit-learn, and calibration against data whose probabilities are known."""

import json

import keras
import numpy as np
import pytest
from helpers import separable, tiny_model
from scipy import special
from sklearn import metrics

import keras_capsules as kc
from _keras_capsules_cli import parser
from keras_capsules.evaluation import (
    Findings,
    Predictions,
    _calibration,
    _metrics,
    predicted_rows,
    summarize,
)
from keras_capsules.models import _probabilities


def answers(multi_label, count=83, classes=4, seed=0):
    """With many ties, which ranking metrics must treat as scikit-learn does."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    truth = rng.random((count, classes)) < 0.4 if multi_label else np.eye(classes)[labels]
    logits = np.round(truth + rng.normal(size=truth.shape) - 0.4)
    if multi_label:
        return truth.astype(int), special.expit(logits)
    return labels, special.softmax(logits, axis=1)


def by_sklearn(labels, p, weights=None):
    several, options = labels.ndim == 2, {"sample_weight": weights}
    predicted = (p > 0.5).astype(int) if several else p.argmax(axis=1)
    macro = {"average": "macro", "zero_division": 0, **options}
    tables = metrics.multilabel_confusion_matrix(labels, predicted, **options)
    specificity = np.mean(tables[:, 0, 0] / tables[:, 0].sum(axis=1))
    recall = metrics.recall_score(labels, predicted, **macro)
    return {
        "accuracy": metrics.accuracy_score(labels, predicted, **options),
        "balanced_accuracy": (recall + specificity) / 2
        if several
        else metrics.balanced_accuracy_score(labels, predicted, **options),
        "macro_precision": metrics.precision_score(labels, predicted, **macro),
        "macro_recall": recall,
        "macro_specificity": specificity,
        "macro_f1": metrics.f1_score(labels, predicted, **macro),
        "auc": metrics.roc_auc_score(labels, p, multi_class="ovr", **options),
        "average_precision": metrics.average_precision_score(labels, p, **options),
    }


@pytest.mark.parametrize("multi_label", [False, True])
def test_metrics_and_their_resamples_equal_scikit_learns(multi_label):
    labels, p = answers(multi_label)
    summary = summarize(labels, p, multi_label=multi_label, class_names=list("abcd"))
    assert summary["metrics"].pop("calibration_error") > 0
    assert summary["metrics"] == pytest.approx(by_sklearn(labels, p))
    truth = labels.astype(bool) if multi_label else np.eye(4, dtype=bool)[labels]
    third = summary["classes"][2]
    assert (third["name"], third["count"]) == ("c", truth[:, 2].sum())
    assert third["metrics"]["auc"] == metrics.roc_auc_score(truth[:, 2], p[:, 2])
    for entry in (summary, *summary["classes"]):
        for name, value in entry["metrics"].items():
            assert entry["intervals"][name][0] < value < entry["intervals"][name][1]

    weights = np.random.default_rng(1).exponential(size=(len(p), 3))
    answered = _metrics.Answers(truth, predicted_rows(p, multi_label), p, multi_label)
    overall = _metrics.weighted_metrics(answered, weights)[0]
    for k in range(3):
        resample = {name: values[k] for name, values in overall.items()}
        assert resample == pytest.approx(by_sklearn(labels, p, weights[:, k]))


def test_intervals_have_the_textbook_width_and_draw_whole_groups():
    labels, p = answers(False, 400)
    alone = summarize(labels, p)
    rate, width = alone["metrics"]["accuracy"], np.ptp(alone["intervals"]["accuracy"])
    assert width == pytest.approx(2 * 1.96 * np.sqrt(rate * (1 - rate) / 400), rel=0.12)
    copies = np.repeat(np.arange(400), 16)  # nothing new, if the copies are known to be one patient
    grouped = summarize(labels[copies], p[copies], groups=copies)
    assert grouped["intervals"]["accuracy"] == alone["intervals"]["accuracy"]
    naive = summarize(labels[copies], p[copies])
    assert np.ptp(naive["intervals"]["accuracy"]) < width / 3


def test_what_the_labels_leave_undefined_is_left_out():
    labels, p = answers(False)
    kept = labels > 0
    summary = summarize(labels[kept], p[kept])
    assert set(summary["classes"][0]["metrics"]) == {"specificity"}
    each = [metrics.roc_auc_score(labels[kept] == k, p[kept, k]) for k in (1, 2, 3)]
    assert summary["metrics"]["auc"] == pytest.approx(np.mean(each))
    f1 = metrics.f1_score(labels[kept], p[kept].argmax(axis=1), average="macro")
    assert summary["metrics"]["macro_f1"] == pytest.approx(f1)
    single = summarize([1], [[0.2, 0.8]])
    assert single["metrics"]["accuracy"] == 1
    assert "auc" not in single["metrics"]
    json.dumps([summary, single], allow_nan=False)


@pytest.mark.parametrize(
    ("labels", "p", "options", "words"),
    [
        ([0, 1], [0.2, 0.9], {}, "a column for each class"),
        ([0, 1], [[np.nan, 1], [0, 1]], {}, "finite"),
        ([0], [[0, 1], [0, 1]], {}, "1 labels for 2"),
        ([0, 2], [[0, 1], [0, 1]], {}, "from 0 to 1. Renumber"),
        ([0, 1], [[-3, 1], [0, 1]], {}, "model.probabilities"),
        ([[1, 1], [0, 1]], [[0, 1], [0, 1]], {}, "multi_label=True"),
        ([0, 1], [[0, 1], [0, 1]], {"groups": [1]}, "one group for each"),
        ([0, 1], [[0, 1], [0, 1]], {"class_names": ["a"]}, "2 names"),
    ],
)
def test_bad_input_is_refused(labels, p, options, words):
    with pytest.raises(ValueError, match=words):
        summarize(labels, p, **options)


def test_the_commands_offer_every_metric():
    assert parser._METRICS == _metrics.OVERALL_METRICS


def test_the_calibration_error_by_hand():
    p = np.array([[0.9, 0.1], [0.1, 0.9], [0.88, 0.12], [0.45, 0.55]])
    expected = (abs(0.9 + 0.9 + 0.88 - 2) + abs(0.55 - 1)) / 4
    assert summarize([0, 0, 0, 1], p)["metrics"]["calibration_error"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["lengths", "overconfident", "logits", "multi_label"])
def test_calibration_finds_the_true_probabilities(kind):
    rng, several = np.random.default_rng(0), kind == "multi_label"
    lengths = rng.uniform(0.05, 0.95, (6000, 5))
    logits = 9 * (lengths - 0.5)
    true = special.expit(logits) if several else special.softmax(logits, axis=1)
    labels = rng.random(true.shape) < true
    if not several:
        labels = (true.cumsum(axis=1) < rng.random((6000, 1))).sum(axis=1)
    others = {"overconfident": special.softmax(1.5 * logits, axis=1), "logits": 3 * logits}
    scores = others.get(kind, lengths)
    calibration = _calibration.fit_calibration(scores, labels, several)
    probabilities = _probabilities.to_probabilities(scores, calibration, several)
    assert np.abs(probabilities - true).max() < 0.04
    assert np.array_equal(probabilities.argmax(axis=1), scores.argmax(axis=1))
    assert not several or np.array_equal(probabilities > 0.5, scores > 0.5)
    in_graph = _probabilities.probabilities_in_graph(scores.astype("float32"), calibration, several)
    np.testing.assert_allclose(in_graph, probabilities, atol=1e-5)


@pytest.mark.parametrize("labels", [[0, 1] * 4, [1, 0] * 4], ids=["all right", "all wrong"])
def test_a_few_samples_prove_no_certainty_and_never_reverse_the_order(labels):
    scores = np.array([[0.9, 0.1], [0.1, 0.9]] * 4)
    probabilities = _probabilities.to_probabilities(
        scores, _calibration.fit_calibration(scores, labels, False), False
    )
    assert 0.5 < probabilities[0, 0] < 0.91


def test_a_calibration_is_saved_and_dropped_by_fit(tmp_path):
    x, y = separable(12, (12, 10, 1), 3)
    model = tiny_model("stm", (12, 10, 1), 3, reconstruction_weight=0)
    with pytest.warns(UserWarning, match="no calibration"):
        plain = model.probabilities(x)
    kc.evaluation.calibrate(model, x, y)
    probabilities = model.probabilities(x)
    np.testing.assert_allclose([probabilities.sum(axis=1), plain.sum(axis=1)], 1)
    assert np.abs(probabilities - plain).max() > 1e-3
    model.save(tmp_path / "m.keras")
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "m.keras").probabilities(x), probabilities
    )
    model.compile()
    model.fit(x, y, epochs=0, verbose=0)
    assert model.calibration is None


def test_a_difference_is_paired_whatever_the_order():
    labels, p = answers(False, 600)
    better = p.copy()
    corrected = np.flatnonzero(p.argmax(axis=1) != labels)[:12]
    better[corrected] = np.eye(4)[labels[corrected]]
    names, order = np.arange(600).astype(str), np.random.default_rng(0).permutation(600)

    def predictions(values, rows):
        parts = names[rows], labels[rows], values[rows], values[rows]
        return Findings([Predictions(np.array(list("abcd")), False, *parts)])

    first = predictions(p, np.arange(600))
    value, (low, high) = predictions(better, order).difference(first, "accuracy")
    assert value == pytest.approx(0.02)
    assert 0.005 < low < value < high < 0.04  # unpaired, it would span about 0.11
    assert predictions(better, order[1:]).difference(first, "accuracy") is None


def test_runs_that_stored_their_samples_with_a_folder_are_paired():
    labels, p = answers(False, 40)

    def predictions(pattern):
        names = np.array([pattern.format(i) for i in range(40)])
        return Findings([Predictions(np.array(list("abcd")), False, names, labels, p, p)])

    plain = predictions("x{}.png")
    for pattern in ("scans/x{}.png", "..\\scans\\x{}.png"):
        assert predictions(pattern).difference(plain, "accuracy") == (0, [0, 0])
    assert predictions("scans/y{}.png").difference(plain, "accuracy") is None
