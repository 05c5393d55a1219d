"""The user's own code. It runs only when a flag names its file."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from keras_capsules.models import ModelBuilder


def import_file(file: Path) -> ModuleType:
    """Run a Python file once, as `import` would from its folder."""
    if file.suffix != ".py" or not file.is_file():
        raise FileNotFoundError(f"{file} is not a Python file. Give its path, as in my_file.py.")
    path = file.resolve()
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    sys.path.append(str(path.parent))  # for the modules beside it, which may import it in turn
    usual = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
    name = path.stem if usual and usual.origin == str(path) else f"<{path}>"  # hides no library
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


def builder_in(file: Path, name: str) -> ModelBuilder:
    module = import_file(file)
    if not callable(build := getattr(module, name, None)):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise ValueError(
            f"{file} has no function {name!r}. It defines: {', '.join(own) or 'none'}."
        )
    return build
