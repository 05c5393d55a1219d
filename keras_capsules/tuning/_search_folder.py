"""A search's folder: whose it is, and the run of its best setting."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from keras_capsules import _migrate
from keras_capsules._files import is_occupied, read_json, unused_paths, write_json
from keras_capsules._locking import locked
from keras_capsules.training import RunFolder, Settings

IDENTITY = "search.json"


def is_worker() -> bool:
    distributed = "KERASTUNER_ORACLE_IP" in os.environ
    return distributed and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")


def held(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Workers write nothing, and share the chief's folder."""
    return contextlib.nullcontext() if is_worker() else locked(folder)


def stored_search(folder: Path) -> dict[str, Any] | None:
    """What `claim` wrote, if it has."""
    file = folder / IDENTITY
    return read_json(file) if file.is_file() else None


def claim(folder: Path, settings: Settings, identity: dict[str, Any]) -> None:
    """Mark a new folder as this search's, or check that an old one is."""
    if (stored := stored_search(folder)) is None:
        if is_occupied(folder):
            raise FileExistsError(
                f"{folder} exists and is not a search folder. Choose a new or empty folder."
            )
        if not is_worker():
            write_json(folder / IDENTITY, {**identity, "settings": settings.as_json()})
        return
    remedy = "Repeat that search's options to resume it, or choose another folder."
    space = {k: rule for k, rule in stored["space"].items() if rule != identity["space"].get(k)}
    changed = Settings.stored_in(stored, settings.sample_kind).differences(settings)
    if stored["fingerprint"] != identity["fingerprint"]:
        difference, remedy = "other data", _migrate.explain_other_samples(stored) or remedy
    elif space:
        difference = f"other space ({json.dumps(space)})"
    elif stored["algorithm"] != identity["algorithm"]:
        difference = f"the {stored['algorithm']} algorithm"
    elif changed:
        difference = f"other settings ({json.dumps({k: x[0] for k, x in changed.items()})})"
    elif stored.get("network") not in (None, identity.get("network")):
        difference = "another network"
    else:
        return
    raise ValueError(
        f"{folder} holds a search made with {difference}. It was left as it is. {remedy}"
    )


def for_best(folder: Path, settings: Settings) -> RunFolder:
    """The folder for the best setting's run. A run of another setting is moved aside."""
    run = RunFolder(folder / "best")
    with locked(run.path):  # released first, as Windows moves no folder with an open file
        plan = read_json(run.plan) if run.plan.exists() else None
        outdated = plan and Settings.stored_in(plan, settings.sample_kind).differences(settings)
    if outdated:
        run.path.rename(next(unused_paths(folder / "earlier-best")))
    return run
