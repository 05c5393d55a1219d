"""The `explain` command."""

import functools
import re
from argparse import Namespace
from pathlib import Path

import numpy as np

from keras_capsules._files import atomic_path, is_occupied, printable, write_rows
from keras_capsules.cli._unlabelled_files import GivenSamples
from keras_capsules.evaluation import occlusion
from keras_capsules.models import decision_values
from keras_capsules.training import Ensemble

_MOST_SAMPLES = 1000
_INDEX = "maps.csv"
_OWN_FILES = re.compile(r"\d{4}-.*\.(png|npy)")


def explain(args: Namespace) -> None:
    from keras_capsules.plotting import saliency_maps

    folder: Path = args.output_dir
    _check_free(folder, args.overwrite)
    models = Ensemble(args.model)
    model, given = models.model, GivenSamples(args, models)
    if args.class_name not in (None, *model.class_names):
        raise ValueError(
            f"The model has no class {args.class_name!r}. It has: {', '.join(model.class_names)}."
        )
    samples = []
    for batch in given:
        samples += [x for x in zip(*batch, strict=True) if x[2].any()]
        if len(samples) > _MOST_SAMPLES:
            raise ValueError(f"`explain` takes at most {_MOST_SAMPLES:,} samples. Name fewer.")
    given.finish()

    rows: list[list[object]] = [["file", "class_name", "probability", "picture", "values"]]
    for old in folder.glob("*") if folder.is_dir() else ():
        if _OWN_FILES.fullmatch(old.name):
            old.unlink()
    write_rows(folder / _INDEX, rows)  # which marks the folder as ours
    for number, (name, sample, allowed) in enumerate(samples, start=1):
        found = models.answers(sample[None], allowed[None])
        label = int(
            decision_values(
                found["scores"], found["probabilities"], found.get("thresholds")
            ).argmax()
        )
        if args.class_name is not None:
            label = model.class_names.index(args.class_name)
        ask = functools.partial(models.probabilities, allowed=allowed)
        values = occlusion(ask, sample, label, model.multi_label)
        stem = f"{number:04}-" + re.sub(r"\W+", "-", Path(printable(name)).stem)[:40]
        with atomic_path(folder / f"{stem}.npy") as draft:
            np.save(draft, values)
        with atomic_path(folder / f"{stem}.png") as draft:
            saliency_maps([sample], [values], model.pixel_range).savefig(draft, dpi=200)
        probability = round(float(found["probabilities"][0, label]), 4)
        rows.append([name, model.class_names[label], probability, f"{stem}.png", f"{stem}.npy"])
        write_rows(folder / _INDEX, rows)
    print(f"Wrote {len(samples):,} map(s). {printable(folder / _INDEX)} lists them.")


def _check_free(folder: Path, overwrite: bool) -> None:
    if is_occupied(folder) and not (overwrite and (folder / _INDEX).is_file()):
        replace = ", or pass --overwrite" * (folder / _INDEX).is_file()
        raise FileExistsError(f"{folder} is not empty. Choose a new folder{replace}.")
