"""Refusing folders that look like classes, but are something else."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_capsules.data._name_parts import is_called_patient
from keras_capsules.data._names import is_storage, listing, option
from keras_capsules.data._sample_files import holds_samples, subfolders
from keras_capsules.data.layouts import _masks

_NEARLY_ALL = 0.75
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
    if all(is_storage(name) or _masks.is_mask_folder(name) for name in names) and not all(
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
        if _masks.is_mask_folder(folder.name) and _are_named_after_others(folder, files):
            return f"{folder.name} seems to hold the others' masks. Move it out of that folder."
    return None


def _are_patients(names: Sequence[str], inner: set[str]) -> bool:
    """As in patient_7, or in 10253/healthy beside many more such numbers."""
    numbers = [int(found[1]) for name in names if (found := re.fullmatch(r"\D{0,3}(\d+)", name))]
    counted = all(name.isdigit() for name in names) and max(numbers) <= len(names)
    numbered = len(numbers) == len(names) and not counted
    return all(map(is_called_patient, names)) or (numbered and 4 <= 2 * len(inner) < len(names))


def _are_named_after_others(folder: Path, files: Mapping[Path, Sequence[str]]) -> bool:
    """`with_mask` beside `without_mask` is a class."""
    others = [other for other in files if other != folder]
    if any("mask" in other.name.lower() for other in others):
        return False
    known = {_masks.bare_name(file) for other in others for file in files[other]}
    return 2 * sum(_masks.bare_name(file) in known for file in files[folder]) > len(files[folder])
