"""From a command's options to a function's arguments."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any


def given(args: Namespace, function: Callable[..., object]) -> dict[str, Any]:
    """The options that the user gave and that `function` takes."""
    names = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in names and value is not None
    }
