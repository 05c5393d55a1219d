"""Choosing the reader for a name or path."""

import re
import warnings
from pathlib import Path

from keras_capsules.data import _arrays, _csv, _folders, _smallnorb, _tfds
from keras_capsules.data._images import in_order, is_stray
from keras_capsules.data._source import Source, split_in_name

SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

# The first pattern that a file's name matches is its kind.
_KINDS = {
    "smallnorb": r"(training|testing)-(dat|cat|info)\.mat(\.gz)?$",
    "svhn": r"\.mat$",
    "idx": r"idx\d-ubyte(\.gz)?$",
    "npz": r"\.npz$",
    "csv": r"\.(csv|tsv)$",
}


def _kind(path: Path) -> str | None:
    return next((kind for kind, rule in _KINDS.items() if re.search(rule, path.name, re.I)), None)


def read_source(
    name: str | None, viewpoints: str, label_column: str | None, size: tuple[int, ...] | None
) -> Source:
    path = SAMPLE if name is None else Path(name)
    if path.exists():
        source = _read_path(path, viewpoints, label_column, size)
    else:
        source = _tfds.read_tfds(str(name), viewpoints)
    if viewpoints != "all" and source.crop is None:
        raise ValueError(f"`viewpoints` applies to smallNORB only, not to {name}.")
    if re.search("fashion.?mnist", path.name.lower()):
        source.augment = ("flip",)  # its images are centred, and shifts only slow a short run
    elif re.search("mnist|svhn", path.name.lower()):
        source.digits = source.digits or source.class_names == list("0123456789")
    return source


def _read_path(
    path: Path, viewpoints: str, label_column: str | None, size: tuple[int, ...] | None
) -> Source:
    folder = path if path.is_dir() else path.parent
    by_kind: dict[str | None, list[Path]] = {}
    for file in in_order(folder):
        if not is_stray(file.name) and _kind(file) and file.is_file():
            by_kind.setdefault(_kind(file), []).append(file)

    if path.is_dir():
        kind = next((kind for kind in _KINDS if kind in by_kind), None)
        if kind is None or _has_class_folders(path, by_kind[kind]):
            if kind is not None:
                warnings.warn(
                    f"The classes come from the folders in {path}. To use "
                    f"{by_kind[kind][0].name} instead, give its path.",
                    stacklevel=4,
                )
            return _folders.read_folders(path)
        files = by_kind[kind]
    else:
        kind = _kind(path)
        files = by_kind.get(kind, [path]) if kind in ("idx", "smallnorb") else [path]

    if kind == "smallnorb":
        return _smallnorb.read_files(files, viewpoints)
    if kind == "svhn":
        return _arrays.read_svhn(files)
    if kind == "idx":
        fashion = "fashion" in folder.resolve().name.lower()
        return _arrays.read_idx(files, FASHION_CLASSES if fashion else None)
    if kind == "csv":
        return _csv.read_csv(files, label_column, size)
    if kind == "npz" and len(files) == 1:
        return _arrays.read_npz(files[0])
    if kind == "npz":
        raise ValueError(f"{path} holds several .npz files. Name the one to use.")
    raise ValueError(
        f"{path} is in no known format. Give a folder of images for each class, or an .npz, "
        ".csv, IDX or SVHN .mat file. Unpack archives first."
    )


def _has_class_folders(root: Path, data_files: list[Path]) -> bool:
    """Whether the folders say what the classes are, so that a file beside them is only a note."""
    splits = _folders.split_folders(root)
    if root not in splits.values():
        return True
    names = [folder.name for folder in _folders.subfolders(root)]
    classes = [n for n in names if not split_in_name(n) and n.lower() != "images"]
    return len(classes) > 1 and not any(split_in_name(file.stem) for file in data_files)
