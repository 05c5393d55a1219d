"""The step `relate`: which samples show the same patient or source, and which are neighbours.

Groups that the data names are taken as they are. Any other column, folder or word of the files'
names is a grouping if the samples that share a value look alike, or have one label, far more often
than by chance. Those are just the cases in which a leak would flatter.
"""

import enum
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_capsules.data._classes import strata_of
from keras_capsules.data._contract import COLUMN_PREFIX
from keras_capsules.data._copies import SharedValues, components, first_of
from keras_capsules.data._decode import DICOM_TAGS, Decoded
from keras_capsules.data._names import (
    extract_from_paths,
    group_rank,
    is_group_heading,
    normalize_name,
    option,
    stem_of,
)

_PLACEHOLDER = re.compile(r"|anon\w*?(?<!\d)|unknown|none|null|n/?a|patient|0+|[\W_]+", re.I)
_FEW_GROUPS = 5  # a guess must give more
_LARGE, _SMALL = 0.175, 0.02  # shares of a class. Larger groups distort the splits' sizes
_MAX_PAIRS, _AT_ONCE = 1000, 16
# A pair is compared with a pair by chance, and wins half the time if it is unrelated.
_SIMILAR, _SURELY_SIMILAR, _DEVIATIONS = 0.62, 0.7, 4.5


def find_groups(table: pd.DataFrame, decoded: Decoded) -> tuple[pd.DataFrame, list[str]]:
    """Add the columns `group`, `order` and `gap`, and return the table with a note on them."""
    names, evidence = table["name"].to_numpy(), _Evidence(table, decoded)
    words = _NameWords(names, evidence.strata) if decoded.has_files else None
    options = set(map(decoded.arguments.get, ("group_column", "group_pattern"))) - {None}
    groups, origins = explicit_groups(table, decoded)
    if not origins:
        groups, origins = _groups_by_heading(table)
    if not (origins and options - {"none"}):
        guesses = _guesses(table, decoded, words)
        groups, origins = _add_guesses(groups, origins, guesses, table["copy"].to_numpy(), evidence)
    count, origin = len(set(groups.tolist())), " and ".join(dict.fromkeys(origins))
    order, gap = _neighbours(words, evidence)
    table = table.assign(group="", order=order, gap=gap)
    if not origins:
        return table, ["No groups, such as patients, were found (--group-pattern, --group-column)."]
    if options == {"none"}:
        return table, [f"Groups are turned off, although there seem to be {count:,} in {origin}."]
    _, first, sizes = np.unique(_number(groups), return_index=True, return_counts=True)
    examples = dict.fromkeys(first[sizes >= min(sizes.max(), 2)][[0, -1]])
    shown = " and ".join(f"{str(groups[k])!r} for {names[k]}" for k in examples)
    return table.assign(group=groups), [
        f"Each of {count:,} groups stays in one split. They come from {origin}, as in {shown} "
        "(--group-pattern, --group-column)."
    ]


def _number(*columns: np.ndarray | None) -> np.ndarray:
    """Number the combinations of values from 0, in the order in which they first occur."""
    numbers = np.zeros(1, "int64")
    for column in columns:
        if column is not None:
            codes, values = pd.factorize(column)
            numbers = pd.factorize(numbers * len(values) + codes)[0]
    return numbers


