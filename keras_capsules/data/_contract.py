"""What a reader of one way to store data is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

COLUMN_PREFIX = "column: "  # in a table of samples, for the headings of a part's `columns`


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user has stated about the data: arguments of `load`, with None for the rest.

    Attributes:
        layout, sample_kind, image_size, file_column, label_column, split_column, group_column,
            label_separator, label_pattern, viewpoints, patch_size: As in `data.load`.
    """

    layout: str | None = None
    sample_kind: str | None = None
    image_size: tuple[int, ...] | None = None
    file_column: str | None = None
    label_column: str | Sequence[str] | None = None
    split_column: str | None = None
    group_column: str | None = None
    label_separator: str | None = None
    label_pattern: str | None = None
    viewpoints: str | None = None
    patch_size: int | None = None


@dataclass
class Part:
    """The samples of one split.

    Attributes:
        samples: An array with a row for each, or the path of each one's file. Or a function that,
            for ascending indices, yields each one's name and the bytes of its image file.
        labels: For each sample a name, a number, or a list of names. Or an array of 0/1 rows.
        groups: For each sample its patient, lesion or the like.
        order: If neighbours overlap, the indices in their original order. Other splits are then
            cut from the end in one piece.
        columns: Other values for each sample, by heading. `load` looks for groups there.
    """

    samples: Any
    labels: Any
    groups: Any = None
    order: Any = None
    columns: Mapping[str, Any] | None = None


@dataclass
class Contents:
    """What a layout found.

    Attributes:
        parts: Under `"train"`, and perhaps `"validation"` and `"test"`.
        class_names: What numbered labels stand for. By default the labels themselves, sorted.
        notes: Sentences that say which reading was taken.
        sample_kind: `"signal"`, `"image"` or `"volume"`, if the layout knows.
        augment: The default augmentation, if the usual one does not suit.
        digits: Refuse mirroring.
        standardize: Have runs standardise each sample.
        crop: Train on random squares of this side, and score the central one.
        group_heading: The column or array that the groups come from, if the user did not name it.
            `load` then treats them as one of a part's `columns`.
    """

    parts: dict[str, Part]
    class_names: Sequence[str] | None = None
    notes: list[str] = field(default_factory=list)
    sample_kind: str | None = None
    augment: tuple[str, ...] | None = None
    digits: bool = False
    standardize: bool = False
    crop: int | None = None
    group_heading: str | None = None


class Layout:
    """One way to store labelled data. Subclass it, and pass an instance to `register_layout`.

    Attributes:
        name: For `layout=` and `--layout`.
        options: Which of the column options and `viewpoints` it obeys. `load` objects to others.
    """

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()

    def claims(self, path: Path, options: Options) -> bool:
        """Return whether a file or folder, which exists, is stored this way.

        Args:
            path: The file or folder that the user named.
            options: What the user has stated about it.
        """
        raise NotImplementedError

    def read(self, path: Path, options: Options) -> Contents:
        """Find the samples and their labels. Raise a `ValueError` that names the remedy.

        Args:
            path: The file or folder that the user named.
            options: What the user has stated about it.
        """
        raise NotImplementedError
