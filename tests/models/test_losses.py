import numpy as np
import pytest
from helpers import assert_close, needs_tensorflow

from keras_capsules import losses, metrics

SCORES = np.random.default_rng(0).random((3, 5), "float32")
LABELS = np.array([4, 0, 2])
MULTI_HOT = np.array([[1, 0, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 0]])
FORMS = [
    (LABELS, np.eye(5)[LABELS]),
    (LABELS[:, None], np.eye(5)[LABELS]),
    (np.eye(5)[LABELS], np.eye(5)[LABELS]),
    (MULTI_HOT, MULTI_HOT),
]


@pytest.mark.parametrize(("labels", "targets"), FORMS)
def test_margin_loss(labels, targets):
    expected = np.zeros(3)
    for (n, k), score in np.ndenumerate(SCORES):
        expected[n] += max(0, 0.8 - score) ** 2 if targets[n, k] else 0.3 * max(0, score - 0.2) ** 2
    loss = losses.MarginLoss(
        positive_margin=0.8, negative_margin=0.2, absent_weight=0.3, reduction=None
    )
    assert_close(loss(labels, SCORES), expected)


@pytest.mark.parametrize(("labels", "targets"), FORMS)
def test_spread_loss(labels, targets):
    expected = np.zeros(3)
    for n, t, k in np.ndindex(3, 5, 5):
        if targets[n, t] and not targets[n, k]:
            expected[n] += max(0, 0.6 - (SCORES[n, t] - SCORES[n, k])) ** 2
    assert_close(losses.SpreadLoss(margin=0.6, reduction=None)(labels, SCORES), expected)


@pytest.mark.parametrize("measure", [losses.MarginLoss, losses.SpreadLoss])
@pytest.mark.parametrize("form", ["integer", "column", "one-hot"])
def test_scores_on_a_grid_count_position_by_position(measure, form):
    rng = np.random.default_rng(0)
    scores, classes = rng.random((2, 3, 4, 5), "float32"), rng.integers(5, size=(2, 3, 4))
    labels = {"integer": classes, "column": classes[..., None], "one-hot": np.eye(5)[classes]}[form]
    loss, expected = measure(reduction=None), np.zeros((2, 3, 4))
    for place in np.ndindex(2, 3, 4):
        expected[place] = loss(np.array([classes[place]]), scores[place][None])[0]
    assert_close(loss(labels, scores), expected)
    accuracy = float(metrics.CapsuleAccuracy()(labels, scores))
    assert accuracy == pytest.approx(np.mean(scores.argmax(axis=-1) == classes))
    with pytest.raises(ValueError, match="for scores of shape"):
        loss(labels.swapaxes(1, 2), scores)


def test_accuracy_scores_the_best_class_or_the_whole_set():
    scores = np.array([[0.9, 0.6, 0.1], [0.9, 0.6, 0.1], [0.1, 0.2, 0.3], [0.7, 0.1, 0.2]])
    sets = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0]])
    assert float(metrics.CapsuleAccuracy()(np.array([0, 1, 2, 1]), scores)) == 0.5
    assert float(metrics.CapsuleAccuracy()(sets, scores)) == 0.75
    assert float(metrics.CapsuleAccuracy(multi_label=True)(sets, scores)) == 0.25


@needs_tensorflow
def test_a_label_out_of_range_raises():
    with pytest.raises(Exception, match="whole numbers from 0 to 4"):
        losses.MarginLoss()(np.array([0, 5, 1]), SCORES)


def test_the_mean_weight_of_cross_entropy_holds_down_only_scores_that_are_high_on_average():
    scores, labels = np.array([[0.9, 0.8, 1.0], [0.9, 0.1, 0.2]], "float32"), np.array([0, 2])
    options = {"from_logits": True, "scale": 10, "reduction": None}
    plain, held = (losses.CrossEntropyLoss(**options, mean_weight=k) for k in (0, 7))
    held = type(held).from_config(held.get_config())
    assert_close(held(labels, scores) - plain(labels, scores), np.array([7 * 0.4**2, 0]), 1e-5)
