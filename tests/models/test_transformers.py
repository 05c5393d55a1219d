"""ViT and DINOv2 as backbones, against KerasHub's own networks."""

import sys

import numpy as np
import pytest
from backbones import save_transformer
from helpers import assert_close, needs_tensorflow, numpy, save_npz, separable

from keras_capsules.models import load_backbone
from keras_capsules.models.backbones._transformers import cubic_weights

X = separable(3, (12, 12, 3), 3)[0].astype("float32")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("vit", {}), ("dino", {}), ("dino", {"num_register_tokens": 2, "use_swiglu_ffn": True})],
)
def test_each_position_has_its_patchs_token_and_the_class_token(tmp_path, kind, options):
    network = save_transformer(tmp_path, kind, **options)
    prepared = ((X / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).astype("float32")
    tokens = numpy(network(prepared if kind == "vit" else {"images": prepared}))
    found = numpy(load_backbone(tmp_path, X.shape[1:], size=12)(X))
    assert_close(found[..., :10], tokens[:, -9:].reshape(3, 3, 3, 10), 1e-4)
    assert_close(found[..., 10:], np.broadcast_to(tokens[:, :1, None], (3, 3, 3, 10)), 1e-4)


@pytest.mark.parametrize(
    ("antialias", "expected"),
    [  # from torch.nn.functional.interpolate, in PyTorch 2.13
        (False, [2.055556, 2.0, 6.277778]),
        (True, [2.123077, 3.897674, 6.369230]),
        (False, [0.712, 2.308, 4.0, 2.992, 1.808]),
        (True, [0.773585, 2.141791, 4.0, 2.835820, 1.849057]),
    ],
)
def test_positions_are_resampled_as_pytorch_does(antialias, expected):
    values = [1, 4, 2, 8, 5][: 8 - len(expected)]
    assert_close(cubic_weights(len(values), len(expected), antialias) @ values, expected)


def test_sizes_are_whole_patches_and_the_scaling_must_be_known(tmp_path):
    save_transformer(tmp_path, "dino")
    assert load_backbone(tmp_path, (170, 161, 1)).network.output_shape == (None, 43, 41, 20)
    with pytest.raises(ValueError, match="multiple of 4, such as 20"):
        load_backbone(tmp_path, (12, 12, 3), size=18)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match="does not say how its pixels are scaled"):
        load_backbone(tmp_path, (12, 12, 3))


@pytest.mark.slow
@needs_tensorflow
def test_a_run_resumes_reports_and_exports_without_its_preset(cli, tmp_path, monkeypatch):
    (preset := tmp_path / "preset").mkdir()
    save_transformer(preset, "dino", num_register_tokens=2)
    run, options = tmp_path / "run", ["--backbone", preset, "--backbone-size", 16]
    short = ["--epochs", 1, "--set", "routing_iterations=1"]
    cli("train", save_npz(tmp_path / "d.npz", 60), *options, *short, "--output-dir", run)
    preset.rename(tmp_path / "gone")
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert "Fine-tuning" in cli("train", "--resume", "--epochs", 2, "--output-dir", run)
    cli("report", run)
    assert "frozen for 1 of those epochs" in (run / "report.html").read_text()
    for name in ("m.tflite", "m.onnx"):
        assert "within" in cli("export", run, tmp_path / name)
