"""The names that people give to files, splits, folders and classes, and names in messages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

PICTURES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".jp2", ".j2k", ".jpx", ".avif"),
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz"),
)
FAMILIES = (PICTURES, (".npy",), (".wav",), (".mat",), (".csv", ".tsv", ".txt"))
"""The suffixes of samples. Beside files of an earlier family, those of a later one are notes."""
SUFFIXES = tuple(suffix for family in FAMILIES for suffix in family)
MEDIA = (*PICTURES, ".npy", ".wav")
"""Those of files that are hardly ever anything but samples."""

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
# Those that say most come first. The last ones may as well head a column of classes.
_GROUP_WORDS = (
    *("patient", "pat", "pid", "participant", "donor", "subject", "subj", "person", "speaker"),
    *("writer", "user", "animal", "case", "study", "exam", "slide", "specimen", "lesion"),
    *("series", "video", "recording", "session", "group"),
)
_GROUP_HEADING = re.compile(
    f"({'|'.join(_GROUP_WORDS)})s?((?:instance)?(?:u?id|idx|no|nr|num|number|code|name|key)s?)?"
)


def is_stray(name: str) -> bool:
    """Whether a file or folder was left by an operating system or a tool."""
    litter = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
    return name.startswith((".", "~$")) or name.lower() in litter


def stem_of(name: str) -> str:
    file = name.rpartition("/")[2]
    return re.sub(r"(\.nii)?\.[A-Za-z]\w{1,4}$", "", file)


def words(name: str) -> list[str]:
    """`TrainImages_2` is train, images and 2."""
    return [word.lower() for word in re.findall(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def splits_in_name(name: str) -> list[str]:
    if rare := _RARER_SPLITS.get("".join(words(name))):
        return [rare]
    return [SPLIT_NAMES[m[1]] for word in words(name) if (m := _SPLIT_WORD.fullmatch(word))]


def split_in_name(name: str) -> str | None:
    """The split that the last such word in a file name, a key or a cell stands for."""
    return next(reversed(splits_in_name(name)), None)


def is_storage(name: str) -> bool:
    """Whether a folder's name, such as `images_part_2`, says how files are kept and not what."""
    found = words(name)
    kinds = [bool(_STORAGE.fullmatch(word)) for word in found if not word.isdigit()]
    return bool(kinds) and kinds[-1] and (all(kinds) or found[-1].isdigit())


def _as_group_heading(name: str) -> re.Match[str] | None:
    return _GROUP_HEADING.fullmatch("".join(w for w in words(name) if not split_in_name(w)))


def group_rank(name: str) -> int | None:
    """For the name of a column or an array of groups, a number that is lowest for patients."""
    return (found := _as_group_heading(name)) and _GROUP_WORDS.index(found[1])


def is_surely_group(name: str) -> bool:
    """As `patient` and `lesion_id` are, whereas `lesion` may be a class."""
    found = _as_group_heading(name)
    if found is None or found[1] in ("animal", "group"):
        return False
    return found[2] not in (None, "name", "code") or found[1] in _GROUP_WORDS[:5]


def class_name(label: object) -> str:
    """One spelling for each class: 3, 3.0 and "3" are the same, and so are Unicode's forms."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFC", text).strip().replace("\N{MINUS SIGN}", "-")
    spelled_out = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][-+]\d\d)", text)
    return str(int(float(text))) if spelled_out and float(text).is_integer() else text


def loosely(name: str) -> str:
    """The same for names that differ only in letter case, width, spaces or a full stop."""
    plain = name if name.isascii() else unicodedata.normalize("NFKC", name)
    return " ".join(plain.casefold().split()).removesuffix(".") or name


def sorted_names(names: Iterable[str]) -> list[str]:
    """Numbers by value, and otherwise by code point."""
    unique = sorted(set(names))
    return sorted(unique, key=int) if all(re.fullmatch(r"-?\d+", n) for n in unique) else unique


def listing(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def option(name: str) -> str:
    """An argument of `load`, for those who use the commands and those who do not."""
    return f"--{name.replace('_', '-')} (in Python, `{name}`)"
