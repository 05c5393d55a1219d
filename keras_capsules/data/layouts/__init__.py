"""The ways in which people store data, and the choice between them."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from keras_capsules import _checks
from keras_capsules.data import _paths
from keras_capsules.data._contract import Contents, Layout, Options
from keras_capsules.data._names import IMAGE_SUFFIXES, option, split_in_name
from keras_capsules.data.layouts._arrays import (
    Matlab,
    NoDataSetError,
    Npy,
    Npz,
    read_arrays_in_memory,
)
from keras_capsules.data.layouts._folders import FileNames, Folders
from keras_capsules.data.layouts._public_sets import (
    VIEWPOINTS,
    Idx,
    SmallNorb,
    TensorflowDatasets,
    apply_defaults,
)
from keras_capsules.data.layouts._scene import Patches, Scene, read_scene
from keras_capsules.data.layouts._tables import FileTable, Ucr, ValueTable, read_data_frame
from keras_capsules.data.tables import cached_table
from keras_capsules.data.tables._file_list import AmbiguousFileError, cached_file_list

InMemory: TypeAlias = pd.DataFrame | Mapping[str, Any] | tuple[Any, Any]
IN_MEMORY = "<data from Python>"  # what a run stores as the source of such data
SAMPLE = Path(__file__).parent.parent / "sample" / "fashion_mnist.npz"

# The first that claims a path reads it.
BUILT_IN = (
    *(TensorflowDatasets(), FileNames(), SmallNorb(), Scene(), Matlab(), Idx(), Npz(), Ucr()),
    *(FileTable(), ValueTable(), Npy(), Folders()),
)
# Besides the options for columns, only some layouts obey these.
_APPLIES_TO = {
    "label_pattern": "a folder of files",
    "viewpoints": "smallNORB only",
    "patch_size": "a scene",
}
_MAX_DATA_FILES = 6  # more arrays or tables than this are samples, and not splits

_registered: dict[str, Layout] = {}


def register_layout(layout: Layout) -> None:
    """Have `load` and the commands offer each path to a layout of yours, before the built-in ones.

    Registering a name again replaces its layout.

    Args:
        layout: An instance of your `Layout`.
    """
    if not isinstance(layout, Layout) or not isinstance(getattr(layout, "name", None), str):
        raise ValueError(
            f"`layout` must be an instance of a Layout with a `name`. Received: {layout!r}"
        )
    if layout.name in (known.name for known in BUILT_IN):
        raise ValueError(f"There is a layout named {layout.name!r} already. Choose another name.")
    _registered[layout.name] = layout


def read(source: object, options: Options, *, stored: bool = False) -> tuple[str, Contents]:
    """Return the name of the layout that applies, and what it finds.

    `stored` says that a run has read this source before, and knows its samples by their hashes.
    """
    if not isinstance(source, str | os.PathLike | None):
        for name in ("layout", *_APPLIES_TO):
            if getattr(options, name) is not None:
                raise ValueError(f"`{name}` applies to files, not to data in memory. Leave it out.")
        if isinstance(source, pd.DataFrame):
            return "data-frame", read_data_frame(source, options)
        return "arrays", apply_defaults(read_arrays_in_memory(source, options))
    path = SAMPLE if source is None else Path(source)
    try:
        return _read_path(path, options)
    except ValueError as error:
        if stored and isinstance(error, AmbiguousFileError) and options.layout is None:
            return read(path, dataclasses.replace(options, layout=FileTable.name))
        raise (ValueError(f"{error}{_offer_a_table(path)}") if path.is_dir() else error) from None
    finally:
        cached_table.cache_clear()
        cached_file_list.cache_clear()


def _offer_a_table(folder: Path) -> str:
    return (
        "\nA table of paths and labels is always accepted. Adapt these lines to make one:\n"
        f"    paths = sorted(pathlib.Path({str(folder.resolve())!r}).rglob('*.*'))\n"
        "    frame = pandas.DataFrame({'path': paths, 'label': [p.parent.name for p in paths]})\n"
        "    frame.to_csv('labels.csv', index=False)  # or keras_capsules.data.load(frame)"
    )


def _read_path(path: Path, options: Options) -> tuple[str, Contents]:
    """Try the layouts that claim a path. A stray array in a folder gives way to the next one."""
    errors: list[ValueError] = []
    for layout in _claiming_layouts(path, options):
        if errors and isinstance(layout, Folders):
            break
        try:
            _check_options(layout, path, options)
            return layout.name, apply_defaults(layout.read(path, options))
        except ValueError as error:
            loose = _loose_samples(path) if isinstance(layout, Matlab | Npy | ValueTable) else []
            errors.append(_paths.no_class_folders_error(path, loose) if loose else error)
            if not (path.is_dir() and isinstance(error, NoDataSetError)):
                break
    if errors:
        raise errors[0]
    raise ValueError(
        f"{path} is in no known format. Give a folder of samples for each class, a CSV or .xlsx "
        "table, or an .npz, .npy, IDX or .mat file. Unpack archives, and save other tables as CSV."
    )


def _loose_samples(path: Path) -> list[str]:
    """Return a folder's arrays or tables if they are too many to be its splits."""
    files = _paths.samples_among([str(file) for file in _paths.data_files(path, "")])
    loose = [file for file in files if not split_in_name(Path(file).stem)]
    are_many = len(loose) > _MAX_DATA_FILES
    return loose if are_many and not files[0].lower().endswith(IMAGE_SUFFIXES) else []


def _claiming_layouts(path: Path, options: Options) -> Iterator[Layout]:
    known = {**_registered, **{layout.name: layout for layout in BUILT_IN}}
    if options.layout is None:
        layouts = known.values() if path.exists() else BUILT_IN
        return (layout for layout in layouts if layout.claims(path, options))
    layout = known[_checks.one_of("layout", options.layout, known)]
    if not path.exists() and not isinstance(layout, TensorflowDatasets):
        raise FileNotFoundError(f"{path} does not exist.")
    return iter([layout])


def _check_options(layout: Layout, path: Path, options: Options) -> None:
    for name in (*FileTable.options, *_APPLIES_TO):
        if getattr(options, name) is None or name in layout.options:
            continue
        if name in _APPLIES_TO:
            raise ValueError(f"{option(name)} applies to {_APPLIES_TO[name]}, not to {path}.")
        raise ValueError(
            f"{option(name)} does not apply to {path}, whose layout is {layout.name!r}. Leave it "
            "out, or give the table that has the column."
        )
