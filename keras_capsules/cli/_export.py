"""The `export` command."""

from argparse import Namespace
from typing import Any

import keras

from keras_capsules import data, export_onnx, export_saved_model, export_tflite
from keras_capsules._files import atomic_path, printable
from keras_capsules.cli._options import given
from keras_capsules.cli._use import form_for, labels_for, own_data, own_run
from keras_capsules.data import IN_MEMORY, reload
from keras_capsules.export import CALIBRATED
from keras_capsules.models import load_model, save_model
from keras_capsules.task import rescale, task_of
from keras_capsules.training import DataMismatchError


def _samples_to_check_on(args: Namespace, model: keras.Model) -> dict[str, Any]:
    """As `export_tflite` takes them.

    The samples that a run kept spare the load, but int8 is calibrated on more if it can be.
    """
    has_samples = model.check_samples is not None
    if not args.source and (
        not args.quantization or (has_samples and args.quantization not in CALIBRATED)
    ):
        return {}
    task, options, labelled = task_of(model), given(args, data.load), True
    try:
        own = (folder := own_run(args)) and own_data(args, folder)
    except DataMismatchError as error:  # its samples are still typical, but its classes may differ
        source = {} if error.source == IN_MEMORY else {"source": error.source}
        own, options, labelled = None, {**source, **options}, False
    except (OSError, ValueError) as error:
        if args.source:
            raise
        if has_samples:
            return {}
        raise ValueError(f"{error} Name data to check the export on with --data.") from error
    if own is None and "source" not in options:
        return {}
    loaded = own or reload(options, form_for(task))
    typical, _ = next(loaded.train.dataset(batch_size=256, shuffle=True).as_numpy_iterator())
    samples = {"representative_images": rescale(typical, task.pixel_range)}
    if labelled and len(held_out := loaded.validation):
        labels = labels_for(held_out, loaded, task.class_names, args.class_map, own is not None)
        samples["validation_data"] = rescale(held_out.images, task.pixel_range), labels
    return samples


def export(args: Namespace) -> None:
    model = load_model(args.model)
    if (suffix := args.output.suffix.lower()) != ".tflite":
        if args.quantization or args.source:
            raise ValueError("--quantization and --data apply to an OUTPUT that ends in .tflite.")
        if suffix == ".keras":
            if args.output.exists():
                raise FileExistsError(
                    f"{args.output} exists, and a Keras model is never replaced. Choose a new name."
                )
            with atomic_path(args.output) as draft:
                save_model(model, draft)
            print(f"Wrote {printable(args.output)}, without the optimiser's state.")
            return
        write = export_onnx if suffix == ".onnx" else export_saved_model
        write(model, args.output, overwrite=args.overwrite)
        return
    export_tflite(
        model,
        args.output,
        quantization=args.quantization,
        max_accuracy_loss=args.max_accuracy_loss,
        overwrite=args.overwrite,
        **_samples_to_check_on(args, model),
    )
