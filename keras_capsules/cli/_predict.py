"""The `predict` and `explain` commands, which take samples without labels."""

import functools
import itertools
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import keras_capsules as kc
from keras_capsules import data
from keras_capsules._files import atomic_path, csv_line, is_occupied, printable, write_rows
from keras_capsules.cli._model_data import UNCALIBRATED, check_scale, sample_spec
from keras_capsules.cli._options import output_file, picture_path, write_picture
from keras_capsules.data import Unlabelled
from keras_capsules.evaluation import occlusion, predicted_rows
from keras_capsules.export import SCORING_BATCH, Outputs
from keras_capsules.models import UNFAMILIAR_BELOW, decision_values
from keras_capsules.task import Task, rescale
from keras_capsules.training import Ensemble

_ANGLE_COLUMNS = {"angles": "angle", "angle_certainty": "angle_certainty"}
_CHUNK_SIZE = 256  # samples that are checked together
_PATCHES_PER_BATCH, _PATCHES_TO_CHECK = 4096, 512
_MAX_MAPS = 1000


def predict(args: Namespace) -> None:
    ensemble = Ensemble(args.model)
    model = ensemble.model
    if model.reading and model.reading.resize == "patch":
        _predict_scene(args, ensemble)
        return
    if args.output:
        raise ValueError(
            "--output is for the map of a scene. Redirect the table, as in > file.csv."
        )
    if args.probabilities and model.calibration is None:
        warnings.warn(UNCALIBRATED, stacklevel=1)
    has_header = False
    for files, samples, allowed in _read_batches(args, ensemble):
        columns = _columns(args, model, ensemble.answers(samples, allowed))
        names, values = zip(*columns, strict=True)
        if not has_header:
            sys.stdout.write(csv_line(["file", *names, *["models"] * ensemble.is_study]))
        has_header = True
        for file, count, *cells in zip(files, allowed.sum(axis=1).tolist(), *values, strict=True):
            cells = cells if count else [""] * len(cells)
            sys.stdout.write(csv_line([file, *cells, *[count] * ensemble.is_study]))
    if not has_header:
        sys.stdout.write(csv_line(["file", "class_name", "score"]))


def _columns(args: Namespace, model: Task, outputs: Outputs) -> list[tuple[str, list[object]]]:
    """Return the heading and the cells of each column of the table, for one batch."""

    def rounded(numbers: np.ndarray) -> list[object]:
        return [round(float(x), 4) for x in numbers]

    values, names = _decision_values(outputs), model.class_names
    best, predicted = (
        (np.arange(len(values)), values.argmax(axis=1)),
        predicted_rows(values, model.multi_label),
    )
    labels: list[object] = ["|".join(itertools.compress(names, row)) for row in predicted]
    columns = [("class_name", labels), ("score", rounded(outputs["scores"][best]))]
    if model.calibration:
        columns.append(("probability", rounded(outputs["probabilities"][best])))
    if "familiarity" in outputs:
        columns.append(("familiarity", rounded(outputs["familiarity"])))
        columns.append(("unfamiliar", [int(x < UNFAMILIAR_BELOW) for x in outputs["familiarity"]]))
    columns += [
        (name, rounded(outputs[k][best])) for k, name in _ANGLE_COLUMNS.items() if k in outputs
    ]
    if args.scores:
        columns += zip(names, map(rounded, outputs["scores"].T), strict=True)
    if args.probabilities:
        headings = (f"probability_{name}" for name in names)
        columns += zip(headings, map(rounded, outputs["probabilities"].T), strict=True)
    return columns


