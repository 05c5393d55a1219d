"""The `train` and `tune` commands."""

import contextlib
import functools
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras_capsules as kc
from keras_capsules import data, training
from keras_capsules._files import FolderInUseError, locked, read_json, unused_paths
from keras_capsules.cli._options import import_file, options_for
from keras_capsules.models import ModelBuilder, find_backbone
from keras_capsules.training import Recipe, RunFolder


def train(args: Namespace) -> None:
    strategy, folder = training.distribution_strategy(), args.output_dir
    if folder is None and (args.resume or args.overwrite):
        raise ValueError("--resume and --overwrite need --output-dir, to say which run.")
    if folder is not None and training.is_chief(strategy):
        with locked(folder):  # refuse before a long load
            if not args.resume:
                RunFolder(folder).check_free(args.overwrite)
    plan = RunFolder(folder).plan if args.resume and RunFolder(folder).plan.exists() else None
    recipe, build, loading = _resolve_options(args, plan)
    if args.resume and "source" not in loading:
        raise ValueError(
            f"{folder} holds no run to resume: check the name. If it was stopped in its first "
            "seconds, repeat the command that started it. With DATA, --resume starts a run."
        )
    if plan:
        loaded = training.reload_run_data(read_json(plan), loading, folder)
    else:
        loaded = data.reload(loading)
    train_in = functools.partial(
        training.train,
        loaded,
        model=build,
        recipe=recipe,
        resume=args.resume,
        overwrite=args.overwrite,
        tensorboard=args.tensorboard,
        checkpoint_minutes=args.checkpoint_minutes,
        strategy=strategy,
    )
    if folder is not None:
        train_in(folder)
        return
    for unused in unused_paths(Path("runs", _default_name(recipe, loading))):
        with contextlib.suppress(FolderInUseError):  # another command is starting in it
            train_in(unused)
            return


def tune(args: Namespace) -> None:
    recipe, build, loading = _resolve_options(args)
    folder = args.output_dir or Path("searches", _default_name(recipe, loading))
    with kc.tuning.lock_search_folder(folder):  # refuse before a long load
        stored = kc.tuning.stored_search(folder)
    kc.tuning.search(
        training.reload_run_data(stored, loading, folder) if stored else data.reload(loading),
        folder,
        model=build,
        recipe=recipe,
        space=dict(args.space or []),
        algorithm=args.algorithm,
        max_trials=args.max_trials,
        final_epochs=args.final_epochs,
    )


def _resolve_options(
    args: Namespace, plan: Path | None = None
) -> tuple[Recipe, ModelBuilder | None, dict[str, Any]]:
    """Return the recipe, the user's function that builds the model if any, and `load`'s arguments.

    The options override --recipe, which overrides the `plan` of a run that is resumed.
    """
    options, build = options_for(Recipe, args), None
    file, colon, function = (args.model or "").rpartition(":")
    if colon:
        build = _import_builder(Path(file), function)
        options["model"] = f"{Path(file).name}:{function}"
    elif function.endswith(".py"):
        raise ValueError(f"--model must also name the function to call, as in {function}:build.")
    named, loading = training.read_recipe_fields(args.recipe) if args.recipe else ({}, {})
    stored, loading = training.read_recipe_fields(plan) if plan else ({}, loading)
    if args.source is not None and loading.get("source") != os.path.realpath(args.source):
        # With another source, only a resumed run's data arguments still apply.
        loading = loading if getattr(args, "resume", False) else {}
    arguments = stored.get("arguments", {}) | named.get("arguments", {}) | dict(args.set or [])
    recipe = Recipe(**{**stored, **named, **options, "arguments": arguments})
    file, _, function = recipe.model.rpartition(":")
    for imported in args.imports:  # a stored model's file is run only if the user names it
        if build is None and imported.name == file:
            build = _import_builder(imported, function)
    builder = training.resolve_model(recipe, build)[1]
    training.check_recipe(recipe, builder)  # before a long load
    if args.image_size and len(args.image_size) <= 3 and training.is_built_in(builder):
        training.check_size(args.image_size, recipe.batch_size)
    if recipe.folds:  # a fold's settings can start a new cross-validation
        loading.pop("fold", None)
    if plan is None:  # only a run that has already begun may go on without regard to copies
        loading.pop("copies", None)
    if recipe.backbone and plan is None and "large_image_size" not in loading:
        default_size = find_backbone(recipe.backbone).size_for()
        size = [recipe.backbone_size] * 2 if recipe.backbone_size else default_size
        if len(size) == 2:  # load large images at the size at which the backbone sees them
            loading["large_image_size"] = size
    return recipe, build, {"seed": recipe.seed, **loading, **options_for(data.load, args)}


def _import_builder(file: Path, name: str) -> ModelBuilder:
    module = import_file(file)
    if callable(build := getattr(module, name, None)):
        return build
    names = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    raise ValueError(f"{file} has no function {name!r}. It defines: {', '.join(names) or 'none'}.")


def _default_name(recipe: Recipe, loading: dict[str, Any]) -> str:
    source = re.sub(r"\W+", "-", Path(loading.get("source") or "sample").stem or "data")
    return f"{source}-{recipe.model.replace('.py:', '-')}"
