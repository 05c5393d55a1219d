"""The ways in which people store data, and the choice between them."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from keras_capsules import _checks
from keras_capsules.data._contract import Contents, Layout, Options
from keras_capsules.data._names import PICTURES, option, split_in_name
from keras_capsules.data._sample_files import samples_among
from keras_capsules.data.layouts import _in_memory, _opening, _public_sets
from keras_capsules.data.layouts._arrays import Idx, Matlab, Npy, Npz
from keras_capsules.data.layouts._file_table import FileTable
from keras_capsules.data.layouts._folders import FileNames, Folders
from keras_capsules.data.layouts._in_memory import IN_MEMORY, InMemory
from keras_capsules.data.layouts._opening import rows_of
from keras_capsules.data.layouts._public_sets import VIEWPOINTS, SmallNorb, TensorflowDatasets
from keras_capsules.data.layouts._scene import Patches, Scene, read_scene
from keras_capsules.data.layouts._value_table import Ucr, ValueTable
from keras_capsules.data.tables import _named_files, _text
from keras_capsules.data.tables._named_files import AmbiguousFileError

SAMPLE = Path(__file__).parent.parent / "sample" / "fashion_mnist.npz"

# The first that claims a path reads it.
BUILT_IN = (
    *(TensorflowDatasets(), FileNames(), SmallNorb(), Scene(), Matlab(), Idx(), Npz(), Ucr()),
    *(FileTable(), ValueTable(), Npy(), Folders()),
)
_PARTICULAR = (
    *("file_column", "label_column", "split_column", "group_column", "label_separator"),
    *("label_pattern", "viewpoints", "patch_size"),
)

_OF_WHOLE_SETS, _MOST_SETS = ("matlab", "npy", "value-table"), 6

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
        for stated in ("layout", "label_pattern", "viewpoints", "patch_size"):
            if getattr(options, stated) is not None:
                raise ValueError(
                    f"`{stated}` applies to files, not to data in memory. Leave it out."
                )
        name, contents = _in_memory.read(source, options)
        return name, _public_sets.apply_defaults(contents, _public_sets.name_of(contents))
    path = SAMPLE if source is None else Path(source)
    try:
        return _read_path(path, options)
    except ValueError as error:
        if stored and isinstance(error, AmbiguousFileError) and options.layout is None:
            return read(path, dataclasses.replace(options, layout=FileTable.name))
        raise (ValueError(f"{error}{offer_of_a_table(path)}") if path.is_dir() else error) from None
    finally:
        _text.table_at.cache_clear()
        _named_files.named_files.cache_clear()


def offer_of_a_table(folder: Path) -> str:
    return (
        "\nA table of paths and labels is always accepted. Adapt these lines to make one:\n"
        f"    paths = sorted(pathlib.Path({str(folder.resolve())!r}).rglob('*.*'))\n"
        "    frame = pandas.DataFrame({'path': paths, 'label': [p.parent.name for p in paths]})\n"
        "    frame.to_csv('labels.csv', index=False)  # or keras_capsules.data.load(frame)"
    )


def _read_path(path: Path, options: Options) -> tuple[str, Contents]:
    """A stray array in a folder gives way to the next layout, unless that fails too."""
    errors: list[ValueError] = []
    for layout in _claiming(path, options):
        if errors and isinstance(layout, Folders):
            break
        try:
            for stated in _PARTICULAR:
                if getattr(options, stated) is not None and stated not in layout.options:
                    _refuse(stated, layout, path)
            contents = layout.read(path, options)
        except ValueError as error:
            loose = _loose_samples(path) if layout.name in _OF_WHOLE_SETS else []
            errors.append(_opening.without_class_folders(path, loose) if loose else error)
            if not (path.is_dir() and isinstance(error, _opening.NoDataSetError)):
                break
        else:
            return layout.name, _public_sets.apply_defaults(
                contents, _public_sets.name_of(contents)
            )
    if errors:
        raise errors[0]
    raise ValueError(
        f"{path} is in no known format. Give a folder of samples for each class, a CSV or .xlsx "
        "table, or an .npz, .npy, IDX or .mat file. Unpack archives, and save other tables as CSV."
    )


def _loose_samples(path: Path) -> list[str]:
    """Files that are too many to be the arrays or tables of splits."""
    if not path.is_dir():
        return []
    files = samples_among([str(file) for file in _opening.data_files(path, "")])
    loose = [file for file in files if not split_in_name(Path(file).stem)]
    return loose if len(loose) > _MOST_SETS and not files[0].lower().endswith(PICTURES) else []


def _claiming(path: Path, options: Options) -> Iterator[Layout]:
    known = {**_registered, **{layout.name: layout for layout in BUILT_IN}}
    if options.layout is None:
        layouts = known.values() if path.exists() else BUILT_IN
        return (layout for layout in layouts if layout.claims(path, options))
    layout = known[_checks.one_of("layout", options.layout, known)]
    if not path.exists() and not isinstance(layout, TensorflowDatasets):
        raise FileNotFoundError(f"{path} does not exist.")
    return iter([layout])


def _refuse(stated: str, layout: Layout, path: Path) -> None:
    if stated == "viewpoints":
        raise ValueError(f"`viewpoints` applies to smallNORB only, not to {path}.")
    if stated == "patch_size":
        raise ValueError(f"{option(stated)} applies to a scene, not to {path}.")
    if stated == "label_pattern":
        raise ValueError(f"{option(stated)} applies to a folder of files, not to {path}.")
    raise ValueError(
        f"{option(stated)} does not apply to {path}, whose layout is {layout.name!r}. Leave it "
        "out, or give the table that has the column."
    )
