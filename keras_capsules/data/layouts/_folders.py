"""Files whose classes are in their paths: in a folder for each class, or in their own names."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from keras_capsules.data import _paths
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import (
    SPLIT_NAMES,
    class_name,
    extract_from_paths,
    is_storage,
    listing,
    option,
    split_in_name,
    stem_of,
    warn,
    words_without_splits,
)
from keras_capsules.data._paths import class_folders, subfolders
from keras_capsules.data.layouts import _tables

ClassFolders = dict[str, dict[Path, str]]  # for each split, its folders and their classes


class Folders(Layout):
    name = "folders"
    options = ("group_column",)

    def claims(self, path: Path, options: Options) -> bool:
        return path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        if not path.is_dir():
            raise ValueError(f"{path} is a file. Give the folder that holds the class folders.")
        root = _paths.data_root(path)
        classes = _splits_within_classes(root) or _classes_within_splits(root)
        missing = {"train", "validation", "test"} - classes.keys()
        listed = list(_tables.listed_splits(path, missing, options))
        listed_files = {file for _, _, part, _ in listed for file in part.samples}
        samples, notes = _samples_by_folder(classes, listed_files)
        if options.layout is None:
            train = {folder: samples[folder] for folder in classes.get("train", ())}
            _refuse_false_classes(root, {folder: files for folder, files in train.items() if files})
        contents = Contents({}, notes=notes)
        for split, folders in classes.items():
            if files := [file for folder in folders for file in samples[folder]]:
                labels = [[name] for folder, name in folders.items() for _ in samples[folder]]
                contents.parts[split] = Part(files, labels)
                example = next(iter(folders)).relative_to(path).as_posix()
                contents.notes.append(f"Folders for {split}: {example} and those like it.")
        for split, table, part, note in listed:
            _add_listed_split(contents, split, table, part)
            contents.notes.append(note)
        has_groups = _tables.add_table_columns(contents, path, options)
        used = [*samples, *(table for _, table, _, _ in listed), *map(Path, listed_files)]
        _warn_of_unused(root, used, warn_of_tables=not (has_groups or options.layout))
        return contents


class FileNames(Layout):
    name = "file-names"
    options = ("label_pattern", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return options.label_pattern is not None and path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        if not re.compile(pattern := options.label_pattern or "").groups or not path.is_dir():
            raise ValueError(
                f"{option('label_pattern')} needs a folder of files, and brackets around the "
                r"class, as in '^(\w+?)_'."
            )
        files = list(_paths.all_files(path))
        masks = _masks_among(samples := _paths.require_samples(path, files), str(path))
        names = {f: Path(f).relative_to(path).as_posix() for f in samples if f not in masks}
        labels = extract_from_paths(list(names.values()), pattern, "label_pattern", "class")
        example = f"{labels[0]!r} in {next(iter(names.values()))}"
        note = f"The classes come from the files' names, as {example}."
        contents = Contents({}, notes=[note, *_notes_on_skipped(files, samples, masks)])
        for (file, name), label in zip(names.items(), labels, strict=True):
            split = next(filter(None, map(split_in_name, name.split("/")[:-1])), "train")
            part = contents.parts.setdefault(split, Part([], []))
            part.samples.append(file)
            part.labels.append([label])
        _tables.add_table_columns(contents, path, options)
        return contents


def _splits_within_classes(root: Path) -> ClassFolders:
    """Return folders such as cats/train and cats/test, if all are like that."""
    classes: ClassFolders = {}
    for folder in subfolders(root):
        splits = {SPLIT_NAMES.get(f.name.lower(), ""): f for f in subfolders(folder)}
        if "" in splits or "train" not in splits or len(splits) < 2 or split_in_name(folder.name):
            return {}
        for split, inner in splits.items():
            classes.setdefault(split, {})[inner] = folder.name
    return classes


def _classes_within_splits(root: Path) -> ClassFolders:
    """Return folders such as train/cats, or without splits, those in `root` itself."""
    if splits := _split_folders(root):
        folders = {split: class_folders(folder) for split, folder in splits.items()}
        while all(len(f) == 1 and len(subfolders(f[0])) > 1 for f in folders.values()):
            folders = {split: subfolders(f[0]) for split, f in folders.items()}  # train/MRI/cats
        return {split: {f: f.name for f in inner} for split, inner in folders.items()}
    names = [folder.name for folder in subfolders(root)]
    # These would be like train_images and test_images, whose labels are somewhere else.
    if all(split_in_name(n) and all(map(is_storage, words_without_splits(n))) for n in names):
        samples = _paths.require_samples(root, list(_paths.all_files(root)))
        raise _paths.no_class_folders_error(root, samples)
    return {"train": {folder: folder.name for folder in subfolders(root)}}


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the splits that hold classes. A folder of trains among other vehicles is no split."""

    def classes_in(*folders: Path) -> set[str]:
        return {inner.name.casefold() for folder in folders for inner in class_folders(folder)}

    exact: dict[str, list[Path]] = {}
    loose: dict[str, list[Path]] = {}
    for folder in subfolders(root):
        if (split := split_in_name(folder.name)) and class_folders(folder):
            matches = exact if folder.name.lower() in SPLIT_NAMES else loose
            matches.setdefault(split, []).append(folder)
    # A name like `seg_test` counts only if the folder has some of the training classes.
    known = classes_in(*(loose | exact).get("train", []))
    loose = {split: [f for f in loose[split] if known & classes_in(f)] for split in loose}
    splits = {split: folders for split, folders in (loose | exact).items() if folders}
    if not exact and len(splits) < 2 and not all(split_in_name(f.name) for f in subfolders(root)):
        return {}
    for split, (first, *others) in splits.items():
        if others:
            raise ValueError(f"{first} and {others[0]} both name the {split} split. Keep one.")
    return {split: folders[0] for split, folders in splits.items()}


