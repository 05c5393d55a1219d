"""The real ResNet-18 and DINOv2, which are the only downloads in the tests."""

import json

import numpy as np
import pytest
from helpers import separable
from PIL import Image

from keras_capsules.models import load_backbone
from keras_capsules.models.backbones import _sources

pytestmark = [pytest.mark.slow, pytest.mark.network]


def test_a_run_needs_the_download_only_to_start(cli, tmp_path, monkeypatch, no_export):
    for i, (image, k) in enumerate(zip(*separable(40, (130, 140, 3), 2), strict=True)):
        (tmp_path / f"photos/{k}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"photos/{k}/{i}.jpg")
    run, backbone = tmp_path / "run", ["--backbone", "hf://timm/resnet18.a1_in1k"]
    short = ["--backbone-size", 96, "--epochs", 1, "--passes", 30, "--batch-size", 16]
    assert "96x96x3" in cli("train", tmp_path / "photos", *backbone, *short, "--output-dir", run)
    assert json.loads((run / "results.json").read_text())["test_metrics"]["auc"] == 1

    stored = _sources.find_backbone(str(run))
    white = 255 * stored.mixing.sum(axis=0) + stored.offset
    expected = (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]  # ImageNet's
    np.testing.assert_allclose(white, expected, rtol=1e-6)
    with pytest.warns(UserWarning, match="probably expects normalised"):
        _sources.warn_if_preprocessing_is_missing(stored.network)

    monkeypatch.delattr(_sources, "_cached_preset")
    assert "scores within" in cli("export", run, run / "m.onnx")
    assert cli("evaluate", run / "m.onnx").startswith("Accuracy: 100.00% on 4 test images")


def test_dinov2_gives_its_makers_features():
    """The values are those of transformers 4.57.6, with the checkpoint's mean and spread."""
    image = np.arange(168 * 168 * 3).reshape(1, 168, 168, 3) % 251
    backbone = load_backbone("hf://facebook/dinov2-small", (168, 168, 3))
    features = np.asarray(backbone(image))[0, 2, 7]
    np.testing.assert_allclose(features[:4], [1.1934, 2.0238, 0.8099, -6.2567], atol=1e-3)
    np.testing.assert_allclose(features[384:388], [-0.0605, 1.3107, 0.6088, -6.0676], atol=1e-3)
