"""The step `relate`: which samples show the same patient or source, and which are neighbours.

What the data states is taken as it is. Any other column, folder or word of the files' names is a
grouping if the samples that share a value look alike, or have one label, far more often than by
chance. Those are just the cases in which a leak would flatter.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_capsules import _migrate
from keras_capsules.data import _classes, _copies
from keras_capsules.data._copies import SharedValues
from keras_capsules.data._decode import COLUMN, DICOM_TAGS, Decoded
from keras_capsules.data._name_words import Names
from keras_capsules.data._names import group_rank, is_surely_group, listing, loosely, option

_OPTIONS = "--group-pattern, --group-column"
_NOBODY = re.compile(r"|anon\w*?(?<!\d)|unknown|none|null|n/?a|patient|0+|[\W_]+", re.I)
_HANDFUL = 5  # groups are more than this
_LARGE, _SMALL = 0.175, 0.02  # shares of a class. Larger groups distort the splits' sizes
_PAIRS, _AT_ONCE = 1000, 16
# A pair is compared with a pair by chance, and wins half the time if it is unrelated.
_ALIKE, _SURELY_ALIKE, _DEVIATIONS = 0.62, 0.7, 4.5


class _Guess(NamedTuple):
    """
    Attributes:
        keys: A name for each sample, or "".
        scope: A name for what a key is local to, such as a class, or None.
        enough: The least evidence that it needs if it costs nothing: "nothing", "labels" (for a
            column, "column") or "looks". Samples that "overlap" need none.
    """

    origin: str
    keys: np.ndarray
    scope: np.ndarray | None
    enough: str


def _numbers(*columns: np.ndarray | None) -> np.ndarray:
    """Number the combinations of values from 0, in the order in which they first occur."""
    numbers = np.zeros(1, "int64")
    for column in columns:
        if column is not None:
            codes, values = pd.factorize(column)
            numbers = pd.factorize(numbers * len(values) + codes)[0]
    return numbers


def joined(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return numbers for the groups that remain when those that share one of `others` are one."""
    own = np.unique(groups, return_inverse=True)[1]
    pairs = np.stack([own, own[_copies.first_of(others)]], 1)
    return np.asarray(_copies.components(own.max() + 1, pairs[pairs[:, 0] != pairs[:, 1]])[own])


