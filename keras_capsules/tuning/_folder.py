"""A search's folder: whose it is, and the run of its best setting."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from keras_capsules._files import is_occupied, read_json, unused_paths, write_json
from keras_capsules._locking import locked
from keras_capsules.training import _recipes
from keras_capsules.training._run_folder import RunFolder

IDENTITY = "search.json"


def is_worker() -> bool:
    distributed = "KERASTUNER_ORACLE_IP" in os.environ
    return distributed and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")


def held(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Workers write nothing, and share the chief's folder."""
    return contextlib.nullcontext() if is_worker() else locked(folder)


def stored_fingerprint(folder: Path) -> str | None:
    file = folder / IDENTITY
    return read_json(file)["fingerprint"] if file.is_file() else None


def claim(folder: Path, identity: dict[str, Any]) -> None:
    """Mark a new folder as this search's, or check that an old one is."""
    file = folder / IDENTITY
    if is_occupied(folder) and not file.is_file():
        raise FileExistsError(
            f"{folder} exists and is not a search folder. Choose a new or empty folder."
        )
    if not file.is_file():
        if not is_worker():
            write_json(file, identity)
        return
    content = read_json(file)
    content["settings"] = _recipes.stored_settings(content["settings"])
    for key, stored in content.items():
        if isinstance(stored, dict):  # a later release may add settings
            changed = {k: value for k, value in stored.items() if value != identity[key].get(k)}
            difference = changed and f"other {key} ({json.dumps(changed)})"
        else:
            what = {"fingerprint": "other data", "network": "another network"}
            difference = stored != identity.get(key) and what.get(key, f"the {stored} algorithm")
        if difference:
            raise ValueError(
                f"{folder} holds a search made with {difference}. It was left as it is. "
                "Repeat that search's options to resume it, or choose another folder."
            )


def for_best(folder: Path, settings: dict[str, Any]) -> Path:
    """The folder for the best setting's run. A run of another setting is moved aside."""
    run = RunFolder(folder / "best")
    with locked(run.path):  # released first, as Windows moves no folder with an open file
        outdated = (
            run.plan.exists() and _recipes.as_json(_recipes.load_recipe(run.plan)) != settings
        )
    if outdated:
        run.path.rename(next(unused_paths(folder / "earlier-best")))
    return run.path
