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

from keras_capsules import _config
from keras_capsules.models import _storage
from keras_capsules.models.backbones import _raw, _trained
from keras_capsules.models.backbones._layer import backbone_of
from keras_capsules.models.backbones._tokens import Tokens
from keras_capsules.models.backbones._transformers import with_feature_map

USUAL_SIDE = 160  # half the work of ImageNet's 224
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
        """A transformer's. It takes sides that are multiples of this."""
        return next((x.patch_size for x in self.network.layers if isinstance(x, Tokens)), None)

    def size_for(self, sides: Sequence[int] = (0, 0)) -> tuple[int, ...]:
        """To which images of these sides are resized, unless the user states a size."""
        step = self.patch_size or 1
        usual = sides if min(sides) >= USUAL_SIDE else (USUAL_SIDE,) * 2
        return self.fixed_size or tuple(-(-side // step) * step for side in usual)


def find_backbone(name: str) -> Source:
    path = Path(name)
    if (path / "config.json").is_file():
        return _preset(str(path.resolve()))
    if path.exists() or path.suffix == ".keras":
        model = _storage.load_model(path)
        is_classifier = len(getattr(model, "output_shape", ())) == 2
        return _stored(model)._replace(loaded_from=model.loaded_from if is_classifier else None)
    return _application(name) if name.lower() in _applications() else _downloaded(name)


def _scaled(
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


def _stored(model: keras.Model) -> Source:
    """A network without a head is taken whole, and a classifier up to its last feature map."""
    if (inner := backbone_of(model)) is not None:
        return Source(inner.network, np.array(inner.mixing), np.array(inner.offset))
    if not hasattr(model, "inputs"):
        raise ValueError(f"`{model.name}` must be a Sequential or Functional model.")
    if len(model.outputs[0].shape) == 2:
        return _scaled(*_trained.without_head(model))
    _raw.warn_if_unprepared(model)
    return _scaled(model)


def _applications() -> dict[str, str]:
    """The networks' names in `keras.applications`, by their lower-case form."""
    members = vars(keras.applications).items()
    return {name.lower(): name for name, member in members if inspect.isfunction(member)}


def _family_of(name: str) -> ModuleType:
    """The module with a network's `preprocess_input`. That of MobileNetV3 lists no networks."""
    modules = {k: m for k, m in vars(keras.applications).items() if inspect.ismodule(m)}
    listing = [key for key, module in modules.items() if hasattr(module, name)]
    named = [key for key in modules if name.lower().startswith(key.replace("_", ""))]
    return modules[max(listing or named, key=len)]


def _application(name: str) -> Source:
    name = _applications()[name.lower()]
    build, module = getattr(keras.applications, name), _family_of(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the size is left open
            network = build(include_top=False, weights="imagenet")
    except Exception as error:  # Keras raises the base class for a failed download
        raise _failed(name, error) from error
    # Each application's preprocessing is affine, so black and the three primaries define it.
    probe = np.vstack([np.zeros(3), 255 * np.eye(3)])
    black, *primaries = module.preprocess_input(probe[None, None])[0, 0]
    return Source(network, (np.array(primaries) - black) / 255, black)


@functools.lru_cache(maxsize=1)  # a run asks several times, and a study for each of its models
def _downloaded(name: str) -> Source:
    return _preset(name)


def _preset(name: str) -> Source:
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
        raise _failed(name, error) from error
    network, scaling = with_feature_map(network), _preprocessing(name)
    source = _scaled(network, *scaling or ())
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
    """A preset's scale and offset. KerasHub reads none from a checkpoint of `transformers`."""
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
    stated = json.loads(file.read_bytes())
    scale = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1.0
    if not stated.get("do_normalize", True):
        return scale, 0.0
    mean, spread = (np.array(stated.get(key, 0.5)) for key in ("image_mean", "image_std"))
    return scale / spread, -mean / spread


def _failed(name: str, error: Exception) -> OSError:
    elsewhere = (
        "Or fetch it on another machine, and name the preset's folder or a .keras file of it here."
    )
    if name.startswith("hf://") and "has no config.json" in str(error) and _never_answered(name):
        return OSError(
            f"The backbone {name} is not in the cache, and Hugging Face cannot be reached. Check "
            f"the network, and that HF_HUB_OFFLINE is not set. {elsewhere}"
        )
    return OSError(
        f"The backbone {name} could not be fetched or read. Check its name and the network. "
        f"{elsewhere} ({type(error).__name__}: {str(error)[:300]})"
    )


def _never_answered(name: str) -> bool:
    """KerasHub takes a silent hub for a missing file, but the cache records missing files."""
    import huggingface_hub

    return huggingface_hub.try_to_load_from_cache(name.removeprefix("hf://"), "config.json") is None
