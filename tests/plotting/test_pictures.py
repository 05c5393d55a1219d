"""The pictures must show the model's own numbers."""

import io
from types import SimpleNamespace

import keras
import numpy as np
import own_code
import pytest
from helpers import assert_close, numpy, separable, tiny_model
from matplotlib import pyplot
from PIL import Image

from keras_capsules import layers, plotting
from keras_capsules.evaluation import Predictions
from keras_capsules.export import predictor_of
from keras_capsules.plotting import Report, _capsules

NAMES = ["$5 $\\bill", "b", "c", "d"]
IMAGES, LABELS = separable(12, (20, 13, 3), 4)


@pytest.fixture(scope="module")
def model():
    return tiny_model("stm", (20, 13, 3), class_names=NAMES)


@pytest.fixture(scope="module")
def scores(model):
    return model.predict(IMAGES, verbose=0)


def drawn(figure):
    """The topmost array of each panel, after checking that a notebook can show the figure."""
    figure.set_dpi(30)
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    return [np.asarray(panel.images[-1].get_array()) for panel in figure.axes if panel.images]


def test_learning_curves_pair_training_with_validation():
    figure = plotting.learning_curves({"epoch": [1, 2], "loss": [3, 2], "val_loss": [4, 1]})
    (panel,) = figure.axes
    assert [line.get_xydata().tolist() for line in panel.lines] == [
        [[1, 3], [2, 2]],
        [[1, 4], [2, 1]],
    ]


def test_a_notebook_shows_a_figure_once_and_without_pyplot():
    """A figure that pyplot knew would be shown again after `%matplotlib inline`."""
    figure = plotting.learning_curves({"猫": [3, 2]})
    assert np.ptp(Image.open(io.BytesIO(figure._repr_png_())).convert("L")) > 0
    assert figure._repr_html_() is None  # which a notebook would prefer
    assert figure.canvas.manager is None
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("labels", [LABELS, np.eye(4)[LABELS]])
def test_the_confusion_matrix_has_true_classes_as_rows(model, scores, labels):
    figure = plotting.confusion_matrix(model, IMAGES, labels)
    assert drawn(figure)[0].shape == (4, 4)
    pairs = list(zip(scores.argmax(axis=1), LABELS, strict=True))
    counts = {text.get_position(): int(text.get_text()) for text in figure.axes[0].texts}
    assert counts == {pair: pairs.count(pair) for pair in pairs}


def test_the_most_confident_mistakes_come_first(model, scores):
    error = scores.max(axis=1) - scores[np.arange(12), LABELS]
    figure = plotting.worst_mistakes(model, IMAGES, LABELS, count=3)
    assert_close(np.stack(drawn(figure)), IMAGES[np.argsort(-error)[:3]] / 255)
    assert not drawn(plotting.worst_mistakes(model, IMAGES, scores.argmax(axis=1)))


def test_thresholds_decide_the_predicted_class_and_smoothed_labels_count_as_hard_ones():
    model = own_code.build_plain((20, 13, 3), 2)
    model.thresholds = (None, 1.0)  # which no probability exceeds
    figure = plotting.confusion_matrix(model, IMAGES, 0.8 * np.eye(2)[LABELS % 2] + 0.1)
    counts = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert counts == {(0, 0): "6", (0, 1): "6"}


def test_multi_label_mistakes_are_wrong_sets():
    model = tiny_model("stm", (20, 13, 3), multi_label=True)
    labels = model.predict(IMAGES, verbose=0) > 0.5
    labels[5, 2] ^= True
    assert_close(np.stack(drawn(plotting.worst_mistakes(model, IMAGES, labels))), IMAGES[5:6] / 255)
    with pytest.raises(ValueError, match="no confusion matrix"):
        plotting.confusion_matrix(model, IMAGES, labels)


def test_reconstructions_stand_below_their_inputs(model):
    expected = np.concatenate([IMAGES[:2], model.reconstruct(IMAGES[:2])]) / 255
    assert_close(np.stack(drawn(plotting.reconstructions(model, IMAGES[:2]))), expected)


