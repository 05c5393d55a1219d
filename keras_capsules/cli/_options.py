"""The options that several commands share: those of the data, `--output` and `--import`."""

import importlib.util
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import keras_capsules as kc
from keras_capsules._files import atomic_path, printable, unused_paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def options_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """Return the options that the user gave and that `function` takes."""
    names = inspect.signature(function).parameters
    return {k: v for k, v in vars(args).items() if k in names and v is not None}


def output_file(file: Path, option: str, suffixes: Sequence[str], overwrite: bool) -> Path:
    """Return `file` after checking that the command may write it."""
    if file.suffix.lower() not in suffixes or file.is_dir():
        raise ValueError(f"{option} must name a {' or '.join(suffixes)} file, not {file}.")
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another {option}, or pass --overwrite.")
    return file


def picture_path(args: Namespace, default_stem: str) -> Path:
    """Return the checked `--output`, or else a name that no file has yet."""
    if args.output:
        return output_file(args.output, "--output", (".png",), args.overwrite)
    paths = (path.with_suffix(".png") for path in unused_paths(Path(default_stem)))
    return next(path for path in paths if not path.exists())


def write_picture(figure: "Figure", path: Path) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(kc.plotting.render(figure, format="png", dpi=110))
    print(f"Wrote {printable(path)}")


def import_file(file: Path) -> ModuleType:
    """Run a Python file once, as `import` would from its folder. Only an option may name one."""
    if file.suffix != ".py" or not file.is_file():
        raise FileNotFoundError(f"{file} is not a Python file. Give its path, as in my_file.py.")
    path = file.resolve()
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    sys.path.append(str(path.parent))  # for the modules beside it, which may import it in turn
    # The module gets the file's name only if that hides no library.
    namesake = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
    name = path.stem if namesake and namesake.origin == str(path) else f"<{path}>"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise ValueError(
            f"{file} cannot be imported: {type(error).__name__}: {error}. --debug shows where."
        ) from error
    return module