def _predict_scene(args: Namespace, ensemble: Ensemble) -> None:
    """Write a class for each pixel of a scene, as an array and as a picture."""
    if len(args.images) > 1 or args.scores or args.probabilities:
        raise ValueError(
            "This model maps one scene at a time, without --scores and --probabilities."
        )
    model, (file,) = ensemble.model, args.images
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist.")
    picture = picture_path(args, f"{file.stem.replace('.', '-')}-classes")
    array = output_file(picture.with_suffix(".npy"), "--output", (".npy",), args.overwrite)
    if array.resolve() == file.resolve() or (array.exists() and np.load(array, "r").ndim != 2):
        raise FileExistsError(
            f"{array} is no map of classes, so it is not replaced. Choose another --output."
        )
    cube = data.read_scene(file, model.image_shape[-1])
    patches = data.Patches(cube, np.indices(cube.shape[:2]).reshape(2, -1), model.image_shape[0])
    check_scale(args, model, patches[:: -(-len(patches) // _PATCHES_TO_CHECK)], file)
    best = []
    for start in range(0, len(patches), _PATCHES_PER_BATCH):
        batch = patches[start : start + _PATCHES_PER_BATCH]
        outputs = ensemble.answers(batch, np.ones((len(batch), len(ensemble.members)), bool))
        best.append(_decision_values(outputs).argmax(axis=1))
    classes = np.concatenate(best).reshape(cube.shape[:2])
    with atomic_path(array) as draft:  # the classes are named for their numbers in the training map
        np.save(draft, np.array(model.class_names).astype("int32")[classes])
    print(f"Wrote {printable(array)}")
    write_picture(kc.plotting.class_map(classes, model.class_names), picture)


def explain(args: Namespace) -> None:
    folder, index = args.output_dir, args.output_dir / "maps.csv"
    if is_occupied(folder) and not (args.overwrite and index.is_file()):
        alternative = ", or pass --overwrite" if index.is_file() else ""
        raise FileExistsError(f"{folder} is not empty. Choose a new folder{alternative}.")
    ensemble = Ensemble(args.model)
    model, classes = ensemble.model, ensemble.model.class_names
    if args.class_name not in (None, *classes):
        raise ValueError(
            f"The model has no class {args.class_name!r}. It has: {', '.join(classes)}."
        )
    samples = []
    for batch in _read_batches(args, ensemble):
        samples += [(name, x, mask) for name, x, mask in zip(*batch, strict=True) if mask.any()]
        if len(samples) > _MAX_MAPS:
            raise ValueError(f"`explain` takes at most {_MAX_MAPS:,} samples. Name fewer.")

    for old in folder.glob("*"):
        if re.fullmatch(r"\d{4}-.*\.(png|npy)", old.name):
            old.unlink()
    rows: list[list[object]] = [["file", "class_name", "probability", "picture", "values"]]
    write_rows(index, rows)  # which marks the folder as one that may be overwritten
    for number, (name, sample, allowed) in enumerate(samples, start=1):
        outputs = ensemble.answers(sample[None], allowed[None])
        predicted = int(_decision_values(outputs).argmax())
        label = predicted if args.class_name is None else classes.index(args.class_name)
        scorer = functools.partial(ensemble.probabilities, allowed=allowed)
        values = occlusion(scorer, sample, label, model.multi_label)
        stem = f"{number:04}-" + re.sub(r"\W+", "-", Path(printable(name)).stem)[:40]
        with atomic_path(folder / f"{stem}.npy") as draft:
            np.save(draft, values)
        with atomic_path(folder / f"{stem}.png") as draft:
            kc.plotting.saliency_maps([sample], [values], model.pixel_range).savefig(draft, dpi=200)
        probability = round(float(outputs["probabilities"][0, label]), 4)
        rows.append([name, classes[label], probability, f"{stem}.png", f"{stem}.npy"])
        write_rows(index, rows)
    print(f"Wrote {len(samples):,} map(s). {printable(index)} lists them.")


def _decision_values(outputs: Outputs) -> np.ndarray:
    return decision_values(outputs["scores"], outputs["probabilities"], outputs.get("thresholds"))


def _read_batches(
    args: Namespace, ensemble: Ensemble
) -> Iterator[tuple[list[str], np.ndarray, np.ndarray]]:
    """Yield the samples' names, their values in the model's range, and `Ensemble.allowed`.

    Samples that get no prediction are reported after the last batch.
    """
    model, spec, unreadable = ensemble.model, sample_spec(ensemble.model), []
    files = [file for path in args.images for file in data.find_sample_files(path, spec)]

    def read_files() -> Iterator[Unlabelled]:
        for file in files:
            try:
                samples = data.read_unlabelled(file, spec, model.pixel_range, ensemble.is_study)
                while chunk := list(itertools.islice(samples, _CHUNK_SIZE)):
                    if chunk[0].values.dtype != np.uint8:  # one dark photo is no mistake
                        check_scale(args, model, np.stack([x.values for x in chunk]), str(file))
                    yield from chunk
            except data.UnreadableImageError as error:
                unreadable.append(f"  {error}")

    remaining, is_first, num_seen = read_files(), True, 0
    batch_size = _CHUNK_SIZE if ensemble.is_study else SCORING_BATCH
    while batch := list(itertools.islice(remaining, batch_size)):
        values = np.stack([rescale(x.values, model.pixel_range).astype("float32") for x in batch])
        if is_first or len(batch) >= SCORING_BATCH:  # a few last photos may all be dark
            check_scale(args, model, values, batch[0].name + " and what follows" * (len(batch) > 1))
        allowed, is_first = ensemble.allowed(batch), False
        num_seen += int((~allowed.any(axis=1)).sum())
        yield [x.name for x in batch], values, allowed
    if num_seen:
        warnings.warn(
            f"{num_seen:,} sample(s) got no answer, as each of the study's models has learned from "
            "them. For an answer that is no test, name one of its runs.",
            stacklevel=1,
        )
    if unreadable:
        message = "\n".join([f"{len(unreadable)} image(s) cannot be read:", *unreadable])
        if not args.skip_unreadable:
            raise ValueError(f"{message}\nRepair or remove them, or pass --skip-unreadable.")
        warnings.warn(message, stacklevel=1)
