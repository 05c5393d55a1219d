"""From a command's options to a function's arguments."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def given(args: Namespace, function: Callable[..., object]) -> dict[str, Any]:
    """The options that the user gave and that `function` takes."""
    names = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in names and value is not None
    }


def checked_file(file: Path, option: str, endings: Sequence[str], overwrite: bool) -> Path:
    """One that the command is to write."""
    if file.suffix.lower() not in endings or file.is_dir():
        raise ValueError(f"{option} must name a {' or '.join(endings)} file, not {file}.")
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another {option}, or pass --overwrite.")
    return file
