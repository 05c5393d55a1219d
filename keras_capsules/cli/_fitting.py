"""The `train` and `tune` commands."""

import dataclasses
import inspect
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_capsules import data, training
from keras_capsules._files import unused_path
from keras_capsules.cli._importing import builder_in
from keras_capsules.training._choosing import choose
from keras_capsules.training._recipes import Recipe, check_settings, read_recipe
from keras_capsules.training._run_folder import RunFolder


def given(args: Namespace, function: Any) -> dict[str, Any]:
    """The options that the user gave and that `function` takes."""
    names = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in names and value is not None
    }


def _settings(args: Namespace, stored: Path | str | None) -> tuple[Recipe, Any, dict[str, Any]]:
    """The recipe, the user's builder if there is one, and the data arguments.

    The options override what is stored.
    """
    options, build = given(args, Recipe), None
    file, colon, function = (args.model or "").rpartition(":")
    if colon:
        build = builder_in(Path(file), function)
        options["model"] = f"{Path(file).name}:{function}"
    elif function.endswith(".py"):
        raise ValueError(f"--model must also name the function to call, as in {function}:build.")
    recipe, loading = read_recipe(stored) if stored else (Recipe(), {})
    if args.source is not None and loading.get("source") != os.path.realpath(args.source):
        # Another source: of the stored data arguments, only a resumed run's still apply.
        loading = loading if getattr(args, "resume", False) else {}
    arguments = {**recipe.arguments, **dict(args.set or [])}
    recipe = dataclasses.replace(recipe, **options, arguments=arguments)
    file, _, function = recipe.model.rpartition(":")
    for imported in args.imports:  # a stored label counts only for a file that the user named
        if build is None and imported.name == file:
            build = builder_in(imported, function)
    check_settings(choose(recipe, build)[1], arguments)  # before a long load
    return recipe, build, {"seed": recipe.seed, **loading, **given(args, data.load)}


def _default_name(recipe: Recipe, loading: dict[str, Any]) -> str:
    source = re.sub(r"\W+", "-", Path(loading.get("source") or "sample").stem or "data")
    return f"{source}-{recipe.model.replace('.py:', '-')}"


def train(args: Namespace) -> None:
    strategy = training.distribution_strategy()
    stored = args.recipe
    if args.output_dir and args.resume and RunFolder(args.output_dir).plan.exists():
        stored = RunFolder(args.output_dir).plan
    recipe, build, loading = _settings(args, stored)
    if args.output_dir is None and (args.resume or args.overwrite):
        raise ValueError("--resume and --overwrite need --output-dir, to say which run.")
    folder = args.output_dir or unused_path(Path("runs", _default_name(recipe, loading)))
    if not args.resume and strategy.cluster_resolver is None:
        RunFolder(folder).check({}, resume=False, overwrite=args.overwrite)  # before a long load
    training.train(
        data.load(**loading),
        folder,
        model=build,
        recipe=recipe,
        resume=args.resume,
        overwrite=args.overwrite,
        tensorboard=args.tensorboard,
        checkpoint_minutes=args.checkpoint_minutes,
        strategy=strategy,
    )


def tune(args: Namespace) -> None:
    from keras_capsules import tuning

    recipe, build, loading = _settings(args, args.recipe)
    tuning.search(
        data.load(**loading),
        args.output_dir or Path("searches", _default_name(recipe, loading)),
        model=build,
        recipe=recipe,
        space=dict(args.space or []),
        algorithm=args.algorithm,
        max_trials=args.max_trials,
        final_epochs=args.final_epochs,
    )
