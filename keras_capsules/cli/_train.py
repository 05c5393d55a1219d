"""The `train` and `tune` commands."""

import contextlib
import functools
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_capsules import data, training
from keras_capsules._files import read_json, unused_paths
from keras_capsules._locking import FolderInUseError, locked
from keras_capsules.cli._importing import builder_in
from keras_capsules.cli._options import given
from keras_capsules.data import reload
from keras_capsules.models import ModelBuilder, find_backbone
from keras_capsules.training import (
    Recipe,
    RunFolder,
    check_recipe,
    check_size,
    is_built_in,
    is_chief,
    reload_run_data,
    resolve_model,
    stated_recipe_fields,
)


def _recipe(
    args: Namespace, plan: Path | None = None
) -> tuple[Recipe, ModelBuilder | None, dict[str, Any]]:
    """The recipe, the user's builder if there is one, and the data arguments.

    The options override --recipe, which overrides the `plan` of a run that is resumed.
    """
    options, build = given(args, Recipe), None
    file, colon, function = (args.model or "").rpartition(":")
    if colon:
        build = builder_in(Path(file), function)
        options["model"] = f"{Path(file).name}:{function}"
    elif function.endswith(".py"):
        raise ValueError(f"--model must also name the function to call, as in {function}:build.")
    named, loading = stated_recipe_fields(args.recipe) if args.recipe else ({}, {})
    stored, loading = stated_recipe_fields(plan) if plan else ({}, loading)
    if args.source is not None and loading.get("source") != os.path.realpath(args.source):
        # Another source: of the stored data arguments, only a resumed run's still apply.
        loading = loading if getattr(args, "resume", False) else {}
    arguments = {
        **stored.get("arguments", {}),
        **named.get("arguments", {}),
        **dict(args.set or []),
    }
    recipe = Recipe(**{**stored, **named, **options, "arguments": arguments})
    file, _, function = recipe.model.rpartition(":")
    for imported in args.imports:  # a stored label counts only for a file that the user named
        if build is None and imported.name == file:
            build = builder_in(imported, function)
    builder = resolve_model(recipe, build)[1]
    check_recipe(recipe, builder)  # before a long load
    if args.image_size and len(args.image_size) <= 3 and is_built_in(builder):
        check_size(args.image_size, recipe.batch_size)
    if recipe.folds:  # a fold's settings can start a new cross-validation
        loading.pop("fold", None)
    if plan is None:  # only a run that was begun so goes on without regard to copies
        loading.pop("copies", None)
    if recipe.backbone and plan is None and "large_image_size" not in loading:
        loading |= _photo_size(recipe.backbone, recipe.backbone_size)
    return recipe, build, {"seed": recipe.seed, **loading, **given(args, data.load)}


def _photo_size(backbone: str, side: int | None) -> dict[str, Any]:
    """Have large images loaded at the size in which the backbone sees them."""
    usual = find_backbone(backbone).size_for()
    size = [side] * 2 if side else usual
    return {"large_image_size": size} if len(size) == 2 else {}


def _default_name(recipe: Recipe, loading: dict[str, Any]) -> str:
    source = re.sub(r"\W+", "-", Path(loading.get("source") or "sample").stem or "data")
    return f"{source}-{recipe.model.replace('.py:', '-')}"


def train(args: Namespace) -> None:
    strategy, folder = training.distribution_strategy(), args.output_dir
    if folder is None and (args.resume or args.overwrite):
        raise ValueError("--resume and --overwrite need --output-dir, to say which run.")
    if folder is not None and is_chief(strategy):
        with locked(folder):  # refuse before a long load
            if not args.resume:
                RunFolder(folder).check_free(args.overwrite)
    resumed = args.resume and RunFolder(folder).plan.exists()
    recipe, build, loading = _recipe(args, RunFolder(folder).plan if resumed else None)
    if args.resume and "source" not in loading:
        raise ValueError(
            f"{folder} holds no run to resume: check the name. If it was stopped in its first "
            "seconds, repeat the command that started it. With DATA, --resume starts a run."
        )
    run = functools.partial(
        training.train,
        reload_run_data(read_json(RunFolder(folder).plan), loading, folder)
        if resumed
        else reload(loading),
        model=build,
        recipe=recipe,
        resume=args.resume,
        overwrite=args.overwrite,
        tensorboard=args.tensorboard,
        checkpoint_minutes=args.checkpoint_minutes,
        strategy=strategy,
    )
    if folder is not None:
        run(folder)
        return
    for free in unused_paths(Path("runs", _default_name(recipe, loading))):
        with contextlib.suppress(FolderInUseError):  # another command is starting in it
            run(free)
            return


def tune(args: Namespace) -> None:
    from keras_capsules import tuning

    recipe, build, loading = _recipe(args)
    folder = args.output_dir or Path("searches", _default_name(recipe, loading))
    with tuning.held(folder):  # refuse before a long load
        stored = tuning.stored_search(folder)
    tuning.search(
        reload_run_data(stored, loading, folder) if stored else reload(loading),
        folder,
        model=build,
        recipe=recipe,
        space=dict(args.space or []),
        algorithm=args.algorithm,
        max_trials=args.max_trials,
        final_epochs=args.final_epochs,
    )
