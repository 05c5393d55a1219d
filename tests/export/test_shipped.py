"""The models in `exported_models` must keep working, in every form."""

import zipfile

import numpy as np
import pytest
from helpers import ROOT, run_without
from PIL import Image
from sklearn.datasets import load_digits

from keras_capsules import data
from keras_capsules.data.layouts import SAMPLE
from keras_capsules.export._predictor import load_predictor

FOLDER = ROOT / "exported_models"


def garments():
    test = data.load().test
    return test.images[:16], test.labels[:16]


def digits():
    """Those of scikit-learn, enlarged and framed as MNIST's are."""
    pixels, labels = load_digits(return_X_y=True)
    small = (pixels[:16].reshape(-1, 8, 8) * 15.9).astype("uint8")
    images = [np.pad(Image.fromarray(digit).resize((20, 20)), 4) for digit in small]
    return np.stack(images)[..., None], labels[:16]


def garments_in_colour():
    """No photos are at hand, so these are the answers that the model gave when it was shipped."""
    return data.load(image_size=(32, 32), channels=3).test.images[:8], [3, 1, 0, 2, 2, 0, 2, 3]


@pytest.mark.eager
@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("fashion_mnist_stm", garments),
        ("cifar10_stm", garments_in_colour),
        ("mnist_matrix", digits),
    ],
)
def test_the_three_forms_agree_on_the_right_answers(name, samples):
    original, *exports = (
        load_predictor(FOLDER / name / form)
        for form in ("model.keras", "saved_model", "model.tflite")
    )
    images, labels = samples()
    scores = original.scores(images)
    assert scores.argmax(axis=1).tolist() == list(labels)
    noise = np.random.default_rng(0).integers(256, size=images.shape, dtype="uint8")
    for form in exports:
        assert form.class_names == original.class_names
        outputs = form.outputs(np.concatenate([noise, images]))
        np.testing.assert_allclose(outputs["scores"][len(noise) :], scores, atol=1e-4)
        assert outputs["familiarity"][: len(noise)].max() < 0.05
    with zipfile.ZipFile(FOLDER / name / "model.keras") as archive:
        assert b"optimizer" not in archive.read("model.weights.h5")


def test_the_fashion_model_scores_without_the_package():
    model = FOLDER / "fashion_mnist_stm/model.tflite"
    output = run_without(
        ["keras_capsules", "tensorflow"], ROOT / "examples/score_export.py", model, SAMPLE
    )
    assert float(output.removesuffix("% of 1,000 images\n")) > 93