class _Evidence:
    """Compares pairs of samples with pairs that chance gives."""

    def __init__(self, table: pd.DataFrame, decoded: Decoded) -> None:
        self.classes, self.splits = _classes.strata_of(decoded.labels), _numbers(table["split"])
        self._decoded, self._rng = decoded, np.random.default_rng(0)
        self._shuffled = self._rng.permutation(len(table))
        self.kinds = _numbers(self.classes, self.splits)
        self._by_kind, self._sizes = np.argsort(self.kinds), np.bincount(self.kinds)
        self._looks: dict[int, np.ndarray] = {}

    def pairs(self, numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return `(2, pairs)` of rows that share a number, but are in no group together yet."""
        rows = self._shuffled[np.argsort(numbers[self._shuffled], kind="stable")]
        a, b = rows[:-1], rows[1:]
        chosen = np.flatnonzero((numbers[a] == numbers[b]) & (groups[a] != groups[b]))
        return np.stack([a, b])[:, self._rng.permutation(chosen)[:_PAIRS]]

    def share_labels(self, pairs: np.ndarray) -> bool:
        """Whether they have one label, at least half way from chance to always."""
        chance = np.square(np.bincount(self.classes) / len(self.classes)).sum()
        gain = np.mean(np.equal(*self.classes[pairs])) - chance
        luck = np.sqrt(chance * (1 - chance) / pairs.shape[1])
        return bool(gain > max((1 - chance) / 2, 3.5 * luck))

    def stand_ins(self, rows: np.ndarray) -> np.ndarray:
        """Return for each row a random one of its class and its split."""
        kinds, starts = self.kinds[rows], np.cumsum(self._sizes) - self._sizes
        return self._by_kind[starts[kinds] + self._rng.integers(self._sizes[kinds])]

    def likeness(self, pairs: np.ndarray) -> tuple[float, int]:
        """Return how often a pair looks more alike than one by chance, and in which respect.

        It is 0 if luck could explain it.
        """
        if (count := pairs.shape[1]) <= _DEVIATIONS**2:
            return 0.0, 0
        a, b = np.tile(pairs, _PAIRS // count or 1)
        others = self.stand_ins(b)
        signs = np.sign(self.distances(a, others) - self.distances(a, b))
        wins = (signs * (others != a)).mean(axis=1)
        beyond_luck = wins.max() * np.sqrt(count) > _DEVIATIONS
        return (0.5 + wins.max() / 2) * beyond_luck, int(wins.argmax())

    def distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return `(3, pairs)`: in the coarse shape, in the colour or level, and in the texture."""
        both = zip(self._described(a), self._described(b), strict=True)
        return np.array([np.linalg.norm(x - y, axis=1) for x, y in both])

    def _described(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        if (sketches := self._decoded.sketches[rows]).size:
            shape, levels = sketches[:, :-3], sketches[:, -3:]
            rings = np.hypot(*np.divmod(np.arange(1, 100), 10)).round()
            power = np.square(shape) @ (rings[:, None] == np.unique(rings))
        else:
            new = np.array(sorted(set(rows.tolist()) - self._looks.keys()), int)
            for some in np.array_split(new, len(new) // _AT_ONCE or 1) if len(new) else ():
                self._looks.update(zip(some, _outlines(self._decoded.images[some]), strict=True))
            shape, power, levels = np.split(np.array([self._looks[k] for k in rows]), [64, 80], 1)
        shape = shape / np.maximum(np.linalg.norm(shape, axis=1, keepdims=True), 1e-30)
        return shape, levels, np.log(power + 1e-30)


def _outlines(samples: np.ndarray) -> np.ndarray:
    """Stand in for sketches: 64 means along a sample, 16 bands of its spectrum, its levels."""
    x = (
        samples.reshape(len(samples), -1, samples.shape[-1])
        .transpose(0, 2, 1)
        .astype("f", order="C")
    )
    levels = x.mean(axis=2)
    line = x.sum(axis=1) - levels.sum(axis=1, keepdims=True)

    def pooled(values: np.ndarray, count: int) -> np.ndarray:
        return np.add.reduceat(values, np.arange(count) * values.shape[1] // count, axis=1)

    power = np.square(np.abs(np.fft.rfft(line)), dtype="float64")
    return np.hstack([pooled(line, 64), np.sqrt(pooled(power, 16)), levels], dtype="float32")


def relate(table: pd.DataFrame, decoded: Decoded) -> tuple[pd.DataFrame, list[str]]:
    """Add the columns `copy`, `group`, `order` and `gap`, and return notes on the groups."""
    arguments, evidence = decoded.arguments, _Evidence(table, decoded)
    copies = _copies.first_copies(table["hash"].to_numpy(), decoded.sketches, evidence.classes)
    table = table.assign(copy=copies)
    names = Names(table["name"].to_numpy(), evidence.kinds) if decoded.has_files else None
    groups, origins = _stated(table, arguments, decoded.has_files)
    options = {arguments.get("group_column"), arguments.get("group_pattern")} - {None}
    if _migrate.splits_at_random(arguments):
        return table.assign(group=groups if origins and "none" not in options else ""), []
    if not (origins and options - {"none"}):
        groups, origins = _with_guesses(
            groups, origins, _guesses(table, decoded, names), copies, evidence
        )
    count, origin = len(set(groups.tolist())), " and ".join(dict.fromkeys(origins))
    if not origins:
        note = f"No groups, such as patients, were found ({_OPTIONS})."
    elif options == {"none"}:
        note, origins = (
            f"Groups are turned off, although there seem to be {count:,} in {origin}.",
            [],
        )
    else:
        note = (
            f"Each of {count:,} groups stays in one split. They come from {origin}, as in "
            f"{_examples(groups, table['name'].to_numpy())} ({_OPTIONS})."
        )
    order, gap = _neighbours(names, evidence)
    columns = {"group": groups if origins else "", "order": order, "gap": gap}
    return table.assign(**columns), [note]


# What the user or the data states.


def _filled(keys: np.ndarray, names: np.ndarray) -> np.ndarray:
    """A sample without a key is a group of its own. Letter case does not matter."""
    if all(isinstance(key, int | float) for key in keys):
        return keys
    spellings: dict[str, str] = {}
    texts = (str(key) or name for key, name in zip(keys, names, strict=True))
    return np.array([spellings.setdefault(loosely(text), text) for text in texts], object)


def _stated(
    table: pd.DataFrame, arguments: Mapping[str, Any], has_files: bool
) -> tuple[np.ndarray, list[str]]:
    """Return each sample's group, and where the groups come from."""
    names = table["name"].to_numpy()
    if (pattern := arguments.get("group_pattern")) not in (None, "none"):
        return _filled(_by_pattern(names, pattern, has_files), names), ["--group-pattern"]
    if (table["group"] != "").any():
        origin = "--group-column" if arguments.get("group_column") else "the layout"
        return _filled(table["group"].to_numpy(), names), [origin]
    groups, origins = names, list[str]()
    if _migrate.splits_at_random(arguments):
        return groups, origins
    titles = [
        title
        for title in table
        if title.startswith(COLUMN) and is_surely_group(title[len(COLUMN) :])
    ]
    titles.sort(key=lambda title: group_rank(title[len(COLUMN) :]) or 0)
    for title in (*titles, *(tag for tag in DICOM_TAGS if tag in table)):
        keys = table[title]
        if title in DICOM_TAGS:  # anonymising may leave one placeholder in all files
            keys = keys.mask(keys.isin([x for x in keys.unique() if _NOBODY.fullmatch(x)]), "")
        if keys[keys != ""].nunique() > 1:
            merged = _merged(groups, _filled(keys.to_numpy(), names))
            if merged is not None:
                groups, origins = merged, [*origins, _origin(title)]
    return groups, origins


def _origin(title: str) -> str:
    return f"the data's {title.removeprefix(COLUMN)!r}" if title.startswith(COLUMN) else title


def _by_pattern(names: np.ndarray, pattern: str, has_files: bool) -> np.ndarray:
    if not has_files:
        raise ValueError(
            f"{option('group_pattern')} applies to files' names, and these samples have none. "
            f"Name a column or an array with {option('group_column')}."
        )
    rule = re.compile(pattern)
    matches = (rule.search(name.rpartition("/")[2]) or rule.search(name) for name in names)
    keys = [match and match[min(rule.groups, 1)] for match in matches]
    if missed := [name for name, key in zip(names, keys, strict=True) if not key]:
        raise ValueError(
            f"{option('group_pattern')} finds no group in {listing(missed, 3)}. Correct the "
            "pattern, or rename the files."
        )
    return np.array(keys, object)


def _merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """Join two groupings. Return None if that adds nothing, or if they cut across each other."""
    own, theirs = _numbers(groups), _numbers(others)
    numbers = joined(own, theirs)
    if numbers.max() == own.max() or 2 * (numbers.max() + 1) <= min(own.max(), theirs.max()) + 1:
        return None
    first = _copies.first_of(numbers)
    names = np.where(np.isin(numbers, numbers[own != own[first]]), others[first], groups[first])
    return names if len(set(names.tolist())) > numbers.max() else groups[first]


# What the evidence shows.


def _guesses(table: pd.DataFrame, decoded: Decoded, names: Names | None) -> Iterator[_Guess]:
    """Numbers may start anew in each split, class or folder, so each column has several scopes."""
    splits, labels = table["split"].to_numpy(), table["label"].to_numpy()
    scopes = [labels, *[splits + "/" + labels] * (len(set(splits)) > 1)]
    scopes += [names.directories] if names else []

    def scoped(origin: str, keys: np.ndarray, enough: str) -> Iterator[_Guess]:
        if pd.Series(keys[keys != ""]).duplicated().sum() <= _HANDFUL:
            return
        yield _Guess(origin, keys, None, enough)
        yield _Guess(origin, keys, splits, "looks" if enough == "labels" else enough)
        yield from (_Guess(origin, keys, scope, "looks") for scope in scopes)

    if isinstance(decoded.overlaps, SharedValues):
        chains = table["name"].to_numpy()[_copies.first_of(decoded.overlaps.chains)]
        yield _Guess("the values that windows share", chains, None, "overlap")
    for title in (title for title in table if title.startswith(COLUMN)):
        headed = group_rank(title.removeprefix(COLUMN)) is not None
        yield from scoped(
            _origin(title), table[title].to_numpy(), "nothing" if headed else "column"
        )
    if names is not None:
        for folders in names.folders():
            yield from scoped("the folders", folders, "nothing")
        yield from scoped("the folders", names.directories, "looks")
        for words in names.words():
            yield from scoped(
                "the files' names", words.values, "labels" if words.alone else "looks"
            )


def _with_guesses(
    groups: np.ndarray,
    origins: list[str],
    guesses: Iterator[_Guess],
    copies: np.ndarray,
    evidence: _Evidence,
) -> tuple[np.ndarray, list[str]]:
    """Take the strongest guess, and then any other that holds for the samples that it adds."""
    known, tried, weighed = joined(_numbers(groups), copies), set(), []
    for guess in guesses:
        numbers = _numbers(guess.scope, guess.keys)
        sizes = np.bincount(pairs := _numbers(numbers, evidence.kinds))[pairs]
        shares = sizes / np.bincount(evidence.kinds)[evidence.kinds]
        # A group that is most of its class is no group.
        dominant = (shares > 0.5) & (2 * sizes > np.bincount(numbers)[numbers])
        alone = (guess.keys == "") | np.isin(numbers, numbers[dominant])
        numbers = _numbers(np.where(alone, -1 - np.arange(len(numbers)), numbers))
        if (key := zlib.crc32(numbers.tobytes())) in tried or (
            np.bincount(numbers) > 1
        ).sum() <= _HANDFUL:
            continue
        tried.add(key)
        share = float(shares[np.bincount(numbers)[numbers] > 1].mean())
        if strength := _strength(guess, numbers, share, known, evidence):
            weighed.append(
                (strength, guess._replace(keys=np.where(alone, "", guess.keys)), numbers, share)
            )
    for _, guess, numbers, share in sorted(weighed, key=lambda entry: -entry[0]):
        if origins and not _strength(guess, numbers, share, known, evidence, first=False):
            continue
        keys = guess.keys if guess.scope is None else guess.scope + "/" + guess.keys
        if (merged := _merged(groups, np.where(guess.keys == "", groups, keys))) is not None:
            groups, origins = merged, [*origins, guess.origin]
            known = joined(_numbers(groups), copies)
    return groups, origins


def _strength(
    guess: _Guess,
    numbers: np.ndarray,
    share: float,
    known: np.ndarray,
    evidence: _Evidence,
    first: bool = True,
) -> float:
    """Return a number from 0, for a guess that does not hold, to 2 for one that is certain.

    `share` is that of a typical group in its class. A guess costs something if it distorts the
    splits' sizes or drops samples from given splits, and only the samples' looks can justify that.
    """
    if guess.enough == "overlap":
        return 2.0 * (share < _LARGE)
    if not (pairs := evidence.pairs(numbers, known)).size:
        return 0.0
    divided = np.isin(
        numbers, numbers[evidence.splits != evidence.splits[_copies.first_of(numbers)]]
    )
    # A column of small groups with one label each is no accident of naming, and may drop a few.
    affordable = guess.enough in ("column", "nothing") and share < _SMALL and divided.mean() < 0.5
    costly = share > _LARGE or (divided.any() and not affordable)
    if (likeness := evidence.likeness(pairs)[0]) >= (
        _SURELY_ALIKE if costly or not first else _ALIKE
    ):
        return 1 + (likeness - 0.5) * (1 - numbers.max() / len(numbers))  # for all that it joins
    if costly or guess.enough == "looks" or (guess.enough == "labels" and _are_kinds(guess)):
        return 0.0
    if evidence.share_labels(pairs) and (first or share < _SMALL):
        return 0.5 + share / 10  # of several, the one that joins more
    return 0.1 * (guess.enough == "nothing" and first and not divided.any())


def _are_kinds(guess: _Guess) -> bool:
    """Words without a number, of which some are far more common than others, as breeds are."""
    counts = pd.Series(guess.keys[guess.keys != ""], dtype=object).value_counts()
    words = counts[[count > 1 and not re.search(r"\d", word) for word, count in counts.items()]]
    mostly = 2 * (words - 1).sum() > (counts - 1).sum()
    return bool(mostly and words.max() > 3 * words.median())


def _examples(groups: np.ndarray, names: np.ndarray) -> str:
    _, first, sizes = np.unique(_numbers(groups), return_index=True, return_counts=True)
    rows = first[sizes >= min(sizes.max(), 2)]
    return " and ".join(f"{str(groups[k])!r} for {names[k]}" for k in dict.fromkeys(rows[[0, -1]]))


# The net below all groups.


def _neighbours(names: Names | None, evidence: _Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's rank, and how many signs part it from the one before it in its class."""
    classes = evidence.kinds
    order, leading = names.order() if names else (np.arange(len(classes)),) * 2
    rows = np.lexsort((order, classes))
    pairs, gaps = np.stack([rows[:-1], rows[1:]]), np.zeros(len(rows), int)
    step = np.diff(leading[rows])
    parted = step != 0 if names else step != 1  # another word, or other classes in between
    if parted.mean() < 0.6 if len(parted) else False:
        gaps[rows[1:]] += parted
    likeness, respect = evidence.likeness(pairs[:, :: -(-len(rows) // _PAIRS)])
    if likeness >= _ALIKE:
        by_chance = evidence.distances(rows[:_PAIRS], evidence.stand_ins(rows[:_PAIRS]))[respect]
        parts = np.array_split(pairs, -(-len(rows) // _PAIRS), axis=1)
        apart = np.concatenate([evidence.distances(*part)[respect] for part in parts])
        gaps[rows[1:]] += np.searchsorted(np.quantile(by_chance, [0.05, 0.25]), apart)
    return order, gaps
