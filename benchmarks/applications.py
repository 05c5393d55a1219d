"""Check networks of `keras.applications` as backbones: python benchmarks/applications.py [NAME ...]

Each gets random weights, so nothing is downloaded. The script prints how far the backbone's
features are from those of Keras's own model, before and after saving, as a share of their spread.
Without names, it takes one network of each family.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import keras_capsules as kc

FAMILIES = {
    "ConvNeXtTiny": "convnext",
    "DenseNet121": "densenet",
    "EfficientNetB0": "efficientnet",
    "EfficientNetV2B0": "efficientnet_v2",
    "InceptionResNetV2": "inception_resnet_v2",
    "InceptionV3": "inception_v3",
    "MobileNet": "mobilenet",
    "MobileNetV2": "mobilenet_v2",
    "MobileNetV3Small": "mobilenet_v3",
    "NASNetMobile": "nasnet",
    "ResNet50": "resnet",
    "ResNet50V2": "resnet_v2",
    "VGG16": "vgg16",
    "VGG19": "vgg19",
    "Xception": "xception",
}


def random_network(name: str, pixels: np.ndarray) -> keras.Model:
    """Its normalisations are fitted to the pixels, or its features would fade to a constant."""
    with warnings.catch_warnings(action="ignore"):  # that the size is left open
        network = getattr(keras.applications, name)(include_top=False, weights=None)
    for layer in network.layers:
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            layer.set_weights([np.full(3, 0.45), np.full(3, 0.05), np.array(0)])
            layer.finalize_state()
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(pixels, training=True)
    return network


def differences(name: str, folder: Path) -> tuple[float, float]:
    side = 224 if name.startswith("NASNet") else 96
    images = np.random.default_rng(0).uniform(0, 255, (4, side, side, 3)).astype("float32")
    pixels = getattr(keras.applications, FAMILIES[name]).preprocess_input(images.copy())
    network = random_network(name, pixels)
    with mock.patch.object(keras.applications, name, lambda **options: network):  # noqa: PT008
        stem = kc.models.load_backbone(name, images.shape[1:], size=side)
    model = keras.Sequential([keras.Input(images.shape[1:]), stem])
    model.save(folder / "model.keras")
    # A random network magnifies the last bit of its input, so the two steps are compared apart.
    prepared = keras.ops.matmul(images, np.float32(stem.mixing)) + np.float32(stem.offset)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(prepared), pixels, atol=1e-4)
    expected, before, after = map(
        keras.ops.convert_to_numpy,
        (network(prepared), model(images), keras.saving.load_model(folder / "model.keras")(images)),
    )
    spread = np.ptp(expected, axis=0).max()  # between the images, so a constant map cannot pass
    return float(np.abs(before - expected).max() / spread), float(
        np.abs(after - before).max() / spread
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                "{:20} from Keras {:.1e}, after saving {:.1e}".format(
                    name, *differences(name, Path(scratch))
                )
            )
