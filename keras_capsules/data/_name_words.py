"""The folders and the words of the files' names, as columns that may name a patient or a source.

Nothing here knows a naming habit. It only offers columns, and `_groups` weighs the evidence.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_capsules.data._names import stem_of

_PIECES, _RUNS = r"[^\W_]+", r"\d+|[^\W\d_]+"  # `P12b` is one piece, and three runs
_FIRST_WORDS, _LAST_WORDS, _ENDING = 6, 2, 4  # the last are characters, for names without a break
_COMMON = 0.2  # of a class's files: a word that more have is a class, a site or a kind of copy


class Words(NamedTuple):
    """A column of words, with "" where a name has none."""

    values: np.ndarray
    alone: bool  # whether they are single or rare words, and so cannot spell out the class


def _listed(texts: pd.Series, pattern: str, classes: np.ndarray) -> pd.DataFrame:
    """Return a row for each word, indexed by its sample, with the `share` of its class."""
    lists = texts.str.findall(pattern)
    words = lists.explode().dropna().rename("word").to_frame()
    rows = words.index.to_numpy()
    words = words.assign(kind=classes[rows], length=lists.str.len().to_numpy()[rows])
    words = words.assign(
        place=words.groupby(level=0).cumcount(), code=pd.factorize(words["word"])[0]
    )

    def count(*keys: str) -> pd.Series:
        return words.groupby(["kind", *keys], sort=False)["code"].transform("size")

    # A number is common only in its place, as patient 3 may stand beside slice 3.
    in_place = (same := count("length", "place", "code")) / count("length", "place") * (same > 1)
    anywhere = (same := count("code")) / np.bincount(classes)[words["kind"]] * (same > 1)
    share = np.maximum(in_place, anywhere * ~words["word"].str.isdigit().astype(bool))
    return words[["word"]].assign(share=share)


def _rare(words: pd.DataFrame, share: float = _COMMON) -> pd.DataFrame:
    return words[words["share"] <= share]


def _columns(
    words: pd.DataFrame, count: int, most: int, backwards: bool = False
) -> list[np.ndarray]:
    """Return each sample's first word, its second, and so on."""
    places = words.groupby(level=0).cumcount(ascending=not backwards).to_numpy()
    columns = np.full((min(most, places.max(initial=-1) + 1), count), "", object)
    kept = places < most
    columns[places[kept], words.index[kept]] = words["word"][kept]
    return list(columns)


def _with_earlier(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the first two columns joined, then the first three, and so on."""
    joined = columns[0] if columns else None
    for column in columns[1:]:
        yield (joined := joined + np.where(column == "", "", "_" + column))


class Names:
    """
    Attributes:
        directories: Each file's whole folder.
    """

    def __init__(self, names: np.ndarray, classes: np.ndarray) -> None:
        self._count = len(names)
        self.directories = np.array([os.path.dirname(name) for name in names], object)
        stems = pd.Series([stem_of(name).casefold() for name in names], dtype=object)
        self._folders = _listed(pd.Series(self.directories, dtype=object), "[^/]+", classes)
        self._endings = stems.str[-_ENDING:].to_numpy(object)
        self._runs = _listed(stems, _RUNS, classes)
        mixed = stems.str.contains(r"\d[^\W\d_]|[^\W\d_]\d").any()
        self._spellings = [_listed(stems, _PIECES, classes), self._runs] if mixed else [self._runs]

    def folders(self, share: float = 0.5) -> list[np.ndarray]:
        """Return a column for each level of folders, without those of splits and classes."""
        return _columns(_rare(self._folders, share), self._count, _FIRST_WORDS)

    def words(self) -> Iterator[Words]:
        """An original's name may lack words that its copies have, so rare words count apart."""
        for words in self._spellings:
            every, rare = (_columns(x, self._count, _FIRST_WORDS) for x in (words, _rare(words)))
            last = _columns(_rare(words), self._count, _LAST_WORDS, backwards=True)
            yield from (Words(x, True) for x in (*every, *rare, *last, *_with_earlier(rare)))
            yield from (Words(x, False) for x in _with_earlier(every))
            yield from (Words(a + "_" + b, False) for a, b in itertools.pairwise(every[1:]))
        yield Words(self._endings, False)

    def order(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each file's rank by its rare words, and a number for the first that recurs."""
        rare = _columns(_rare(self._runs), self._count, _FIRST_WORDS)
        ranks = []
        for column in (
            *self.folders(_COMMON),
            *rare,
            *_columns(self._runs, self._count, _FIRST_WORDS),
        ):
            codes, words = pd.factorize(column)
            padded = [word.zfill(24) if word.isdigit() else word for word in words]
            ranks.append(np.argsort(np.argsort(np.array(padded, object), kind="stable"))[codes])
        ranks = [x for x in ranks if x.any()] or [np.zeros(self._count, int)]
        return np.argsort(np.lexsort(ranks[::-1])), ranks[0]
