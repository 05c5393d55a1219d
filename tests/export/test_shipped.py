"""The models in `exported_models` must keep working, in every form."""

import zipfile

import numpy as np
import pytest
from helpers import ROOT, run_without

from keras_capsules import data
from keras_capsules.data.layouts import SAMPLE
from keras_capsules.export._predictor import load_predictor

FOLDER = ROOT / "exported_models"


@pytest.mark.parametrize("name", ["fashion_mnist_stm", "cifar10_stm", "mnist_matrix"])
def test_the_three_forms_agree(name):
    forms = [
        load_predictor(FOLDER / name / form)
        for form in ("model.keras", "saved_model", "model.tflite")
    ]
    height, width, channels = forms[0].image_shape
    images = data.load(image_size=(height, width), channels=channels).test.images[:16]
    for form in forms[1:]:
        assert form.class_names == forms[0].class_names
        np.testing.assert_allclose(form.scores(images), forms[0].scores(images), atol=1e-4)
    with zipfile.ZipFile(FOLDER / name / "model.keras") as archive:
        assert b"optimizer" not in archive.read("model.weights.h5")


def test_the_fashion_model_scores_without_the_package():
    model = FOLDER / "fashion_mnist_stm/model.tflite"
    output = run_without(
        ["keras_capsules", "tensorflow"], ROOT / "examples/score_export.py", model, SAMPLE
    )
    assert float(output.removesuffix("% of 1,000 images\n")) > 93
