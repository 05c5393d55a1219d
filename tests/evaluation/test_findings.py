"""Seeds, groups, thresholds and the confusion matrix, against scikit-learn and worked cases."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from keras_capsules.evaluation import Findings, Predictions
from keras_capsules.training._scoring import threshold_for


def predictions(labels, p, groups=None, thresholds=None):
    labels, p = np.array(labels), np.array(p, "float64")
    p = p if p.ndim == 2 else np.stack([1 - p, p], axis=1)
    return Predictions(
        np.array(list("abcd"[: p.shape[1]])),
        labels.ndim == 2,
        np.char.add("s", np.arange(len(p)).astype(str)),
        labels,
        p,
        p,
        None if groups is None else np.array(list(groups)),
        thresholds=thresholds and np.tile(np.array(thresholds, float), (len(p), 1)),
    )


def noisy(seed, labels, strength=1.0):
    logits = (
        np.random.default_rng(seed).normal(size=(len(labels), 3)) + strength * np.eye(3)[labels]
    )
    return predictions(labels, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True))


LABELS = np.random.default_rng(9).choice(3, 200, p=[0.5, 0.3, 0.2])


def test_seeds_give_the_mean_the_spread_and_the_summed_confusion():
    seeds = [noisy(seed, LABELS) for seed in range(3)]
    findings, predicted = Findings(seeds), [x.scores.argmax(axis=1) for x in seeds]
    expected = {
        "macro_f1": [metrics.f1_score(LABELS, x, average="macro") for x in predicted],
        "auc": [metrics.roc_auc_score(LABELS, x.scores, multi_class="ovr") for x in seeds],
    }
    for name, values in expected.items():
        assert findings.stored()["test_metrics"][name] == pytest.approx(np.mean(values))
        assert findings.spread[name] == pytest.approx(np.std(values, ddof=1))
    confusion = sum(metrics.confusion_matrix(LABELS, x) for x in predicted)
    assert findings.stored()["confusion_matrix"] == confusion.tolist()
    # Equal seeds add no samples, so they must not narrow the interval.
    once, thrice = (Findings(seeds[:1] * n).summary["intervals"] for n in (1, 3))
    assert thrice["accuracy"] == pytest.approx(once["accuracy"], abs=1e-5)


def test_a_difference_allows_for_the_variation_between_seeds():
    labels = np.tile(LABELS, 10)
    ours, theirs = (
        [noisy(0, labels, strength) for strength in each] for each in ([0.8, 1.6, 1.2], [0.7, 1.1])
    )
    scores = [[np.mean(x.scores.argmax(axis=1) == labels) for x in y] for y in (ours, theirs)]
    student = stats.ttest_ind(*scores).confidence_interval()
    value, (low, high) = Findings(ours).difference(Findings(theirs), "accuracy")
    assert value == pytest.approx(np.mean(scores[0]) - np.mean(scores[1]))
    assert student.low - 0.002 < low < student.low < 0 < student.high < high < student.high + 0.002
    assert Findings(ours[2:]).difference(Findings(theirs[:1]), "accuracy")[1][0] > 0  # one each


def test_a_group_answers_with_the_mean_of_its_samples():
    # The groups' means are 0.6, 0.3, 0.45, 0.2 and 0.55.
    p = [0.9, 0.45, 0.45, 0.3, 0.7, 0.2, 0.2, 0.55]
    stored = Findings([predictions([1, 1, 1, 0, 1, 1, 0, 0], p, "AAABCCDE")]).stored()
    assert stored["test_accuracy"] == 4 / 8
    assert stored["group_metrics"]["accuracy"] == 3 / 5
    assert stored["group_metrics"]["auc"] == pytest.approx(5 / 6)
    assert [x["count"] for x in stored["group_classes"]] == [3, 2]
    exact = stats.binomtest(3, 5).proportion_ci()
    assert stored["group_intervals"]["accuracy"] == pytest.approx(exact, abs=0.03)


def test_groups_with_several_labels_cannot_flatter():
    perfect = predictions([1, 0, 0, 1, 0], [0.9, 0.1, 0.1, 0.9, 0.1], "AAABC")
    assert Findings([perfect]).stored()["group_metrics"]["accuracy"] == 3 / 4
    for groups in ("AABBA", None, ["s0", "s1", "s1", "s3", "s4"]):  # all mixed, none, and copies
        changed = dataclasses.replace(perfect, groups=groups and np.array(list(groups)))
        assert "group_metrics" not in Findings([changed]).stored()
    several = predictions([[1, 0], [0, 1], [0, 0]], [[0.9, 0.3], [0.3, 0.9], [0.1, 0.6]], "AAB")
    assert several.by_group().labels.tolist() == [[True, True], [False, False]]
    assert Findings([several]).stored()["group_metrics"]["accuracy"] == 1 / 2


@pytest.mark.parametrize(
    ("sensitivity", "expected"), [(1, 0.05), (0.8, 0.3), (0.6, 0.3), (0.4, 0.75), (0.01, 0.75)]
)
def test_the_threshold_in_a_worked_case(sensitivity, expected):
    p, truth = np.array([0.9, 0.8, 0.7, 0.5, 0.4, 0.2, 0.1]), np.array([1, 1, 0, 1, 1, 0, 1], bool)
    assert threshold_for(sensitivity, p, truth) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_is_the_best_point_of_the_roc_curve_that_reaches_it(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random(70) < 0.4
    p = (1 / (1 + np.exp(rng.normal(size=70) - truth))).round(2)  # with ties
    false, true, _ = metrics.roc_curve(truth, p, drop_intermediate=False)
    predicted, least = p > threshold_for(0.9, p, truth), false[true >= 0.9].min()
    assert (predicted[~truth].mean(), predicted[truth].mean()) == pytest.approx(
        (least, true[false == least].max())
    )


@pytest.mark.parametrize("positive", [0, 1])
def test_the_threshold_decides_every_figure(positive):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=90)
    thresholds = [0.3 if k == positive else None for k in range(2)]
    thresholded = predictions(labels, (rng.random(90) + 0.4 * labels) / 1.4, thresholds=thresholds)
    stored = Findings([thresholded]).stored()
    predicted = np.where(thresholded.probabilities[:, positive] > 0.3, positive, 1 - positive)
    point = stored["operating_point"]
    assert (point["class"], point["threshold"]) == ("ab"[positive], 0.3)
    for key, label in (("sensitivity", positive), ("specificity", 1 - positive)):
        assert point[key] == pytest.approx(metrics.recall_score(labels, predicted, pos_label=label))
        exact = stats.binomtest(
            (predicted[labels == label] == label).sum(), (labels == label).sum()
        )
        assert point["intervals"][key] == pytest.approx(exact.proportion_ci(), abs=0.03)
    assert stored["test_accuracy"] == pytest.approx(
        metrics.accuracy_score(labels, predicted), abs=1e-6
    )
    assert stored["confusion_matrix"] == metrics.confusion_matrix(labels, predicted).tolist()


def test_each_label_has_its_own_operating_point():
    rng = np.random.default_rng(0)
    labels, thresholds = (rng.random((80, 3)) < [0.3, 0.5, 0]).astype(int), [0.2, 0.6, 0.4]
    p = (rng.random((80, 3)) + 0.5 * labels) / 1.5
    stored = Findings([predictions(labels, p, None, thresholds)]).stored()
    predicted = p > thresholds
    point = stored["operating_point"]
    assert point["threshold"] == thresholds
    recall = metrics.recall_score(labels[:, :2], predicted[:, :2], average=None)
    assert point["sensitivity"] == [*map(pytest.approx, recall), None]
    assert point["specificity"] == pytest.approx(
        metrics.recall_score(1 - labels, ~predicted, average=None)
    )
    confusion = metrics.multilabel_confusion_matrix(labels, predicted)
    assert stored["confusion_matrix"] == confusion.tolist()
