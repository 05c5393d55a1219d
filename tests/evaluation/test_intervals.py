"""Intervals and differences against known truths. `benchmarks/intervals.py` runs more trials."""

import numpy as np
import pytest
from intervals import Study, coverage, false_alarms
from scipy import special, stats
from sklearn import metrics

from keras_capsules.evaluation import Findings, _calibration, summarize
from keras_capsules.models import _probabilities


@pytest.mark.parametrize(("right", "count"), [(20, 20), (17, 20), (0, 20), (450, 500)])
def test_the_accuracys_interval_is_clopper_and_pearsons(right, count):
    labels = np.arange(count) % 2
    predicted = np.where(np.arange(count) < right, labels, 1 - labels)
    interval = summarize(labels, np.eye(2)[predicted] * 0.8 + 0.1)["intervals"]["accuracy"]
    exact = stats.binomtest(right, count).proportion_ci()
    assert interval == pytest.approx(list(exact), abs=0.06 * (exact.high - exact.low))


def test_one_quantity_has_one_interval():
    (predictions,) = Study(40, 0.15, 1.5, 2).models(np.random.default_rng(0))
    summary = Findings([predictions]).summary
    overall, (no, yes) = summary["intervals"], (entry["intervals"] for entry in summary["classes"])
    for same in (
        (overall["balanced_accuracy"], overall["macro_recall"], overall["macro_specificity"]),
        (overall["auc"], no["auc"], yes["auc"]),
        (no["recall"], yes["specificity"]),
    ):
        np.testing.assert_allclose(same, [same[0]] * len(same), atol=2e-6)


def test_perfect_answers_prove_no_metric_perfect():
    labels = np.arange(40) % 4 == 0
    summary = summarize(labels, np.eye(2)[labels.astype(int)], groups=np.arange(40) % 8)
    for entry in (summary, *summary["classes"]):
        assert all(low < 0.7 and high == 1 for low, high in entry["intervals"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "study",
    [Study(20, 0.5, 3), Study(50, 0.15, 2), Study(60, 0.3, 3, 5), Study(500, 0.15, 1, 5)],
    ids=str,
)
def test_intervals_hold_the_true_value(study):
    assert min(coverage(study, 200).values()) >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("folds", [0, 5])
def test_equal_models_are_seldom_told_apart(folds):
    assert false_alarms(Study(200, 0.3, 1.5, folds=folds), 60, "auc") <= 0.1


def test_a_better_model_is_told_apart_also_in_folds():
    good, poor = (
        Study(300, 0.4, gap, folds=5).models(np.random.default_rng(0))[0] for gap in (2, 0.7)
    )
    for metric in ("accuracy", "auc"):
        assert Findings([good]).difference(Findings([poor]), metric)[1][0] > 0


def test_the_auc_of_folds_does_not_depend_on_their_scales():
    (predictions,) = Study(200, 0.4, 1.5, folds=4).models(np.random.default_rng(0))
    folds = (predictions.folds == fold for fold in range(4))
    each = [metrics.roc_auc_score(predictions.labels[x], predictions.scores[x, 1]) for x in folds]
    assert Findings([predictions]).summary["metrics"]["auc"] == pytest.approx(np.mean(each))
    assert (
        metrics.roc_auc_score(predictions.labels, predictions.probabilities[:, 1])
        < np.mean(each) - 0.02
    )


@pytest.mark.parametrize("several", [False, True])
def test_probabilities_follow_the_class_shares_and_leave_the_answers_to_the_scores(several):
    """The scores are those of a model that was trained as if both classes were as common."""
    rng = np.random.default_rng(0)
    rare = rng.random(4000) < 0.05
    logits = 2 * (rng.normal(size=4000) + 2 * rare - 1)
    scores = special.expit(np.stack([-logits, logits], axis=1) / (1 if several else 2))
    labels = np.eye(2)[rare.astype(int)]
    calibration = _calibration.fit_calibration(scores, labels, several)
    probabilities = _probabilities.to_probabilities(scores, calibration, several)
    assert np.abs(probabilities[:, 1] - special.expit(logits + special.logit(0.05))).mean() < 0.01
    in_graph = _probabilities.probabilities_in_graph(scores.astype("float32"), calibration, several)
    np.testing.assert_allclose(in_graph, probabilities, atol=1e-5)
    summary = summarize(labels, probabilities, scores=scores, multi_label=several)
    assert summary["metrics"]["balanced_accuracy"] == pytest.approx(stats.norm.cdf(1), abs=0.03)
