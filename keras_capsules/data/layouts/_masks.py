"""Telling masks from the images that they belong to."""

import os
import re
from collections.abc import Sequence

from keras_capsules.data._name_parts import stem_of

_WORD = (
    "(?:mask|seg|segmentation|segmented|gt|ground[ _-]?truth|label|map|trimap|anno|annotation"
    "|outline|contour|roi)s?"
)
_HINT = re.compile(_WORD, re.I)
_MASK = re.compile(rf"^{_WORD}(?![a-z])|(?<![a-z]){_WORD}(?:[ _-]?\d\d?)?$", re.I)
_IMAGE = re.compile(r"(?<![a-z])(?:image|img|orig|original|raw|sat)$|^(?:image|img)(?![a-z])", re.I)
_FOLDER = re.compile(rf"(?:.*[ _-])?{_WORD}", re.I)


def is_mask_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def bare_name(file: str) -> str:
    """What an image's name and its mask's have in common."""
    stem = stem_of(os.path.basename(file))
    return _IMAGE.sub("", _MASK.sub("", stem).strip(" _.-")).strip(" _.-").casefold()


def masks_among(files: Sequence[str], folder: str) -> set[str]:
    """Those that are named after another file in or below `folder`, and marked as a mask by their
    own name or by their folder's. In a folder called `masks`, any name will do."""
    start = 0 if folder == os.curdir else len(os.path.join(folder, ""))
    if not (hinted := [file for file in files if _HINT.search(file, start)]):
        return set()
    marked, sure = set(), set()
    for file in hinted:
        *above, name = file[start:].split(os.sep)
        if _MASK.search(stem_of(name)) or any(map(is_mask_folder, above)):
            marked.add(file)
        if "masks" in map(str.lower, above):
            sure.add(file)
    images = {bare_name(file) for file in files if file not in marked}
    return {file for file in marked if images and (file in sure or bare_name(file) in images)}
