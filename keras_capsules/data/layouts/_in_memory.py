"""Data that is passed in Python: a DataFrame of paths and labels, a dict of arrays, or `(x, y)`."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import class_name, listing, split_in_name
from keras_capsules.data.layouts import _arrays, _file_table, _opening

InMemory: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any]
IN_MEMORY = "<data from Python>"
"""What a run stores as the source of such data."""


def read(source: object, options: Options) -> tuple[str, Contents]:
    if isinstance(source, pd.DataFrame):
        return "data-frame", _of_frame(source, options)
    if isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], tuple):
        source = {"x": source[0], "y": source[1]}
    if not isinstance(source, Mapping):
        raise ValueError(
            "`source` must be a path, a DataFrame of paths and labels, a dict of arrays, or "
            '(x, y). For splits of your own, name the arrays "x_train", "y_test" and so on. '
            f"Received: {type(source).__name__}"
        )
    arrays = {str(name): np.asarray(array) for name, array in source.items()}
    contents = _arrays.from_named(list(arrays), arrays.__getitem__, "The data", options)
    for part in contents.parts.values():
        if part.labels.dtype == object and pd.isna(part.labels).any():
            raise ValueError("The labels hold missing values. Label or remove those samples.")
        if part.columns and "groups" in part.columns:
            part.groups = part.columns["groups"]
    return "arrays", contents


def _of_frame(frame: pd.DataFrame, options: Options) -> Contents:
    frame = frame.rename(columns=str).astype(object)
    titles = {title.strip().casefold(): title for title in frame.columns}
    if len(titles) < len(frame.columns):
        raise ValueError(f"The DataFrame has a column twice: {listing(list(frame))}. Rename one.")

    def take(usual: str, stated: Any, needed: bool = False) -> Any:
        title = (
            titles.pop((stated or usual).casefold(), None)
            if isinstance(stated or usual, str)
            else None
        )
        if title is None and (needed or stated not in (None, "none")):
            raise ValueError(
                f"The DataFrame has no column {stated or usual!r}, only {listing(list(frame))}. It "
                "needs the columns path and label, or `file_column` and `label_column`."
            )
        if title and (missing := frame[title].isna()).any() and usual != "group":
            raise ValueError(
                f"The DataFrame's row {missing.idxmax()!r} has no {title}. Complete or remove it."
            )
        return title and frame[title]

    def texts(column: pd.Series) -> np.ndarray:
        return np.array(["" if pd.isna(value) is True else class_name(value) for value in column])

    def names_in(cell: Any) -> list[str]:
        if isinstance(cell, str) and options.label_separator not in (None, "none"):
            cell = cell.split(options.label_separator)
        return [class_name(x) for x in (cell if pd.api.types.is_list_like(cell) else [cell])]

    paths, labels = (
        take("path", options.file_column, True),
        take("label", options.label_column, True),
    )
    groups, splits = take("group", options.group_column), take("split", options.split_column)
    if not len(frame) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ValueError(
            "The DataFrame must have a row for each sample, with the path of its file. Pass "
            "samples that are in memory as (x, y)."
        )
    part = Part(
        np.array([os.path.abspath(path) for path in paths], object),
        list(map(names_in, labels)),
        None if groups is None else texts(groups),
        columns={title: texts(frame[title]) for title in titles.values()},
    )
    if splits is not None:
        meanings = {cell: split_in_name(str(cell)) for cell in splits.unique()}
        if unknown := [cell for cell, meaning in meanings.items() if not meaning]:
            raise ValueError(
                f"The DataFrame's splits must be train, validation or test, not {listing(unknown)}."
            )
        splits = splits.map(meanings).to_numpy()
    rows = _opening.Rows(
        part, splits, f"Columns of the DataFrame: files {paths.name!r}; labels {labels.name!r}."
    )
    return _file_table.one_row_for_each_file(
        _opening.joined({"train": "The DataFrame"}, lambda *_: rows), "The DataFrame"
    )
