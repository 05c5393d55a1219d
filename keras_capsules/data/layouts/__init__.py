"""The ways in which people store data, and the choice between them."""

from pathlib import Path

from keras_capsules import _checks
from keras_capsules.data._contract import Contents, Layout, Options
from keras_capsules.data._names import PICTURES, option, split_in_name
from keras_capsules.data._sample_files import samples_among
from keras_capsules.data.layouts import _known, _opening
from keras_capsules.data.layouts._arrays import Npy, Npz
from keras_capsules.data.layouts._file_names import FileNames
from keras_capsules.data.layouts._file_table import FileTable
from keras_capsules.data.layouts._folders import Folders
from keras_capsules.data.layouts._idx import Idx
from keras_capsules.data.layouts._matlab import Matlab
from keras_capsules.data.layouts._smallnorb import SmallNorb
from keras_capsules.data.layouts._tfds import TensorflowDatasets
from keras_capsules.data.layouts._ucr import Ucr
from keras_capsules.data.layouts._value_table import ValueTable

SAMPLE = Path(__file__).parent.parent / "sample" / "fashion_mnist.npz"

# The first that claims a path reads it.
BUILT_IN = (
    *(TensorflowDatasets(), FileNames(), SmallNorb(), Matlab(), Idx(), Npz(), Ucr()),
    *(FileTable(), ValueTable(), Npy(), Folders()),
)
_PARTICULAR = (
    *("file_column", "label_column", "split_column", "group_column", "label_separator"),
    *("label_pattern", "viewpoints"),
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


def read(name: str | None, options: Options) -> tuple[str, Contents]:
    """The name of the layout that applies, and what it finds."""
    path = SAMPLE if name is None else Path(name)
    layout = _chosen(path, options)
    for stated in _PARTICULAR:
        if getattr(options, stated) is not None and stated not in layout.options:
            _refuse(stated, layout, path)
    try:
        contents = layout.read(path, options)
    except ValueError:
        if layout.name in _OF_WHOLE_SETS and (loose := _loose_samples(path)):
            raise _opening.without_class_folders(path, loose) from None
        raise
    return layout.name, _known.apply_defaults(contents, _known.name_of(contents))


def _loose_samples(path: Path) -> list[str]:
    """Files that are too many to be the arrays or tables of splits."""
    if not path.is_dir():
        return []
    files = samples_among([str(file) for file in _opening.data_files(path, "")])
    loose = [file for file in files if not split_in_name(Path(file).stem)]
    return loose if len(loose) > _MOST_SETS and not files[0].lower().endswith(PICTURES) else []


def _chosen(path: Path, options: Options) -> Layout:
    known = {**_registered, **{layout.name: layout for layout in BUILT_IN}}
    if options.layout is not None:
        layout = known[_checks.choice("layout", options.layout, known)]
        if not path.exists() and not isinstance(layout, TensorflowDatasets):
            raise FileNotFoundError(f"{path} does not exist.")
        return layout
    for layout in known.values() if path.exists() else BUILT_IN:
        if layout.claims(path, options):
            return layout
    raise ValueError(
        f"{path} is in no known format. Give a folder of samples for each class, a CSV or .xlsx "
        "table, or an .npz, .npy, IDX or .mat file. Unpack archives, and save other tables as CSV."
    )


def _refuse(stated: str, layout: Layout, path: Path) -> None:
    if stated == "viewpoints":
        raise ValueError(f"`viewpoints` applies to smallNORB only, not to {path}.")
    if stated == "label_pattern":
        raise ValueError(f"{option(stated)} applies to a folder of files, not to {path}.")
    raise ValueError(
        f"{option(stated)} does not apply to {path}, whose layout is {layout.name!r}. Leave it "
        "out, or give the table that has the column."
    )
