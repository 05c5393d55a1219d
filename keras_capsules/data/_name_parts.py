"""The parts of files' paths that may name a patient. Each way gives a key for each file, or ""."""

import collections
import re
from collections.abc import Iterator, Sequence

from keras_capsules.data._names import split_in_name

_DEEPEST = 4  # folders or numbers
_GAPS = 1.25  # a counter's range, as a multiple of the numbers that occur

_BATCH = re.compile(r"(.*[ _-])?(images|part|batch|shard|chunk)[ _-]?\d*", re.I)
_CALLED = re.compile(
    r"(?<![a-z])(patient|pat|pt|pid|participant|donor|subject|subj|sub|person|case|lesion|slide)"
    r"[ _-]?(?:id)?[ _-]?\d+|(?-i:(?<![A-Za-z\d])P\d{1,4}(?!\d))",
    re.I,
)
_WITHIN_ONE = re.compile(r"(slice|frame|tile|patch|crop|view|aug|rot|visit|scan|seg)\d*", re.I)
_VARIANT = re.compile(
    r"left|right|front|back|side|cc|mlo|flair|aug(mented)?|flip(ped)?|rot(ated)?|copy", re.I
)
_COUNTED = re.compile(r"[\W_]*([^\W\d_]\D*?)[\W_]*(\d{1,9})\)?")
_CAMERA = re.compile(r"img\w?|image|dsc\w?|dji|gopr|pxl|p|pict?|photo|scan|screenshot", re.I)
_DATE = r"(?<!\d)(19|20)\d\d[-_.]?(0[1-9]|1[0-2])[-_.]?([0-2]\d|3[01])"
_MOMENT = re.compile(_DATE + r"\D{0,4}\d\d?[-_.:]?\d\d[-_.:]?\d\d\d*")
_DAY = re.compile(_DATE + r"(?!\d)")
_WORD = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[^\W_]+", re.I)
_HASH = re.compile(r"[\da-f]{8,}|[\w-]{16,}", re.I)
_PIECE = re.compile(r"\D*\d+|\D+")


def stem_of(name: str) -> str:
    file = name.rpartition("/")[2]
    return re.sub(r"(\.nii)?\.[A-Za-z]\w{1,4}$", "", file)


def by_folder(names: Sequence[str], classes: Sequence[str]) -> Iterator[list[str]]:
    """For each level, from the top. The folders of splits, classes and batches do not count."""
    own = {name.casefold() for name in classes}
    levels = {}
    for folder in {name.rpartition("/")[0] for name in names}:
        kept = [f for f in folder.split("/") if f and not (split_in_name(f) or _BATCH.fullmatch(f))]
        first = next((k for k, name in enumerate(kept) if name.casefold() in own), len(kept))
        levels[folder] = kept[:first] + kept[first + 1 :]
    for level in range(min(max(map(len, levels.values())), _DEEPEST)):
        keys = {folder: "".join(kept[level : level + 1]) for folder, kept in levels.items()}
        yield _told_apart([keys[name.rpartition("/")[0]] for name in names], names)


def _told_apart(keys: list[str], names: Sequence[str]) -> list[str]:
    """`fist/3` and `wave/3` are one person. They are two objects if the files in them say so, as
    `cup3-1.png` and `cow3-1.png` do."""
    if not all(key.isdigit() for key in set(keys)):
        return keys
    starts = [re.match(r"([^\W\d_]+\d+(?=[-_ ]))?", stem_of(name))[0] for name in names]  # type: ignore[index]
    folders = [name.rpartition("/")[0] for name in names]
    pairs = set(zip(folders, starts, strict=True))
    return starts if all(starts) and len(pairs) == len(set(starts)) == len(set(folders)) else keys


def is_called_patient(name: str) -> bool:
    return bool(
        (found := _CALLED.fullmatch(name)) and (found[1] or "p").lower().startswith(("pat", "case"))
    )


