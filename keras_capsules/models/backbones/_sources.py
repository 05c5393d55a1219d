"""Where pretrained networks come from, and the input that each was trained on."""

import contextlib
import functools
import inspect
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_capsules import _compat, _config
from keras_capsules._backend import Tensor
from keras_capsules.layers import Layer
from keras_capsules.models import _saving
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.models.backbones._layer import backbone_of, warn_if_preprocessing_is_missing
from keras_capsules.models.backbones._transformers import Tokens, with_feature_map
from keras_capsules.task import task_of

DEFAULT_SIDE = 160  # half the work of ImageNet's 224
_PREPROCESSOR = "preprocessor_config.json"
_KINDS = (
    "a name in keras.applications such as MobileNetV2, a KerasHub preset such as "
    "hf://timm/resnet18.a1_in1k, a preset's folder, a run folder or a .keras file"
)


class Source(NamedTuple):
    """A network that takes `pixels @ mixing + offset`, for pixels in 0..255."""

    network: keras.Model
    mixing: np.ndarray
    offset: np.ndarray
    loaded_from: Path | None = None  # the file, if it held a trained classifier

    @property
    def fixed_size(self) -> tuple[int, ...] | None:
        sides = self.network.inputs[0].shape[1:-1]
        return None if None in sides else tuple(sides)

    @property
    def patch_size(self) -> int | None:
        """A transformer's patch size. It takes sides that are multiples of this."""
        return next((x.patch_size for x in self.network.layers if isinstance(x, Tokens)), None)

    def size_for(self, sides: Sequence[int] = (0, 0)) -> tuple[int, ...]:
        """Return the size to which images of these sides are resized by default."""
        step = self.patch_size or 1
        size = sides if min(sides) >= DEFAULT_SIDE else (DEFAULT_SIDE,) * 2
        return self.fixed_size or tuple(-(-side // step) * step for side in size)


def find_backbone(name: str) -> Source:
    path = Path(name)
    if (path / "config.json").is_file():
        return _from_preset(str(path.resolve()))
    if path.exists() or path.suffix == ".keras":
        model = _saving.load_model(path)
        is_classifier = len(getattr(model, "output_shape", ())) == 2
        return _from_model(model)._replace(loaded_from=model.loaded_from if is_classifier else None)
    return _from_applications(name) if name.lower() in _applications() else _cached_preset(name)


def _scaled_source(
    network: keras.Model,
    scale: float | Sequence[float] = 1.0,
    offset: float | Sequence[float] = 0.0,
) -> Source:
    if len(network.inputs) != 1 or len(network.outputs) != 1:
        raise ValueError(
            f"A backbone must take one image and return one feature map, but `{network.name}` has "
            f"{len(network.inputs)} input(s) and {len(network.outputs)} output(s). Choose a "
            "convolutional network, a ViT or DINOv2."
        )
    channels = network.inputs[0].shape[-1]
    return Source(network, np.eye(channels) * scale, np.zeros(channels) + offset)


def _from_model(model: keras.Model) -> Source:
    """Take a network without a head whole, and a classifier up to its last feature map."""
    if (inner := backbone_of(model)) is not None:
        return Source(inner.network, np.array(inner.mixing), np.array(inner.offset))
    if not hasattr(model, "inputs"):
        raise ValueError(f"`{model.name}` must be a Sequential or Functional model.")
    if len(model.outputs[0].shape) == 2:
        return _scaled_source(*_without_head(model))
    warn_if_preprocessing_is_missing(model)
    return _scaled_source(model)


def _applications() -> dict[str, str]:
    """Return the networks' names in `keras.applications`, by their lower-case form."""
    members = vars(keras.applications).items()
    return {name.lower(): name for name, member in members if inspect.isfunction(member)}


def _family_of(name: str) -> ModuleType:
    """Return the module with a network's `preprocess_input`. MobileNetV3's lists no networks."""
    modules = {k: m for k, m in vars(keras.applications).items() if inspect.ismodule(m)}
    listing = [key for key, module in modules.items() if hasattr(module, name)]
    named = [key for key in modules if name.lower().startswith(key.replace("_", ""))]
    return modules[max(listing or named, key=len)]


def _from_applications(name: str) -> Source:
    name = _applications()[name.lower()]
    build, module = getattr(keras.applications, name), _family_of(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the size is left open
            network = build(include_top=False, weights="imagenet")
    except Exception as error:  # Keras raises the base class for a failed download
        raise _download_error(name, error) from error
    # Each application's preprocessing is affine, so black and the three primaries define it.
    probe = np.vstack([np.zeros(3), 255 * np.eye(3)])
    black, *primaries = module.preprocess_input(probe[None, None])[0, 0]
    return Source(network, (np.array(primaries) - black) / 255, black)


@functools.lru_cache(maxsize=1)  # a run asks several times, and a study for each of its models
def _cached_preset(name: str) -> Source:
    return _from_preset(name)


def _from_preset(name: str) -> Source:
    try:
        import keras_hub
    except ImportError as error:
        raise RuntimeError(
            f"{name} is neither a file nor in keras.applications, and KerasHub cannot be imported "
            f'({error}). For its presets, install the hub extra: pip install "keras-capsules[hub]"'
        ) from None
    known = keras_hub.models.Backbone.presets
    if "://" not in name and name not in known and not Path(name).is_dir():
        hint = _config.suggestion(name.lower(), [*known, *_applications()])
        raise ValueError(f"There is no backbone {name!r}.{hint} It must be {_KINDS}.")
    try:
        network = keras_hub.models.Backbone.from_preset(name)
    except Exception as error:  # each hub's client has errors of its own
        raise _download_error(name, error) from error
    network, scaling = with_feature_map(network), _preprocessing(name)
    source = _scaled_source(network, *scaling or ())
    if scaling is None and source.patch_size:
        raise ValueError(
            f"The preset {name} does not say how its pixels are scaled. It needs its "
            f"{_PREPROCESSOR} or its ImageConverter: fetch the whole preset."
        )
    if scaling is None:
        warnings.warn(
            f"The preset {name} has no image converter, so it gets pixels in 0..255, though it "
            "probably expects normalised ones. Save its ImageConverter to the preset too.",
            stacklevel=4,
        )
    return source


def _preprocessing(name: str) -> tuple[Any, Any] | None:
    """Return a preset's scale and offset. KerasHub reads none from a `transformers` checkpoint."""
    import huggingface_hub
    import keras_hub

    with contextlib.suppress(FileNotFoundError, ValueError):
        if converter := keras_hub.layers.ImageConverter.from_preset(name):
            scale, offset = converter.scale, converter.offset
            return 1.0 if scale is None else scale, 0.0 if offset is None else offset
    file = Path(name, _PREPROCESSOR)
    if name.startswith("hf://"):
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            file = Path(huggingface_hub.hf_hub_download(name.removeprefix("hf://"), _PREPROCESSOR))
    if not file.is_file():
        return None
    config = json.loads(file.read_bytes())
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if not config.get("do_normalize", True):
        return scale, 0.0
    mean, spread = (np.array(config.get(key, 0.5)) for key in ("image_mean", "image_std"))
    return scale / spread, -mean / spread


def _download_error(name: str, error: Exception) -> OSError:
    elsewhere = (
        "Or fetch it on another machine, and name the preset's folder or a .keras file of it here."
    )
    if (
        name.startswith("hf://")
        and "has no config.json" in str(error)
        and _hub_is_unreachable(name)
    ):
        return OSError(
            f"The backbone {name} is not in the cache, and Hugging Face cannot be reached. Check "
            f"the network, and that HF_HUB_OFFLINE is not set. {elsewhere}"
        )
    return OSError(
        f"The backbone {name} could not be fetched or read. Check its name and the network. "
        f"{elsewhere} ({type(error).__name__}: {str(error)[:300]})"
    )


def _hub_is_unreachable(name: str) -> bool:
    """KerasHub takes a silent hub for a missing file, but the cache records missing files."""
    import huggingface_hub

    return huggingface_hub.try_to_load_from_cache(name.removeprefix("hf://"), "config.json") is None


def _without_head(model: keras.Model) -> tuple[keras.Model, float, float]:
    """Return the layers up to the last feature map before any capsules, a scale and an offset."""
    task = task_of(model)
    pixels = keras.Input(task.image_shape)
    features = _last_map(model, pixels)
    if not (network := keras.Model(pixels, features, name="features")).trainable_weights:
        raise ValueError(
            f"`{model.name}` has no ordinary convolution before its head, so it cannot be a "
            "backbone."
        )
    scales_itself = any(isinstance(layer, PixelScaling) for layer in model.layers)
    low, high = (0, 1) if scales_itself else task.pixel_range
    return network, (high - low) / 255, low


def _last_map(model: keras.Model, x: Tensor) -> Tensor:
    calls = []

    def record(step: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(step, PixelScaling):  # the new classifier measures its own data
            step = PixelScaling(pixel_range=(0, 1), standardize=step.standardize, scale=step.scale)
        calls.append((step, args, result := step(*args, **kwargs)))
        return result

    if isinstance(model, keras.Sequential):
        result = x
        for layer in model.layers:
            result = record(layer, result)
    else:
        graph = keras.Model(model.input, model.output)  # a classifier refuses to be cloned
        keras.models.clone_model(graph, x, clone_function=lambda step: step, call_function=record)
    for step, args, result in calls:
        is_map = len(getattr(result, "shape", ())) == len(x.shape)
        if isinstance(step, keras.Model) and (_has_capsules(step) or not is_map):
            return _last_map(step, args[0])
        if _has_capsules(step):
            break
        x = result if is_map else x
    return x


def _has_capsules(step: keras.Operation) -> bool:
    inner = _compat.all_layers(step) if isinstance(step, keras.layers.Layer) else []
    return any(isinstance(x, Layer) and not isinstance(x, PixelScaling) for x in inner)
