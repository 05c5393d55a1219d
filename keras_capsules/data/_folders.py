"""A folder of images for each class, with or without folders for the splits."""

import warnings
from pathlib import Path

from keras_capsules.data._images import SUFFIXES, image_files, in_order, is_stray
from keras_capsules.data._source import (
    SPLIT_NAMES,
    Source,
    class_name,
    from_files,
    listing,
    named_source,
)


def subfolders(folder: Path) -> list[Path]:
    return [p for p in in_order(folder) if not is_stray(p.name) and p.is_dir()]


def split_folders(root: Path) -> dict[str, Path]:
    """The folders that hold classes. A folder of trains among other vehicles is no split."""
    splits: dict[str, Path] = {}
    for folder in subfolders(root):
        split = SPLIT_NAMES.get(folder.name.lower())
        if split and subfolders(folder):
            if split in splits:
                raise ValueError(
                    f"{splits[split]} and {folder} both name the {split} split. Keep one."
                )
            splits[split] = folder
    return splits or {"train": root}


def read_folders(root: Path) -> Source:
    splits = split_folders(root)
    if root not in splits.values():
        if unused := [p.name for p in subfolders(root) if p not in splits.values()]:
            warnings.warn(
                f"Not used, as no split with class folders: {listing(unused)}", stacklevel=4
            )
    elif not (names := {p.name.lower() for p in subfolders(root)}) or names <= set(SPLIT_NAMES):
        raise ValueError(
            f"{root} has no class folders. Put each class's images in a folder of its own, such "
            "as cats/ and dogs/, or give a CSV file of file names and labels."
        )
    images, labels = {}, {}
    for split, parent in splits.items():
        paths: list[str] = []
        rows: list[list[str]] = []
        for folder in subfolders(parent):
            found = [str(path) for path in image_files(folder)]
            if not found and split == "train":
                raise ValueError(
                    f"The class folder {folder} is empty: it holds no {', '.join(SUFFIXES)} "
                    "file. Add images, or remove the folder."
                )
            paths += found
            rows += [[class_name(folder.name)]] * len(found)
        if paths:
            images[split], labels[split] = from_files(paths), rows
    return named_source(images, labels)