def _samples_by_folder(
    classes: ClassFolders, listed: set[str]
) -> tuple[dict[Path, list[str]], list[str]]:
    """Return the samples, without masks and the `listed` files, and notes on the other files."""
    files = {f: list(_paths.all_files(f)) for folders in classes.values() for f in folders}
    all_files = [file for inner in files.values() for file in inner]
    all_samples, masks, by_folder = set(_paths.samples_among(all_files)), set[str](), {}
    for split, folders in classes.items():
        for folder, name in folders.items():
            samples = [file for file in files[folder] if file in all_samples]
            if not samples and (split == "train" or files[folder]):
                reason = _paths.explain_no_samples(folder, files[folder])
                raise ValueError(f"The class folder {reason} Add samples, or remove the folder.")
            _paths.refuse_if_mostly_unread(folder, files[folder], samples)
            if not _MASK_FOLDER.fullmatch(name):
                masks |= _masks_among(samples, str(folder))
            by_folder[folder] = [f for f in samples if f not in masks and f not in listed]
    return by_folder, list(_notes_on_skipped(all_files, all_samples, masks))


def _notes_on_skipped(
    files: Sequence[str], samples: Collection[str], masks: Collection[str]
) -> Iterator[str]:
    if masks:
        example = os.path.basename(min(masks))
        yield f"{len(masks):,} mask(s) of other images, such as {example}, are passed over."
    if others := sorted(set(files).difference(samples)):
        yield f"Not read as samples: {_paths.describe_files(others)}."


def _add_listed_split(contents: Contents, split: str, table: Path, part: Part) -> None:
    if split in contents.parts:
        raise ValueError(f"{table} and another table are both {split} data. Keep one.")
    known = {class_name(row[0]).casefold() for p in contents.parts.values() for row in p.labels}
    labels = {class_name(name).casefold() for row in part.labels for name in row}
    if not labels & known:
        raise ValueError(
            f"{table} gives the {split} samples the labels {listing(sorted(labels), 4)}, but the "
            f"class folders are {listing(sorted(known), 4)}. Spell them alike, or move the table."
        )
    contents.parts[split] = part


def _warn_of_unused(root: Path, used: list[Path], warn_of_tables: bool) -> None:
    """Name the folders and data files in `root` that hold none of the `used` paths."""
    tops = {path.parts[len(root.parts)] for path in used if path.is_relative_to(root)}
    if unused := [folder.name for folder in subfolders(root) if folder.name not in tops]:
        warn(f"Not used, as no split with classes: {listing(unused)}")
    files = _paths.matching_files(root, rf"{_paths.DATA_FILES}|^(train|val|test).*\.txt$")
    if warn_of_tables and (unused := [file.name for file in files if file.name not in tops]):
        warn(
            f"The classes come from the folders in {root}. To use {unused[0]} instead, give its "
            f"path or name its label column; or to silence this, state {option('layout')} as "
            "folders."
        )


# Telling masks from the images that they belong to.

_MASK_WORD = (
    "(?:mask|seg|segmentation|segmented|gt|ground[ _-]?truth|label|map|trimap|anno|annotation"
    "|outline|contour|roi)s?"
)
_MASK_HINT = re.compile(_MASK_WORD, re.I)
_MASK_FOLDER = re.compile(rf"(?:.*[ _-])?{_MASK_WORD}", re.I)
_MASK = re.compile(rf"^{_MASK_WORD}(?![a-z])|(?<![a-z]){_MASK_WORD}(?:[ _-]?\d\d?)?$", re.I)
_IMAGE = re.compile(r"(?<![a-z])(?:image|img|orig|original|raw|sat)$|^(?:image|img)(?![a-z])", re.I)


