"""The names that people give to files, splits, folders and classes, and helpers for messages."""

import inspect
import re
import traceback
import unicodedata
import warnings
from collections.abc import Iterable, Sequence

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".jp2", ".j2k", ".jpx", ".avif"),
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz"),
)
# Beside files of an earlier family, those of a later one are notes and not samples.
SUFFIX_FAMILIES = (IMAGE_SUFFIXES, (".npy",), (".wav",), (".mat",), (".csv", ".tsv", ".txt"))
SUFFIXES = tuple(suffix for family in SUFFIX_FAMILIES for suffix in family)
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".wav")  # such files are nearly always samples

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_RARER_SPLITS = {"publictest": "validation", "validate": "validation", "privatetest": "test"}
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_NAMES)})(set|data|dataset|images|imgs)?")
_STORAGE = re.compile(
    "(image|img|picture|pic|photo|file|scan|part|batch|shard|chunk|vol|volume|fold|folder|set"
    "|dataset|input|mask|label|annotation|jpeg|jpg|png|dicom|jpegimage)s?|data"
)
# The clearest words come first. The last ones may as well head a column of classes.
_GROUP_WORDS = (
    *("patient", "pat", "pid", "participant", "donor", "subject", "subj", "person", "speaker"),
    *("writer", "user", "animal", "case", "study", "exam", "slide", "specimen", "lesion"),
    *("series", "video", "recording", "session", "group"),
)
_GROUP_HEADING = re.compile(
    f"({'|'.join(_GROUP_WORDS)})s?((?:instance)?(?:u?id|idx|no|nr|num|number|code|name|key)s?)?"
)


def is_junk(name: str) -> bool:
    """Return whether a file or folder was left by an operating system or a tool."""
    junk = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
    return name.startswith((".", "~$")) or name.lower() in junk


def stem_of(name: str) -> str:
    return re.sub(r"(\.nii)?\.[A-Za-z]\w{1,4}$", "", name.rpartition("/")[2])


def words(name: str) -> list[str]:
    """Return a name's words in lower case. `TrainImages_2` gives train, images and 2."""
    return [word.lower() for word in re.findall(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def words_without_splits(name: str) -> list[str]:
    return [word for word in words(name) if not split_in_name(word)]


def splits_in_name(name: str) -> list[str]:
    if rare := _RARER_SPLITS.get("".join(words(name))):
        return [rare]
    return [SPLIT_NAMES[m[1]] for word in words(name) if (m := _SPLIT_WORD.fullmatch(word))]


def split_in_name(name: str) -> str | None:
    """Return the last split that a file name, a key or a cell mentions."""
    return next(reversed(splits_in_name(name)), None)


def is_storage(name: str) -> bool:
    """Return whether a folder's name, such as `images_part_2`, only says how files are kept."""
    parts = words(name)
    matches = [bool(_STORAGE.fullmatch(word)) for word in parts if not word.isdigit()]
    return bool(matches) and matches[-1] and (all(matches) or parts[-1].isdigit())


def group_rank(heading: str) -> int | None:
    """Return a number that is lowest for patients, or None if the heading suggests no groups."""
    match = _GROUP_HEADING.fullmatch("".join(words_without_splits(heading)))
    return match and _GROUP_WORDS.index(match[1])


def is_group_heading(heading: str) -> bool:
    """Return whether a heading surely names groups. `lesion_id` does, and `lesion` does not."""
    match = _GROUP_HEADING.fullmatch("".join(words_without_splits(heading)))
    if match is None or match[1] in ("animal", "group"):
        return False
    return match[2] not in (None, "name", "code") or match[1] in _GROUP_WORDS[:5]


def class_name(label: object) -> str:
    """Return one spelling for a class: 3, 3.0 and "3" are the same, and so are Unicode's forms."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFC", text).strip().replace("\N{MINUS SIGN}", "-")
    is_float = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][-+]\d\d)", text)
    return str(int(float(text))) if is_float and float(text).is_integer() else text


def normalize_name(name: str) -> str:
    """Return a key that ignores letter case, character width, spaces and a final full stop."""
    plain = name if name.isascii() else unicodedata.normalize("NFKC", name)
    return " ".join(plain.casefold().split()).removesuffix(".") or name


def sorted_names(names: Iterable[str]) -> list[str]:
    """Return the distinct names, by value if all are numbers, and otherwise by code point."""
    unique = sorted(set(names))
    return sorted(unique, key=int) if all(re.fullmatch(r"-?\d+", n) for n in unique) else unique


def extract_from_paths(paths: Sequence[str], pattern: str, argument: str, what: str) -> list[str]:
    """Return what the pattern's first bracket matches in each file's name, or else in its path."""
    rule = re.compile(pattern)
    matches = (rule.search(path.rpartition("/")[2]) or rule.search(path) for path in paths)
    texts = [match[min(rule.groups, 1)] if match else "" for match in matches]
    if missed := [path for path, text in zip(paths, texts, strict=True) if not text]:
        raise ValueError(
            f"{option(argument)} finds no {what} in {listing(missed, 3)}. Correct the pattern, or "
            "rename or remove those files."
        )
    return texts


def listing(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def option(name: str) -> str:
    """Name an argument of `load` both as a command's option and as Python spells it."""
    return f"--{name.replace('_', '-')} (in Python, `{name}`)"


def warn(message: str) -> None:
    """Issue a warning that points to the line of the user's program that called this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    ours = ("keras_capsules", "contextlib")
    levels = (level for level, module in enumerate(modules, 1) if module not in ours)
    warnings.warn(message, stacklevel=next(levels, 1))