def by_word(names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """A number that is called a patient's or the like, wherever it stands in the file's name."""
    own = {name.casefold() for name in classes}
    found = (_CALLED.search(name.rpartition("/")[2]) for name in names)
    return [m[0] if m and (m[1] or m[0]).casefold() not in own else "" for m in found]


def by_number(stems: Sequence[str]) -> Iterator[list[str]]:
    """The first number of each name, then the first two, and so on.

    Something must follow it, as the last number is a counter. A name may also begin with a serial
    number or a slice's number, so the same is tried without its first word.
    """
    stems = [_MOMENT.sub("-date-", stem) for stem in stems]
    if sum(bool(_DAY.search(stem)) for stem in stems) > 0.9 * len(stems):
        stems = [_DAY.sub("-date-", stem) for stem in stems]
    words = [_WORD.findall(stem) or [""] for stem in stems]
    coded = _are_codes([own[0] for own in words])
    counted = 2 * sum(bool(_WITHIN_ONE.fullmatch(own[0])) for own in words) > len(words)
    for skip in (True, False) if counted else (False, True):
        pieces = [_pieces(own, coded, skip) for own in words]
        for count in range(1, _DEEPEST):
            found = [_key(own, count, coded and not skip) for own in pieces]
            known = {key for key, followed in found if followed or (skip and counted)} - {""}
            if not known:
                break
            yield [key if key in known else "" for key, _ in found]  # `57` belongs to `57 (2)`


def by_name(stems: Sequence[str], labels: Sequence[int]) -> list[str]:
    """What stands before a counter, as in `anna_3`, if the counter runs nearly without gaps. The
    numbers of a search's or a catalogue's results, as in `tabby_000631`, do not."""
    found = [_COUNTED.fullmatch(stem) for stem in stems]
    keys = [m[1] if m and not _CAMERA.fullmatch(m[1]) else "" for m in found]
    counters = collections.defaultdict(set)
    for key, label, match in zip(keys, labels, found, strict=True):
        if key and match:
            counters[key, label].add(int(match[2]))
    gapless = [x for x in counters.values() if max(x) - min(x) < _GAPS * len(x) and len(x) > 1]
    return keys if 2 * sum(map(len, gapless)) > len(stems) else [""] * len(stems)


def _are_codes(firsts: Sequence[str]) -> bool:
    """Whether names begin like `3f9a1c` or `QXRT`, in which no part has a meaning of its own."""
    counts = collections.Counter(firsts)
    if all(word.isupper() for word in counts) and len(set(map(len, counts))) == 1:
        return all(word.isalpha() for word in counts)
    shapes = collections.Counter(re.sub(r"\d+", "0", re.sub(r"\D+", "a", w)) for w in firsts)
    hexadecimal = all(re.fullmatch(r"[\da-fA-F]+", word) for word in counts)
    return sum(200 * count > len(firsts) for count in shapes.values()) > (2 if hexadecimal else 4)


def _pieces(words: list[str], coded: bool, skip: bool) -> list[str]:
    """`P12slice3` has two."""
    first = words[:1] if coded or skip else _PIECE.findall(words[0])
    rest = [
        p for word in words[1:] for p in ([word] if _HASH.fullmatch(word) else _PIECE.findall(word))
    ]
    if skip and _WITHIN_ONE.fullmatch(words[0]) and words[0].isalpha():
        return rest[1:]
    return first[skip:] + rest


def _key(pieces: list[str], count: int, coded: bool) -> tuple[str, bool]:
    """The first numbers, and whether anything else in the name varies."""
    numbers = [k for k, piece in enumerate(pieces) if piece[-1].isdigit() or (coded and not k)]
    if len(numbers) < count:
        return "", False
    followed = numbers[count - 1] < len(pieces) - 1 or any(map(_VARIANT.fullmatch, pieces))
    return "_".join(pieces[k] for k in numbers[:count]), followed
