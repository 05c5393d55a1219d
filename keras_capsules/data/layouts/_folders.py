"""Files whose classes are in their paths: in a folder for each class, or in their own names."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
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
from keras_capsules.data._sample_files import (
    all_files,
    holds_samples,
    no_samples,
    refuse_if_mostly_unread,
    samples_among,
    subfolders,
)
from keras_capsules.data.layouts import _file_table, _opening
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
        listed = list(_file_table.listed_splits(path, wanted, options))
        elsewhere = {file for _, _, part, _ in listed for file in part.samples}
        found = _samples_in(classes, elsewhere, contents.notes)
        if options.layout is None:
            refuse_false_classes(root, found.get("train", {}))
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
        grouped = _file_table.add_columns(contents, path, options)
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
            refuse_if_mostly_unread(folder, everything[folder], own)
            if not _opening.is_mask_folder(name):
                masks |= _opening.masks_among(own, str(folder))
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


# Refusing folders that look like classes, but are something else.

_NEARLY_ALL = 0.75
_PATIENT = re.compile(r"(patient|pat|case)[ _-]?(id)?[ _-]?\d+", re.I)
_ASIDES = re.compile(
    r"(.*[ _-])?(example|sample|preview|demo|doc|figure|plot|asset|thumbnail|screenshot|result"
    r"|output|backup|unlabell?ed|unsorted|readme)s?",
    re.I,
)


def refuse_false_classes(root: Path, files: Mapping[Path, Sequence[str]]) -> None:
    """`files` are the samples in each folder that would be a class."""
    if len(files) > 1 and (found := _doubt(files)):
        raise ValueError(
            f"The folders in {root} are {listing([folder.name for folder in files])}, but {found} "
            f"If each of them is a class, state {option('layout')} as folders."
        )


def _doubt(files: Mapping[Path, Sequence[str]]) -> str | None:
    names, total = [folder.name for folder in files], sum(map(len, files.values()))
    if all(is_storage(name) or _opening.is_mask_folder(name) for name in names) and not all(
        "mask" in name.lower() for name in names
    ):
        return (
            "those are places where files are kept. Give the table that holds the labels, or the "
            "folder that holds the class folders."
        )
    inner = {folder: [f.name for f in subfolders(folder) if holds_samples(f)] for folder in files}
    if _are_patients(names, {name for own in inner.values() for name in own}):
        return (
            "those sound like patients. Give a table of file names and labels. If the classes are "
            f"the folders within them, state {option('label_pattern')} as '([^/]+)/[^/]+$'."
        )
    for folder, own in files.items():
        others = [other for other in files if other != folder]
        flat = not any(len(inner[other]) > 1 for other in others)
        nearly_all = len(own) >= _NEARLY_ALL * total and flat
        again = len({other.name for other in others} & set(inner[folder])) > 1 and flat
        if len(inner[folder]) > 1 and (nearly_all or again):
            return (
                f"{folder.name} holds {len(own):,} of the {total:,} samples, in folders of its "
                f"own: {listing(inner[folder], 4)}. If those are the classes, give {folder}."
            )
    for folder in files:
        if _ASIDES.fullmatch(folder.name) and not all(map(_ASIDES.fullmatch, names)):
            return f"{folder.name} does not sound like a class. Move it out of that folder."
        if _opening.is_mask_folder(folder.name) and _are_named_after_others(folder, files):
            return f"{folder.name} seems to hold the others' masks. Move it out of that folder."
    return None


def _are_patients(names: Sequence[str], inner: set[str]) -> bool:
    """As in patient_7, or in 10253/healthy beside many more such numbers."""
    numbers = [int(found[1]) for name in names if (found := re.fullmatch(r"\D{0,3}(\d+)", name))]
    counted = all(name.isdigit() for name in names) and max(numbers) <= len(names)
    numbered = len(numbers) == len(names) and not counted
    return all(map(_PATIENT.fullmatch, names)) or (numbered and 4 <= 2 * len(inner) < len(names))


def _are_named_after_others(folder: Path, files: Mapping[Path, Sequence[str]]) -> bool:
    """`with_mask` beside `without_mask` is a class."""
    others = [other for other in files if other != folder]
    if any("mask" in other.name.lower() for other in others):
        return False
    known = {_opening.bare_name(file) for other in others for file in files[other]}
    return 2 * sum(_opening.bare_name(file) in known for file in files[folder]) > len(files[folder])


# Files whose own names hold their classes.


class FileNames(Layout):
    name = "file-names"
    options = ("label_pattern", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return options.label_pattern is not None and path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        rule = re.compile(options.label_pattern or "")
        if not rule.groups or not path.is_dir():
            raise ValueError(
                f"{option('label_pattern')} needs a folder of files, and brackets around the "
                r"class, as in '^(\w+?)_'."
            )
        everything = list(all_files(path))
        if not (files := samples_among(everything)):
            raise ValueError(no_samples(path, everything))
        masks, contents, missed = _opening.masks_among(files, str(path)), Contents({}), []
        for file in (file for file in files if file not in masks):
            *above, name = Path(file).relative_to(path).parts
            if (found := rule.search(name) or rule.search("/".join([*above, name]))) and found[1]:
                split = next(filter(None, map(split_in_name, above)), "train")
                part = contents.parts.setdefault(split, Part([], []))
                part.samples.append(file)
                part.labels.append([found[1]])
            else:
                missed.append(name)
        if missed:
            raise ValueError(
                f"{option('label_pattern')} finds no class in {listing(missed, 3)}. Correct the "
                "pattern, or move those files away."
            )
        first = next(iter(contents.parts.values()))
        example = f"{first.labels[0][0]!r} in {os.path.relpath(first.samples[0], path)}"
        contents.notes.append(f"The classes come from the files' names, as {example}.")
        contents.notes += _opening.passed_over(everything, files, masks)
        _file_table.add_columns(contents, path, options)
        return contents