def connect(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return numbers for the groups that remain when those that share one of `others` are one."""
    numbers = np.unique(groups, return_inverse=True)[1]
    pairs = np.stack([numbers, numbers[first_of(others)]], 1)
    return np.asarray(components(numbers.max() + 1, pairs[pairs[:, 0] != pairs[:, 1]])[numbers])


def _merge(groups: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """Join two groupings. Return None if that adds nothing, or if they cut across each other."""
    a, b = _number(groups), _number(others)
    numbers = connect(a, b)
    if numbers.max() == a.max() or 2 * (numbers.max() + 1) <= min(a.max(), b.max()) + 1:
        return None
    first = first_of(numbers)
    names = np.where(np.isin(numbers, numbers[a != a[first]]), others[first], groups[first])
    return names if len(set(names.tolist())) > numbers.max() else groups[first]


# Groups that the user or the data names. These functions also return where the groups come from.


def explicit_groups(table: pd.DataFrame, decoded: Decoded) -> tuple[np.ndarray, list[str]]:
    """Return the groups that an option or the layout gives."""
    names = table["name"].to_numpy()
    if (pattern := decoded.arguments.get("group_pattern")) not in (None, "none"):
        if not decoded.has_files:
            raise ValueError(
                f"{option('group_pattern')} applies to files' names, and these samples have none. "
                f"Name a column or an array with {option('group_column')}."
            )
        keys = np.array(extract_from_paths(list(names), pattern, "group_pattern", "group"), object)
        return _as_groups(keys, names), ["--group-pattern"]
    if (table["group"] == "").all():
        return names, []
    origin = "--group-column" if decoded.arguments.get("group_column") else "the layout"
    return _as_groups(table["group"].to_numpy(), names), [origin]


def _groups_by_heading(table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Return the groups that columns such as `patient`, and DICOM's tags, give."""
    groups = names = table["name"].to_numpy()
    columns, origins = _extra_columns(table), list[str]()
    titles = sorted(filter(is_group_heading, columns), key=lambda title: group_rank(title) or 0)
    sources = {f"the data's {title!r}": columns[title] for title in titles}
    for tag in filter(table.columns.__contains__, DICOM_TAGS):
        # Anonymising may leave one placeholder in all files.
        placeholders = list(filter(_PLACEHOLDER.fullmatch, table[tag].unique()))
        sources[tag] = table[tag].mask(table[tag].isin(placeholders), "").to_numpy()
    for origin, keys in sources.items():
        are_several = len(set(keys) - {""}) > 1
        if are_several and (merged := _merge(groups, _as_groups(keys, names))) is not None:
            groups, origins = merged, [*origins, origin]
    return groups, origins


def _extra_columns(table: pd.DataFrame) -> dict[str, np.ndarray]:
    titles = (title for title in table if title.startswith(COLUMN_PREFIX))
    return {title.removeprefix(COLUMN_PREFIX): table[title].to_numpy() for title in titles}


def _as_groups(keys: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Make each sample without a key a group of its own, and ignore letter case."""
    if all(isinstance(key, int | float) for key in keys):
        return keys
    spellings: dict[str, str] = {}
    texts = (str(key) or name for key, name in zip(keys, names, strict=True))
    return np.array([spellings.setdefault(normalize_name(text), text) for text in texts], object)


# The folders and the words of the files' names, as columns. Nothing here knows a naming habit.

_PIECES, _RUNS = r"[^\W_]+", r"\d+|[^\W\d_]+"  # `P12b` is one piece, and three runs
_FIRST_WORDS, _LAST_WORDS, _ENDING = 6, 2, 4  # the last are characters, for names without a break
_COMMON = 0.2  # of a class's files: a word that more have is a class, a site or a kind of copy


class _NameWords:
    """The words in the files' paths. A word is rare if few files of its class have it."""

    def __init__(self, names: np.ndarray, classes: np.ndarray) -> None:
        self._classes = classes
        self.directories = np.array([os.path.dirname(name) for name in names], object)
        stems = pd.Series([stem_of(name).casefold() for name in names], dtype=object)
        self._folders = self._find_words(pd.Series(self.directories, dtype=object), "[^/]+")
        self._endings = stems.str[-_ENDING:].to_numpy(object)
        self._runs = self._find_words(stems, _RUNS)
        mixed = stems.str.contains(r"\d[^\W\d_]|[^\W\d_]\d").any()
        self._tables = [self._find_words(stems, _PIECES), self._runs] if mixed else [self._runs]

    def _find_words(self, texts: pd.Series, pattern: str) -> pd.DataFrame:
        """Return a row for each word, indexed by its sample, with its `share` of the class."""
        lists = texts.str.findall(pattern)
        words = lists.explode().dropna().rename("word").to_frame()
        rows = words.index.to_numpy()
        words["class"], words["length"] = self._classes[rows], lists.str.len().to_numpy()[rows]
        words["at"] = words.groupby(level=0).cumcount()
        words["code"] = pd.factorize(words["word"])[0]

        def count(*keys: str) -> pd.Series:
            return words.groupby(["class", *keys], sort=False)["code"].transform("size")

        # A number is common only at its position, as patient 3 may stand beside slice 3.
        at_position = (same := count("length", "at", "code")) / count("length", "at") * (same > 1)
        anywhere = (same := count("code")) / np.bincount(self._classes)[words["class"]] * (same > 1)
        share = np.maximum(at_position, anywhere * ~words["word"].str.isdigit().astype(bool))
        return words[["word"]].assign(share=share)

    def _columns(
        self, words: pd.DataFrame, max_share: float = np.inf, from_end: bool = False
    ) -> list[np.ndarray]:
        """Return each sample's first word, its second, and so on, with "" where it has none."""
        words, limit = words[words["share"] <= max_share], _LAST_WORDS if from_end else _FIRST_WORDS
        at = words.groupby(level=0).cumcount(ascending=not from_end).to_numpy()
        columns = np.full((min(limit, at.max(initial=-1) + 1), len(self._classes)), "", object)
        columns[at[at < limit], words.index[at < limit]] = words["word"][at < limit]
        return list(columns)

    def folders(self, max_share: float = 0.5) -> list[np.ndarray]:
        """Return a column for each level of folders, without those of splits and classes."""
        return self._columns(self._folders, max_share)

    def words(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield columns of words, and for each whether it might only spell out the class.

        An original's name may lack words that its copies have, so rare words count apart.
        """

        def prefixes(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
            joined = itertools.accumulate(columns, lambda a, b: a + np.where(b == "", "", "_" + b))
            return itertools.islice(joined, 1, None)

        for words in self._tables:
            every, rare = self._columns(words), self._columns(words, _COMMON)
            last = self._columns(words, _COMMON, from_end=True)
            yield from ((x, False) for x in (*every, *rare, *last, *prefixes(rare)))
            yield from ((x, True) for x in prefixes(every))
            yield from ((a + "_" + b, True) for a, b in itertools.pairwise(every[1:]))
        yield self._endings, True

    def order(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each file's rank by its rare words, and a number for the first that varies."""
        ranks, rare = [], self._columns(self._runs, _COMMON)
        for column in (*self.folders(_COMMON), *rare, *self._columns(self._runs)):
            codes, words = pd.factorize(column)
            padded = [word.zfill(24) if word.isdigit() else word for word in words]
            ranks.append(np.argsort(np.argsort(np.array(padded, object), kind="stable"))[codes])
        ranks = [x for x in ranks if x.any()] or [np.zeros(len(self._classes), int)]
        return np.argsort(np.lexsort(ranks[::-1])), ranks[0]


# Groups that the evidence shows.


class _Evidence:
    """Compares pairs of samples with random pairs. Its `strata` are each split's classes."""

    def __init__(self, table: pd.DataFrame, decoded: Decoded) -> None:
        self.classes, self.splits = strata_of(decoded.labels), _number(table["split"])
        self._decoded, self._rng = decoded, np.random.default_rng(0)
        self._shuffled = self._rng.permutation(len(table))
        self.strata = _number(self.classes, self.splits)
        self._by_stratum, self._sizes = np.argsort(self.strata), np.bincount(self.strata)
        self._outlines: dict[int, np.ndarray] = {}

    def pairs(self, numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return `(2, pairs)` of rows that share a number, but are in no group together yet."""
        rows = self._shuffled[np.argsort(numbers[self._shuffled], kind="stable")]
        a, b = rows[:-1], rows[1:]
        chosen = np.flatnonzero((numbers[a] == numbers[b]) & (groups[a] != groups[b]))
        return np.stack([a, b])[:, self._rng.permutation(chosen)[:_MAX_PAIRS]]

    def share_labels(self, pairs: np.ndarray) -> bool:
        """Return whether the pairs have one label, at least half way from chance to always."""
        chance = np.square(np.bincount(self.classes) / len(self.classes)).sum()
        gain = np.mean(np.equal(*self.classes[pairs])) - chance
        deviation = np.sqrt(chance * (1 - chance) / pairs.shape[1])
        return bool(gain > max((1 - chance) / 2, 3.5 * deviation))

    def random_peers(self, rows: np.ndarray) -> np.ndarray:
        """Return for each row a random one of its class and its split."""
        strata, starts = self.strata[rows], np.cumsum(self._sizes) - self._sizes
        return self._by_stratum[starts[strata] + self._rng.integers(self._sizes[strata])]

    def similarity(self, pairs: np.ndarray) -> tuple[float, int]:
        """Return how often a pair looks more alike than a random one, and in which of `distances`.

        It is 0 if chance could explain it.
        """
        if (count := pairs.shape[1]) <= _DEVIATIONS**2:
            return 0.0, 0
        a, b = np.tile(pairs, _MAX_PAIRS // count or 1)
        others = self.random_peers(b)
        signs = np.sign(self.distances(a, others) - self.distances(a, b))
        wins = (signs * (others != a)).mean(axis=1)
        is_significant = wins.max() * np.sqrt(count) > _DEVIATIONS
        return (0.5 + wins.max() / 2) * is_significant, int(wins.argmax())

    def distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return `(3, pairs)`: in the coarse shape, in the colour or level, and in the texture."""
        both = zip(self._features(a), self._features(b), strict=True)
        return np.array([np.linalg.norm(x - y, axis=1) for x, y in both])

    def _features(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        if (sketches := self._decoded.sketches[rows]).size:
            shape, levels = sketches[:, :-3], sketches[:, -3:]
            rings = np.hypot(*np.divmod(np.arange(1, 100), 10)).round()
            power = np.square(shape) @ (rings[:, None] == np.unique(rings))
        else:
            new = np.array(sorted(set(rows.tolist()) - self._outlines.keys()), int)
            for some in np.array_split(new, len(new) // _AT_ONCE or 1) if len(new) else ():
                self._outlines.update(zip(some, _outlines(self._decoded.images[some]), strict=True))
            outlines = np.array([self._outlines[k] for k in rows])
            shape, power, levels = np.split(outlines, [64, 80], axis=1)
        shape = shape / np.maximum(np.linalg.norm(shape, axis=1, keepdims=True), 1e-30)
        return shape, levels, np.log(power + 1e-30)


def _outlines(samples: np.ndarray) -> np.ndarray:
    """Describe samples that have no sketch: by 64 means, 16 bands of their spectrum, and levels."""
    x = samples.reshape(len(samples), -1, samples.shape[-1]).swapaxes(1, 2).astype("f", order="C")
    levels = x.mean(axis=2)
    line = x.sum(axis=1) - levels.sum(axis=1, keepdims=True)

    def pooled(values: np.ndarray, count: int) -> np.ndarray:
        return np.add.reduceat(values, np.arange(count) * values.shape[1] // count, axis=1)

    power = np.square(np.abs(np.fft.rfft(line)), dtype="float64")
    return np.hstack([pooled(line, 64), np.sqrt(pooled(power, 16)), levels], dtype="float32")


class _Kind(enum.Enum):
    """The kinds of guess. Any of them holds if its samples look alike."""

    OVERLAP = "windows that share values, which need no other evidence"
    NAMED = "a folder, or a heading such as `slide`, which needs no evidence if it costs nothing"
    COLUMN = "any other column, for which shared labels are enough"
    WORD = "a word of the files' names, for which shared labels are enough if it costs nothing"
    WEAK = "anything whose samples share a label anyway, so that they must look alike"


class _Guess(NamedTuple):
    origin: str
    kind: _Kind
    keys: np.ndarray  # a name for each sample, or ""
    scope: np.ndarray | None = None  # a name for what a key is local to, such as a class


def _guesses(table: pd.DataFrame, decoded: Decoded, words: _NameWords | None) -> Iterator[_Guess]:
    """Yield each column in several scopes, as numbers may restart in a split, class or folder."""
    splits, labels = table["split"].to_numpy(), table["label"].to_numpy()
    scopes = [labels, splits + "/" + labels] if len(set(splits)) > 1 else [labels]
    scopes += [words.directories] if words else []

    def in_each_scope(origin: str, kind: _Kind, keys: np.ndarray) -> Iterator[_Guess]:
        if pd.Series(keys[keys != ""]).duplicated().sum() > _FEW_GROUPS:
            yield _Guess(origin, kind, keys)
            yield _Guess(origin, _Kind.WEAK if kind is _Kind.WORD else kind, keys, splits)
            yield from (_Guess(origin, _Kind.WEAK, keys, scope) for scope in scopes)

    if isinstance(decoded.overlaps, SharedValues):
        recordings = table["name"].to_numpy()[first_of(decoded.overlaps.recordings)]
        yield _Guess("the values that windows share", _Kind.OVERLAP, recordings)
    for title, keys in _extra_columns(table).items():
        kind = _Kind.COLUMN if group_rank(title) is None else _Kind.NAMED
        yield from in_each_scope(f"the data's {title!r}", kind, keys)
    if words is not None:
        for keys in words.folders():
            yield from in_each_scope("the folders", _Kind.NAMED, keys)
        yield from in_each_scope("the folders", _Kind.WEAK, words.directories)
        for keys, is_weak in words.words():
            yield from in_each_scope(
                "the files' names", _Kind.WEAK if is_weak else _Kind.WORD, keys
            )


def _add_guesses(
    groups: np.ndarray,
    origins: list[str],
    guesses: Iterator[_Guess],
    copies: np.ndarray,
    evidence: _Evidence,
) -> tuple[np.ndarray, list[str]]:
    """Take the strongest guess, and then any other that holds for the samples that it adds."""
    known, tried, holding = connect(_number(groups), copies), set(), []
    for guess in guesses:
        numbers = _number(guess.scope, guess.keys)
        sizes = np.bincount(cells := _number(numbers, evidence.strata))[cells]
        shares = sizes / np.bincount(evidence.strata)[evidence.strata]
        # A group that is most of its class is no group.
        dominant = (shares > 0.5) & (2 * sizes > np.bincount(numbers)[numbers])
        alone = (guess.keys == "") | np.isin(numbers, numbers[dominant])
        numbers = _number(np.where(alone, -1 - np.arange(len(numbers)), numbers))
        recurs, checksum = np.bincount(numbers) > 1, zlib.crc32(numbers.tobytes())
        if checksum in tried or recurs.sum() <= _FEW_GROUPS:
            continue
        tried.add(checksum)
        share = float(shares[recurs[numbers]].mean())
        if strength := _strength(guess, numbers, share, known, evidence):
            guess = guess._replace(keys=np.where(alone, "", guess.keys))
            holding.append((strength, guess, numbers, share))
    for _, guess, numbers, share in sorted(holding, key=lambda entry: -entry[0]):
        if origins and not _strength(guess, numbers, share, known, evidence, first=False):
            continue
        keys = guess.keys if guess.scope is None else guess.scope + "/" + guess.keys
        if (merged := _merge(groups, np.where(guess.keys == "", groups, keys))) is not None:
            groups, origins = merged, [*origins, guess.origin]
            known = connect(_number(groups), copies)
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
    if guess.kind is _Kind.OVERLAP:
        return 2.0 * (share < _LARGE)
    if not (pairs := evidence.pairs(numbers, known)).size:
        return 0.0
    crossing = np.isin(numbers, numbers[evidence.splits != evidence.splits[first_of(numbers)]])
    # A column of small groups with one label each is no accident of naming, and may drop a few.
    is_column = guess.kind in (_Kind.COLUMN, _Kind.NAMED)
    may_drop = is_column and share < _SMALL and crossing.mean() < 0.5
    costly = share > _LARGE or (crossing.any() and not may_drop)
    similarity = evidence.similarity(pairs)[0]
    if similarity >= (_SURELY_SIMILAR if costly or not first else _SIMILAR):
        return 1 + (similarity - 0.5) * (1 - numbers.max() / len(numbers))  # for all that it joins
    if costly or guess.kind is _Kind.WEAK:
        return 0.0
    if guess.kind is _Kind.WORD and _are_subclasses(guess.keys):
        return 0.0
    if evidence.share_labels(pairs) and (first or share < _SMALL):
        return 0.5 + share / 10  # of several, the one that joins more
    return 0.1 * (guess.kind is _Kind.NAMED and first and not crossing.any())


def _are_subclasses(keys: np.ndarray) -> bool:
    """Return whether the keys are words of which some are far more common, as breeds are."""
    counts = pd.Series(keys[keys != ""], dtype=object).value_counts()
    words = counts[[count > 1 and not re.search(r"\d", word) for word, count in counts.items()]]
    are_mostly_words = 2 * (words - 1).sum() > (counts - 1).sum()
    return bool(are_mostly_words and words.max() > 3 * words.median())


def _neighbours(words: _NameWords | None, evidence: _Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's rank, and how many signs set it apart from the one before in its class.

    Splits keep neighbours together, which catches related samples that are in no group.
    """
    order, leading = words.order() if words else (np.arange(len(evidence.strata)),) * 2
    rows = np.lexsort((order, evidence.strata))
    pairs, gaps = np.stack([rows[:-1], rows[1:]]), np.zeros(len(rows), int)
    # A break is another first word, or in an array, other classes in between.
    breaks = np.diff(leading[rows]) != (0 if words else 1)
    if len(breaks) and breaks.mean() < 0.6:
        gaps[rows[1:]] += breaks
    num_chunks, some = -(-len(rows) // _MAX_PAIRS), rows[:_MAX_PAIRS]
    similarity, feature = evidence.similarity(pairs[:, ::num_chunks])
    if similarity >= _SIMILAR:
        by_chance = evidence.distances(some, evidence.random_peers(some))[feature]
        chunks = np.array_split(pairs, num_chunks, axis=1)
        distances = np.concatenate([evidence.distances(*chunk)[feature] for chunk in chunks])
        gaps[rows[1:]] += np.searchsorted(np.quantile(by_chance, [0.05, 0.25]), distances)
    return order, gaps
