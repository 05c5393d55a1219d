"""A folder of samples for each class, with or without folders for the splits."""

import warnings
from pathlib import Path

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import (
    SPLIT_NAMES,
    class_name,
    is_storage,
    listing,
    option,
    split_in_name,
    words,
)
from keras_capsules.data._sample_files import all_files, no_samples, samples_among, subfolders
from keras_capsules.data.layouts import _doubts, _masks, _opening, _side_tables
from keras_capsules.data.layouts._opening import DATA_FILES, class_folders, named, unwrapped

Classes = dict[str, list[tuple[str, Path]]]  # for each split, its classes' names and folders

_SPLIT_LISTS = r"^(train|val|test).*\.txt$"


class Folders(Layout):
    name = "folders"
    options = ("group_column",)

    def claims(self, path: Path, options: Options) -> bool:
        return path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        if not path.is_dir():
            raise ValueError(f"{path} is a file. Give the folder that holds the class folders.")
        root = unwrapped(path)
        classes = _splits_within_classes(root) or _classes(root)
        contents, wanted = Contents({}), {"train", "validation", "test"} - classes.keys()
        listed = list(_side_tables.listed_splits(path, wanted))
        elsewhere = {file for _, _, part, _ in listed for file in part.samples}
        found = _samples_in(classes, elsewhere, contents.notes)
        if options.layout is None:
            _doubts.refuse_false_classes(root, found.get("train", {}))
        for split, folders in classes.items():
            each = [
                (name, found[split][folder]) for name, folder in folders if folder in found[split]
            ]
            if files := [file for _, own in each for file in own]:
                contents.parts[split] = Part(files, [[name] for name, own in each for _ in own])
                example = folders[0][1].relative_to(path).as_posix()
                contents.notes.append(f"Folders for {split}: {example} and those like it.")
        for split, table, part, note in listed:
            _add_listed(contents, split, table, part)
            contents.notes.append(note)
        grouped = _side_tables.add_groups(contents, path, options)
        used = [*(table for _, table, _, _ in listed), *map(Path, elsewhere)]
        _warn_of_the_rest(
            root,
            [f for own in classes.values() for _, f in own] + used,
            bool(grouped or options.layout),
        )
        return contents


def _samples_in(
    classes: Classes, elsewhere: set[str], notes: list[str]
) -> dict[str, dict[Path, list[str]]]:
    """Those in each split's class folders, without masks and those that a table lists."""
    everything = {folder: list(all_files(folder)) for own in classes.values() for _, folder in own}
    files = [file for own in everything.values() for file in own]
    samples, masks = set(chosen := samples_among(files)), set[str]()
    found: dict[str, dict[Path, list[str]]] = {split: {} for split in classes}
    for split, folders in classes.items():
        for name, folder in folders:
            own = [file for file in everything[folder] if file in samples]
            if not own and (split == "train" or everything[folder]):
                raise ValueError(
                    f"The class folder {no_samples(folder, everything[folder])} Add samples, or "
                    "remove the folder."
                )
            if not _masks.is_mask_folder(name):
                masks |= _masks.masks_among(own, str(folder))
            if own := [file for file in own if file not in masks and file not in elsewhere]:
                found[split][folder] = own
    notes += _opening.passed_over(files, chosen, masks)
    return found


def _add_listed(contents: Contents, split: str, table: Path, part: Part) -> None:
    if split in contents.parts:
        raise ValueError(f"{table} and another table are both {split} data. Keep one.")
    known = {class_name(row[0]).casefold() for p in contents.parts.values() for row in p.labels}
    own = {class_name(name).casefold() for row in part.labels for name in row}
    if not own & known:
        raise ValueError(
            f"{table} gives the {split} samples the labels {listing(sorted(own), 4)}, but the "
            f"class folders are {listing(sorted(known), 4)}. Spell them alike, or move the table."
        )
    contents.parts[split] = part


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
            files = list(all_files(root))
            if not (samples := samples_among(files)):
                raise ValueError(no_samples(root, files))
            raise _opening.without_class_folders(root, samples)
        return {"train": [(folder.name, folder) for folder in subfolders(root)]}
    found = {split: class_folders(folder) for split, folder in splits.items()}
    while all(len(f) == 1 and len(subfolders(f[0])) > 1 for f in found.values()):  # train/MRI/...
        found = {split: subfolders(folders[0]) for split, folders in found.items()}
    return {split: [(f.name, f) for f in folders] for split, folders in found.items()}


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


def _warn_of_the_rest(root: Path, used: list[Path], settled: bool) -> None:
    """`used` are the class folders, and the tables and files of splits that have none."""
    tops = {place.parts[len(root.parts)] for place in used if place.is_relative_to(root)}
    if unused := [folder.name for folder in subfolders(root) if folder.name not in tops]:
        warnings.warn(f"Not used, as no split with classes: {listing(unused)}", stacklevel=5)
    beside = [file for file in named(root, f"{DATA_FILES}|{_SPLIT_LISTS}") if file.name not in tops]
    if beside and not settled:
        warnings.warn(
            f"The classes come from the folders in {root}. To use {beside[0].name} instead, give "
            f"its path or name its label column; or to silence this, state {option('layout')} as "
            "folders.",
            stacklevel=5,
        )