def test_each_perturbation_moves_one_dimension(model, scores):
    (sheet,) = drawn(plotting.pose_perturbations(model, IMAGES[0]))
    assert sheet.shape == (11 * 20, 6 * 13, 3)
    poses, chosen = model.poses(IMAGES[:1]), scores[:1].argmax(axis=1)
    poses[0, chosen, 4] -= 0.2
    expected = numpy(model.decoder(layers.CapsuleMask()([poses, chosen])))[0]
    assert_close(sheet[20:40, 4 * 13 : 5 * 13], expected)


def test_maps_hold_the_couplings_the_gates_and_the_regions(model, scores):
    shares = model.couplings(IMAGES[1:2])[0, ..., scores[1].argmax()].mean(axis=-1)
    assert_close(drawn(plotting.couplings(model, IMAGES[:2]))[3], shares)
    layer = model.get_layer("attention")
    features = keras.Model(model.input, layer.input)(IMAGES[1:2])
    gate = numpy(layer.gate(features))[0].mean(axis=-1)
    assert_close(drawn(plotting.attention(model, IMAGES[:2]))[3], gate)
    regions = model.get_layer("class_capsules").regions
    assert drawn(plotting.shared_regions(model))[0].tolist() == regions.tolist()


def test_children_on_no_grid_are_drawn_against_their_parents():
    model = own_code.build((20, 13, 3), 4)
    assert_close(drawn(plotting.couplings(model, IMAGES[:2]))[3], model.couplings(IMAGES[1:2])[0])
    with pytest.raises(ValueError, match="no couplings"):
        plotting.couplings(own_code.build_plain((20, 13, 3), 4), IMAGES[:2])


def test_missing_parts_and_bad_input_are_named(model):
    matrix, images = tiny_model("matrix", (20, 19, 2)), separable(2, (20, 19, 2), 2)[0]
    assert drawn(plotting.couplings(matrix, images))[0].shape == (20, 19)
    for call, message in [
        (lambda: plotting.reconstructions(matrix, images), "no decoder"),
        (lambda: plotting.attention(matrix, images), "no attention"),
        (lambda: plotting.shared_regions(matrix), "no shared matrices"),
        (lambda: plotting.couplings(model, IMAGES.repeat(6, 0)), "too many"),
        (lambda: plotting.pose_perturbations(model, IMAGES), "one image"),
        (lambda: plotting.worst_mistakes(model, IMAGES, LABELS[:3]), "same length"),
        (lambda: plotting.learning_curves({}), "no metric"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_uniform_couplings_lie_mid_scale_and_titles_name_the_predicted_class(model):
    figure = plotting.couplings(model, IMAGES[:2])
    assert figure.axes[2].images[-1].get_clim() == (0, 0.5)
    assert figure.axes[0].get_title().startswith("predicted:")


def test_blobs_hold_no_detail(model, monkeypatch):
    large = IMAGES.repeat(2, axis=1).repeat(2, axis=2)  # twice the decoder's size
    blobs = np.broadcast_to(IMAGES.mean(axis=(1, 2), keepdims=True), IMAGES.shape)
    for decoded, share in ((IMAGES, 1), (blobs, 0)):
        monkeypatch.setattr(type(model), "reconstruct", lambda self, images, output=decoded: output)
        assert _capsules.reconstruction_detail(model, large) == pytest.approx(share)


def test_a_report_names_each_mistake_and_leaves_out_blobs(model):
    split = SimpleNamespace(images=IMAGES, labels=LABELS, units=None, names=list("ABCDEFGHIJKL"))
    predictions = Predictions.of(predictor_of(model), split)
    report = Report("run")
    report.add_mistakes(predictions, IMAGES, model.pixel_range)
    report.add_capsules(model, predictions, IMAGES)
    assert "Routing couplings" in report.sections
    assert "Reconstructions" not in report.sections  # the decoder is untrained
    worst = np.argmax(predictions.scores.max(axis=1) - predictions.scores[np.arange(12), LABELS])
    picture, table = report.sections["Worst mistakes"][1]
    assert_close(drawn(picture)[0], IMAGES[worst] / 255)
    assert table[1][1] == split.names[worst]
    assert table[1][2].startswith(
        f"{NAMES[LABELS[worst]]} ({predictions.scores[worst, LABELS[worst]]:.2f}"
    )
