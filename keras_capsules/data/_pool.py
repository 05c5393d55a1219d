"""All the samples of a source, before they are divided."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from keras_capsules.data._contract import Contents
from keras_capsules.data._resizing import Form
from keras_capsules.task import Samples

SPLITS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Roster:
    """What is known of each sample besides its values.

    Attributes:
        hashes, sketches: As in `_identity`. An unreadable file has an empty hash.
        copies: A number that each sample shares with its copies.
    """

    names: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    hashes: np.ndarray
    sketches: np.ndarray
    copies: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(None if x is None else x[rows] for x in vars(self).values()))  # type: ignore[arg-type]

    def without_copies(self) -> Self:
        return dataclasses.replace(self, copies=np.arange(len(self)))


@dataclasses.dataclass(frozen=True)
class Pool:
    """
    Attributes:
        given: The rows of each split that the source has itself.
        order: If neighbours overlap, the training rows in their original order.
        source: What the layout found, without its parts.
        arguments: Those with which `reload` gives it again.
        resident: Whether the splits may be held in memory.
    """

    images: Samples
    roster: Roster
    given: Mapping[str, np.ndarray]
    order: np.ndarray | None
    form: Form
    source: Contents
    layout: str
    arguments: dict[str, Any]
    resident: bool


@dataclasses.dataclass(frozen=True)
class Division:
    """The rows of each split, and why rows were dropped. Any others are beyond the limit."""

    rows: Mapping[str, np.ndarray]
    dropped: Mapping[int, str] = dataclasses.field(default_factory=dict)
