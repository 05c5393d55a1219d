"""A folder of samples for each class, with or without folders for the splits."""

import warnings
from pathlib import Path

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import (
    SPLIT_NAMES,
    is_storage,
    listing,
    option,
    split_in_name,
    words,
)
from keras_capsules.data._sample_files import sample_files, subfolders, suffixes_in
from keras_capsules.data.layouts._opening import DATA_FILES, class_folders, named, unwrapped

Classes = dict[str, list[tuple[str, Path]]]  # for each split, its classes' names and folders


class Folders(Layout):
    name = "folders"

    def claims(self, path: Path, options: Options) -> bool:
        return path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        if not path.is_dir():
            raise ValueError(f"{path} is a file. Give the folder that holds the class folders.")
        root = unwrapped(path)
        contents, classes = Contents({}), _splits_within_classes(root) or _classes(root)
        suffixes = suffixes_in(root)
        for split, folders in classes.items():
            part = Part([], [])
            for name, folder in folders:
                found = [str(file) for file in sample_files(_without_masks(folder), suffixes)]
                if not found and split == "train":
                    raise ValueError(
                        f"The class folder {folder} is empty: it holds no {', '.join(suffixes)} "
                        "file. Add samples, or remove the folder."
                    )
                part.samples += found
                part.labels += [[name]] * len(found)
            if part.samples:
                contents.parts[split] = part
                example = _without_masks(folders[0][1]).relative_to(path).as_posix()
                contents.notes.append(f"Folders for {split}: {example} and those like it.")
        if options.layout is None:
            _warn_of_other_readings(root, [name for name, _ in classes.get("train", [])])
        return contents


def _splits_within_classes(root: Path) -> Classes:
    """As in cats/train and cats/test."""
    found: Classes = {}
    for folder in subfolders(root):
        inner = {SPLIT_NAMES.get(f.name.lower(), ""): f for f in subfolders(folder)}
        if "" in inner or "train" not in inner or len(inner) < 2 or split_in_name(folder.name):
            return {}
        for split, place in inner.items():
            found.setdefault(split, []).append((folder.name, place))
    return found


def _classes(root: Path) -> Classes:
    splits = _split_folders(root)
    if not splits:
        if all(f.name.lower() in SPLIT_NAMES for f in subfolders(root)) or _flat_splits(root):
            raise ValueError(
                f"{root} has no class folders. Put each class's samples in a folder of its own, "
                "such as cats/ and dogs/, or give a CSV file of file names and labels."
            )
        return {"train": [(folder.name, folder) for folder in subfolders(root)]}
    if unused := [f.name for f in subfolders(root) if f not in splits.values()]:
        warnings.warn(f"Not used, as no split with class folders: {listing(unused)}", stacklevel=5)
    found = {split: class_folders(folder) for split, folder in splits.items()}
    while all(len(f) == 1 and len(subfolders(f[0])) > 1 for f in found.values()):  # train/MRI/...
        found = {split: subfolders(folders[0]) for split, folders in found.items()}
    return {split: [(f.name, f) for f in folders] for split, folders in found.items()}


def _without_masks(folder: Path) -> Path:
    inner = {f.name.lower(): f for f in subfolders(folder)}
    return inner["images"] if inner.keys() == {"images", "masks"} else folder


def _flat_splits(root: Path) -> bool:
    """As in train_images and test_images, whose labels are somewhere else."""
    names = [folder.name for folder in subfolders(root)]
    rest = [word for name in names for word in words(name) if not split_in_name(word)]
    return all(map(split_in_name, names)) and all(map(is_storage, rest))


def _split_folders(root: Path) -> dict[str, Path]:
    """The folders that hold classes. A folder of trains among other vehicles is no split."""
    exact: dict[str, list[Path]] = {}
    loose: dict[str, list[Path]] = {}
    for folder in subfolders(root):
        if (split := split_in_name(folder.name)) and class_folders(folder):
            kind = exact if folder.name.lower() in SPLIT_NAMES else loose
            kind.setdefault(split, []).append(folder)
    found = {**loose, **exact}
    train = found.get("train", [])
    known = {f.name.casefold() for folder in train for f in class_folders(folder)}
    for split, folders in loose.items():  # such a name counts only with the training data's classes
        alike = [f for f in folders if known & {c.name.casefold() for c in class_folders(f)}]
        if split not in exact:
            found[split] = alike
    others = [f for f in subfolders(root) if not split_in_name(f.name)]
    found = {split: folders for split, folders in found.items() if folders}
    if not exact and len(found) < 2 and others:
        return {}
    for split, folders in found.items():
        if len(folders) > 1:
            raise ValueError(
                f"{folders[0]} and {folders[1]} both name the {split} split. Keep one."
            )
    return {split: folders[0] for split, folders in found.items()}


def _warn_of_other_readings(root: Path, classes: list[str]) -> None:
    settle = f"or to silence this, state {option('layout')} as folders."
    if beside := named(root, DATA_FILES):
        warnings.warn(
            f"The classes come from the folders in {root}. To use {beside[0].name} instead, give "
            f"its path or name its label column; {settle}",
            stacklevel=5,
        )
    elif len(classes) > 1 and all(map(is_storage, classes)):
        warnings.warn(
            f"The classes are {listing(classes)}, which sound like places where files are kept. "
            f"If a table holds the labels, give its path; {settle}",
            stacklevel=5,
        )