def _bare_name(file: str) -> str:
    """Return what an image's name and its mask's have in common."""
    stem = stem_of(os.path.basename(file))
    return _IMAGE.sub("", _MASK.sub("", stem).strip(" _.-")).strip(" _.-").casefold()


def _masks_among(files: Sequence[str], folder: str) -> set[str]:
    """Return the files that are named after another, and whose path in `folder` marks a mask.

    In a folder called `masks`, any name will do.
    """
    start = 0 if folder == os.curdir else len(os.path.join(folder, ""))
    marked, certain = set(), set()
    for file in (file for file in files if _MASK_HINT.search(file, start)):
        *above, name = file[start:].split(os.sep)
        if _MASK.search(stem_of(name)) or any(map(_MASK_FOLDER.fullmatch, above)):
            marked.add(file)
        if "masks" in map(str.lower, above):
            certain.add(file)
    images = {_bare_name(file) for file in files if file not in marked} if marked else set()
    return {file for file in marked if images and (file in certain or _bare_name(file) in images)}


# Refusing folders that look like classes, but are something else.

_NEARLY_ALL = 0.75
_PATIENT = re.compile(r"(patient|pat|case)[ _-]?(id)?[ _-]?\d+", re.I)
_NO_CLASS = re.compile(
    r"(.*[ _-])?(example|sample|preview|demo|doc|figure|plot|asset|thumbnail|screenshot|result"
    r"|output|backup|unlabell?ed|unsorted|readme)s?",
    re.I,
)


def _refuse_false_classes(root: Path, samples: Mapping[Path, Sequence[str]]) -> None:
    if len(samples) > 1 and (reason := _why_not_classes(samples)):
        raise ValueError(
            f"The folders in {root} are {listing([folder.name for folder in samples])}, but "
            f"{reason} If each of them is a class, state {option('layout')} as folders."
        )


def _why_not_classes(samples: Mapping[Path, Sequence[str]]) -> str | None:
    names, total = [folder.name for folder in samples], sum(map(len, samples.values()))
    are_storage = all(is_storage(name) or _MASK_FOLDER.fullmatch(name) for name in names)
    if are_storage and not all("mask" in name.lower() for name in names):
        return (
            "those are places where files are kept. Give the table that holds the labels, or the "
            "folder that holds the class folders."
        )
    inner = {f: [x.name for x in subfolders(f) if _paths.holds_samples(x)] for f in samples}
    if _are_patients(names, set().union(*inner.values())):
        return (
            "those sound like patients. Give a table of file names and labels. If the classes are "
            f"the folders within them, state {option('label_pattern')} as '([^/]+)/[^/]+$'."
        )
    if len(nested := [folder for folder in samples if len(inner[folder]) > 1]) == 1:
        folder, count = nested[0], len(samples[nested[0]])
        if count >= _NEARLY_ALL * total or len(set(inner[folder]) & {*names} - {folder.name}) > 1:
            return (
                f"{folder.name} holds {count:,} of the {total:,} samples, in folders of its own: "
                f"{listing(inner[folder], 4)}. If those are the classes, give {folder}."
            )
    for folder in samples:
        if _NO_CLASS.fullmatch(folder.name) and not all(map(_NO_CLASS.fullmatch, names)):
            return f"{folder.name} does not sound like a class. Move it out of that folder."
        if _MASK_FOLDER.fullmatch(folder.name) and _holds_masks_of_others(folder, samples):
            return f"{folder.name} seems to hold the others' masks. Move it out of that folder."
    return None


def _are_patients(names: Sequence[str], inner_names: set[str]) -> bool:
    """Recognise names like patient_7, or like 10253/healthy beside many more such numbers."""
    numbers = [int(match[1]) for name in names if (match := re.fullmatch(r"\D{0,3}(\d+)", name))]
    are_class_numbers = all(map(str.isdigit, names)) and max(numbers) <= len(names)
    are_ids = len(numbers) == len(names) and not are_class_numbers
    share_classes = 4 <= 2 * len(inner_names) < len(names)
    return all(map(_PATIENT.fullmatch, names)) or (are_ids and share_classes)


def _holds_masks_of_others(folder: Path, samples: Mapping[Path, Sequence[str]]) -> bool:
    others = [other for other in samples if other != folder]
    if any("mask" in other.name.lower() for other in others):  # with_mask beside without_mask
        return False
    images = {_bare_name(file) for other in others for file in samples[other]}
    return 2 * sum(_bare_name(file) in images for file in samples[folder]) > len(samples[folder])
