"""The `export` command."""

from argparse import Namespace
from typing import Any

import keras

from keras_capsules import data, export_onnx, export_saved_model, export_tflite
from keras_capsules._files import atomic_path, printable
from keras_capsules.cli import _model_data
from keras_capsules.cli._options import options_for
from keras_capsules.data import IN_MEMORY, reload
from keras_capsules.export import CALIBRATED
from keras_capsules.models import load_model, save_model
from keras_capsules.task import rescale, task_of
from keras_capsules.training import DataMismatchError


def export(args: Namespace) -> None:
    model, suffix = load_model(args.model), args.output.suffix.lower()
    if suffix == ".tflite":
        export_tflite(
            model,
            args.output,
            any_size=args.any_size,
            target=args.target,
            quantization=args.quantization,
            max_accuracy_loss=args.max_accuracy_loss,
            overwrite=args.overwrite,
            **_tflite_samples(args, model),
        )
    elif args.quantization or args.source or args.target:
        raise ValueError(
            "--quantization, --target and --data apply to an OUTPUT that ends in .tflite."
        )
    elif suffix == ".onnx":
        export_onnx(model, args.output, any_size=args.any_size, overwrite=args.overwrite)
    elif args.any_size:
        raise ValueError("--any-size applies to .tflite and .onnx. A SavedModel has `from_image`.")
    elif suffix != ".keras":
        export_saved_model(model, args.output, overwrite=args.overwrite)
    elif args.output.exists():
        raise FileExistsError(
            f"{args.output} exists, and a Keras model is never replaced. Choose a new name."
        )
    else:
        with atomic_path(args.output) as draft:
            save_model(model, draft)
        print(f"Wrote {printable(args.output)}, without the optimiser's state.")


def _tflite_samples(args: Namespace, model: keras.Model) -> dict[str, Any]:
    """Return the arguments of `export_tflite` that hold samples to calibrate and check it on.

    The samples that a run has kept save loading the data, but int8 is calibrated on more if it can.
    """
    has_samples = model.check_samples is not None
    needs_more = args.quantization and (args.quantization in CALIBRATED or not has_samples)
    if not (args.source or needs_more):
        return {}
    task, options, has_labels = task_of(model), options_for(data.load, args), True
    try:
        folder = _model_data.matching_run(args)
        run_data = _model_data.load_run_data(args, folder) if folder else None
    except DataMismatchError as error:  # its samples are still typical, but its classes may differ
        source = {} if error.source == IN_MEMORY else {"source": error.source}
        run_data, options, has_labels = None, source | options, False
    except (OSError, ValueError) as error:
        if args.source:
            raise
        if has_samples:
            return {}
        raise ValueError(f"{error} Name data to check the export on with --data.") from error
    if run_data is None and "source" not in options:
        return {}
    loaded = run_data or reload(options, _model_data.sample_spec(task))
    typical, _ = next(loaded.train.dataset(batch_size=256, shuffle=True).as_numpy_iterator())
    samples = {"representative_images": rescale(typical, task.pixel_range)}
    if has_labels and len(loaded.validation):
        labels = _model_data.renumbered_labels(
            args, loaded, "validation", task.class_names, is_run_data=run_data is not None
        )
        samples["validation_data"] = rescale(loaded.validation.images, task.pixel_range), labels
    return samples
