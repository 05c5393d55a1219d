"""Finding the patient, lesion or object that each sample shows."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_capsules.data import _name_parts, _splitting
from keras_capsules.data._contract import Contents
from keras_capsules.data._names import is_surely_group, listing, loosely, option
from keras_capsules.data.formats import Header

_HANDFUL = 5
_COMMON = 0.2  # of the files, which share their part of the name with another
_NOBODY = re.compile(r"|anon\w*?(?<!\d)|unknown|none|null|n/?a|patient|0+|[\W_]+", re.I)
_OPTIONS = "--group-pattern, --group-column"


class _Found(NamedTuple):
    origin: str
    keys: np.ndarray


class _Samples:
    """What a grouping is judged by."""

    def __init__(self, names: Sequence[str], labels: np.ndarray) -> None:
        self.names, self.strata = list(names), _splitting.strata_of(labels)

    def filled(self, keys: Sequence[object]) -> np.ndarray:
        """A sample without a key is a group of its own. Letter case does not matter."""
        spelled: dict[str, str] = {}
        texts = (str(key) or name for key, name in zip(keys, self.names, strict=True))
        return np.array([spelled.setdefault(loosely(text), text) for text in texts])

    def are_enough(self, keys: np.ndarray) -> bool:
        """More than a handful, and more than a class's own name or its few sources would give."""
        numbers = np.unique(keys, return_inverse=True)[1]
        count = numbers.max() + 1
        of_class = np.bincount(np.unique(self.strata.astype("int64") * count + numbers) // count)
        usual = np.median(of_class[of_class > 0])
        return bool(count > _HANDFUL and usual >= (2 if count > 2 * _HANDFUL else 3))

    def first_enough(self, ways: Iterable[Sequence[str]]) -> np.ndarray | None:
        for way in ways:
            sizes = collections.Counter(filter(None, way))
            several = sum(size > 1 for size in sizes.values())
            nearly_all = 2 * sizes.total() > len(way)
            enough = several > _HANDFUL or (several and nearly_all)
            if enough and self.are_enough(keys := self.filled(way)):
                return keys
        return None


def find(
    contents: Contents,
    names: Sequence[str],
    labels: np.ndarray,
    headers: Sequence[Header | None],
    *,
    column: str | None,
    pattern: str | None,
) -> tuple[np.ndarray | None, str]:
    """Each sample's group, and a sentence that says what was taken. Arrays have no `headers`."""
    samples, given = _Samples(names, labels), _given(contents)
    if pattern not in (None, "none"):
        found = [_Found("--group-pattern", _by_pattern(samples, str(pattern), bool(headers)))]
    elif given is not None and not contents.group_heading:
        keys = samples.filled(given.tolist()) if given.dtype.kind == "U" else given
        found = [_Found("--group-column" if column else "the layout", keys)]
    else:
        found = _by_default(samples, contents, given, headers)
    if not found:
        return None, f"No groups, such as patients, were found ({_OPTIONS})."
    groups = found[0].keys
    for other in found[1:]:
        groups = _merged(groups, other.keys)
    origin, count = " and ".join(one.origin for one in found), len(np.unique(groups))
    if {column, pattern} <= {None, "none"} and (column or pattern):
        return None, f"Groups are turned off, although there seem to be {count:,} in {origin}."
    return groups, (
        f"Each of {count:,} groups stays in one split. They come from {origin}, as in "
        f"{_examples(groups, samples.names)} ({_OPTIONS})."
    )


def _given(contents: Contents) -> np.ndarray | None:
    parts = contents.parts.values()
    if all(part.groups is None for part in parts):
        return None
    each = ([""] * len(part.labels) if part.groups is None else part.groups for part in parts)
    return np.concatenate([np.asarray(groups) for groups in each])


def _by_pattern(samples: _Samples, pattern: str, has_files: bool) -> np.ndarray:
    if not has_files:
        raise ValueError(
            f"{option('group_pattern')} applies to files' names, and these samples have none. "
            f"Name a column or an array with {option('group_column')}."
        )
    rule = re.compile(pattern)
    found = [rule.search(name.rpartition("/")[2]) or rule.search(name) for name in samples.names]
    keys = [match and match[min(rule.groups, 1)] for match in found]
    if missed := [name for name, key in zip(samples.names, keys, strict=True) if not key]:
        raise ValueError(
            f"{option('group_pattern')} finds no group in {listing(missed, 3)}. Correct the "
            "pattern, or rename the files."
        )
    return samples.filled(keys)


def _by_default(
    samples: _Samples,
    contents: Contents,
    given: np.ndarray | None,
    headers: Sequence[Header | None],
) -> list[_Found]:
    """Each grouping that joins more samples, unless it cuts across the earlier ones."""
    taken: list[_Found] = []
    groups = np.arange(len(samples.names))
    for found in _candidates(samples, contents, given, headers):
        merged = _splitting.joined(groups, found.keys)
        before, own, after = (len(np.unique(x)) for x in (groups, found.keys, merged))
        nested = not taken or (2 * after > min(before, own) and samples.are_enough(merged))
        if after < before and nested:
            taken, groups = [found] if after == own else [*taken, found], merged
    return taken


def _candidates(
    samples: _Samples,
    contents: Contents,
    given: np.ndarray | None,
    headers: Sequence[Header | None],
) -> Iterator[_Found]:
    """What the data states is taken even if it is too little to divide, which is then refused."""
    stated = []
    if given is not None and len(set(given.tolist()) - {""}) > 1:
        keys, heading = samples.filled(given.tolist()), str(contents.group_heading)
        if is_surely_group(heading) or samples.are_enough(keys):
            stated.append(_Found(f"the data's {heading!r}", keys))
    stated += _tagged(samples, headers, "patient")
    yield from stated
    if headers and not any(len(np.unique(one.keys)) < len(one.keys) for one in stated):
        classes = contents.class_names or ()
        for origin, ways in (
            ("the folders", _name_parts.by_folder(samples.names, classes)),
            ("the files' names", [_name_parts.by_word(samples.names, classes)]),
            ("the files' names", _recurring_numbers(samples, classes)),
        ):
            if (found := samples.first_enough(ways)) is not None:
                yield _Found(origin, found)
    yield from _tagged(samples, headers, "series")


def _tagged(samples: _Samples, headers: Sequence[Header | None], tag: str) -> list[_Found]:
    """Anonymising may leave one placeholder in all files."""
    values = [getattr(header, tag, "") for header in headers]
    real = {value for value in set(values) if not _NOBODY.fullmatch(value)}
    if len(real) < 2:
        return []
    return [_Found(f"DICOM's {tag}", samples.filled([v if v in real else "" for v in values]))]


def _recurring_numbers(samples: _Samples, classes: Sequence[str]) -> Iterator[list[str]]:
    """Those that recur in different names of one class. A counter recurs only across classes.

    Numbers that many files share come first, as serial numbers may collide by chance.
    """
    named = [re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", re.I) for name in classes]
    stems = [_name_parts.stem_of(name) for name in samples.names]
    strata = samples.strata.tolist()
    for k in {k for k in set(strata) if classes[k].isdigit()}:  # `3_3_1` is not all its class
        named[k] = re.compile(rf"^{classes[k]}(?![^\W_])")
    stems = [named[k].sub("", stem, 1) for stem, k in zip(stems, strata, strict=True)]
    rare = []
    for keys in _name_parts.by_number(stems):
        different = {row for row in zip(keys, strata, stems, strict=True) if row[0]}
        sizes = [n for n in collections.Counter(row[:2] for row in different).values() if n > 1]
        if sum(sizes) >= _COMMON * len(keys):
            yield keys
        elif len(sizes) > _HANDFUL:
            rare.append(keys)
    yield _name_parts.by_name(stems, strata)
    yield from rare[:1]


def _merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each joint group gets a name that its members share, from either, if there is one."""
    numbers = _splitting.joined(groups, others)
    first = np.unique(numbers, return_index=True)[1][numbers]
    mixed = np.isin(numbers, numbers[groups != groups[first]])
    names = np.where(mixed, others[first], groups[first])
    return names if len(np.unique(names)) == len(np.unique(numbers)) else groups[first]


def _examples(groups: np.ndarray, names: Sequence[str]) -> str:
    _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    rows = np.sort(first[sizes >= min(sizes.max(), 2)])
    shown = dict.fromkeys([rows[0], rows[-1]])
    return " and ".join(f"{str(groups[row])!r} for {names[row]}" for row in shown)
