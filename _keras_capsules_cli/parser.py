"""The command line's options. One that is not given is None, and leaves the default alone."""

import argparse
import importlib.metadata
import json
import re
from collections.abc import Callable
from pathlib import Path

_DATA = (
    "a folder of class folders; a CSV, .xlsx, .npz, .npy or .mat file; a folder of such files, "
    "or of UCR, IDX or smallNORB files; or a tensorflow-datasets name"
)
_MODEL = "a run or a study, a .keras file, a SavedModel, or a .tflite or .onnx file"
_ANY_SCALE = "score samples whose values are far from those that the model was trained on"
_CLASS_MAP = "the model's class for each of DATA's labels, as in 0=Normal,1=Bleed"
_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "macro_precision",
    "macro_recall",
    "macro_specificity",
    "macro_f1",
    "auc",
    "average_precision",
)


def _parse_value(text: str) -> object:
    """Parse JSON, with bare words as strings, `none` as null, and `1,2` as a list."""
    if "," in text and not text.startswith("["):
        return [_parse_value(item) for item in text.split(",")]
    try:
        return json.loads({"none": "null"}.get(text.lower(), text.lower()))
    except ValueError:
        return text


def _parse_setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    name = name.replace("-", "_")
    return name, tuple(map(_parse_value, value.split(":"))) if ":" in value else _parse_value(value)


def _parse_augmentations(text: str) -> list[str]:
    return [] if text == "none" else text.split(",")


def _parse_sides(text: str) -> list[int]:
    return [int(side) for side in text.replace("x", ",").split(",")]


def _parse_class_map(text: str) -> dict[str, str]:
    """A comma separates two entries only where another `=` follows, so names may hold commas."""
    entries = [entry.partition("=") for entry in re.split(r",(?=[^,=]*=)", text)]
    pairs = {old.strip(): new.strip() for old, _, new in entries}
    if len(pairs) < len(entries) or not all(map(all, pairs.items())):
        raise argparse.ArgumentTypeError(
            f"expected each label once, as in 0=Cat,1=Dog, not {text!r}"
        )
    return pairs


def _add_layout_options(add: Callable[..., object]) -> None:
    add("--skip-unreadable", action="store_true", default=None, help="go on without bad images")
    add("--label-column", metavar="NAME", help="a table's labels: a heading, A,B,C, first or last")
    add("--file-column", metavar="NAME", help="a table's column of file names")
    add("--split-column", metavar="NAME", help="a table's column of splits, or none")
    add("--group-column", metavar="NAME", help="patients or the like, or none (default: detected)")
    add("--group-pattern", metavar="REGEX", help="its first bracket is a file's group; or none")
    add("--label-pattern", metavar="REGEX", help="its first bracket is the class in a file's name")
    add("--label-separator", metavar="TEXT", help="between several labels in a cell, or none")
    add("--sample-kind", choices=("signal", "image", "volume"), help="default: from the data")
    add("--layout", metavar="NAME", help="the reader, such as folders (default: from the data)")
    add("--viewpoints", choices=("all", "novel-azimuth", "novel-elevation"), help="for smallNORB")


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="DATA", help=f"{_DATA} (default: a Fashion-MNIST sample)"
    )
    add = parser.add_argument_group("data").add_argument
    add("--limit", type=int, metavar="N", help="the most training images to use")
    add("--image-size", type=int, nargs=2, metavar=("H", "W"), help="default: from the data")
    add(
        "--sample-size",
        dest="image_size",
        type=_parse_sides,
        metavar="SIDES",
        help="the same for any kind of sample: STEPS, H,W or D,H,W",
    )
    add(
        "--resize",
        choices=("pad", "crop", "stretch"),
        help="default: pad; crop for a backbone's photos",
    )
    add("--channels", type=int, choices=(1, 3), help="default: from the data")
    add(
        "--validation-fraction",
        type=float,
        metavar="F",
        help="default: 0.1; 0 keeps the last epoch",
    )
    add("--patch-size", type=int, metavar="N", help="for a hyperspectral scene (default: 9)")
    add(
        "--multi-label",
        action="store_true",
        default=None,
        help="even if few samples have several labels",
    )
    add("--test-fraction", type=float, metavar="F", help="if DATA has none (default: 0.1)")
    _add_layout_options(add)


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser)
    parser.add_argument("--output-dir", type=Path, metavar="DIR", help="where the results go")

    add = parser.add_argument_group("training").add_argument
    add(
        "--model",
        metavar="NAME",
        help="stm (default), capsnet, matrix, efficient, inverted, variational, equivariant, "
        "cnn (a plain baseline), a name that an --import registers, or my_file.py:build",
    )
    add("--recipe", metavar="NAME", help="a named recipe, or a JSON file such as best.json")
    add(
        "--set",
        type=_parse_setting,
        action="append",
        metavar="NAME=VALUE",
        help="an argument of the model or its loss, such as stem=paper; may be repeated",
    )
    add("--epochs", type=int, metavar="N", help="default: from the data; 4 for a trial")
    add(
        "--passes",
        type=int,
        metavar="N",
        help="over the data in an epoch (default: 1; signals: more)",
    )
    add("--batch-size", type=int, metavar="N", help="over all devices (default: 16 to 64)")
    add("--learning-rate", type=float, metavar="RATE", help="the peak rate")
    add(
        "--muon",
        action=argparse.BooleanOptionalAction,
        help="train convolutions with Muon (default: stm, capsnet and cnn do on images)",
    )
    add(
        "--augment",
        type=_parse_augmentations,
        metavar="LIST",
        help="none, or any of shift,flip,mirror,warp,turn,jitter,light,cutout (default: shift; "
        "standardised signals: shift,light; photos with a backbone: flip,warp,shift; each only if "
        "it keeps the classes apart)",
    )
    add(
        "--timed",
        action=argparse.BooleanOptionalAction,
        help="whether it matters when something happens in a signal (default: from the data)",
    )
    add("--class-weights", action="store_true", default=None, help="weigh all classes equally")
    add("--precision", choices=("float32", "mixed_float16", "mixed_bfloat16"))
    add("--seed", type=int, metavar="N", help="for splits, weights and batches (default: 0)")
    add(
        "--monitor",
        choices=_METRICS,
        metavar="METRIC",
        help=f"picks the best epoch or trial: {', '.join(_METRICS)} (default: accuracy, "
        "and balanced_accuracy if the classes are unbalanced)",
    )

    add = parser.add_argument_group("a pretrained backbone").add_argument
    add(
        "--backbone",
        metavar="NAME",
        help="a KerasHub preset such as hf://facebook/dinov2-small or hf://timm/resnet18.a1_in1k, "
        "a name in keras.applications, a preset's folder, a .keras file or a run folder",
    )
    add(
        "--backbone-size",
        type=int,
        metavar="SIDE",
        help="of the images it sees (default: about 160)",
    )
    add("--frozen-epochs", type=int, metavar="N", help="how many of the epochs train only the head")
    add(
        "--fine-tuning-rate",
        type=float,
        metavar="RATE",
        help="for the others (default: 2e-4; a transformer: 1e-5)",
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-capsules",
        description="Train, tune, export and use capsule networks.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("keras-capsules")
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--debug", action="store_true", help="show tracebacks and library logs")
        sub.add_argument(
            "--import",
            dest="imports",
            type=Path,
            action="append",
            default=[],
            metavar="FILE",
            help="a Python file to run first, with your own classes or models; may be repeated",
        )
        return sub

    inspect = command("inspect", "show how data is read, and draw a few samples of each class")
    _add_data_options(inspect)
    add = inspect.add_argument
    add("--seed", type=int, metavar="N", help="for the splits (default: 0)")
    add("--output", type=Path, metavar="FILE", help="default: a new contact-sheet.png")
    add("--overwrite", action="store_true", help="replace the picture")

    train = command("train", "train a model and write a run folder")
    _add_training_options(train)
    add = train.add_argument_group("the run").add_argument
    add("--resume", action="store_true", help="go on with the run in --output-dir")
    add("--overwrite", action="store_true", help="replace the run in --output-dir")
    add("--folds", type=int, metavar="K", help="cross-validate over all the samples")
    add("--seeds", type=int, metavar="N", help="repeat it with N seeds, on the same splits")
    add(
        "--sensitivity",
        type=float,
        metavar="SHARE",
        help="choose the threshold that finds this share of the validation positives, such as 0.9",
    )
    add("--positive-class", metavar="NAME", help="what to find (default: from the classes' names)")
    add("--patience", type=int, metavar="N", help="stop after N epochs without improvement")
    add("--tensorboard", action="store_true", help="write logs into the run folder")
    add("--checkpoint-minutes", type=float, default=3.0, metavar="M", help="default: 3")

    tune = command("tune", "search hyperparameters, then train the best setting")
    _add_training_options(tune)
    add = tune.add_argument_group("the search").add_argument
    add("--algorithm", choices=("bayesian", "hyperband", "random"), default="bayesian")
    add("--max-trials", type=int, metavar="N", help="default: 10; hyperband: a whole pass")
    add("--final-epochs", type=int, metavar="N", help="for the retraining (default: --epochs)")
    add(
        "--space",
        type=_parse_setting,
        action="append",
        metavar="NAME=RULE",
        help="fix (3), list (1,5,none) or narrow (0.001:0.01) a hyperparameter; may be repeated",
    )

    add = command("evaluate", "print a model's metrics on test data").add_argument
    add("model", type=Path, metavar="MODEL", help=_MODEL)
    add("source", nargs="?", metavar="DATA", help=f"{_DATA} (default: the run's)")
    add("--split", choices=("train", "validation", "test"), help="default: test")
    add("--any-scale", action="store_true", help=_ANY_SCALE)
    add("--output-dir", type=Path, metavar="DIR", help="write results, predictions and a report")
    add("--overwrite", action="store_true", help="replace the evaluation in --output-dir")
    add("--class-map", type=_parse_class_map, metavar="MAP", help=_CLASS_MAP)
    _add_layout_options(add)

    def command_on_samples(name: str, summary: str) -> argparse.ArgumentParser:
        add = (sub := command(name, summary)).add_argument
        add("model", type=Path, metavar="MODEL", help=_MODEL)
        add(
            "images",
            type=Path,
            nargs="+",
            metavar="FILE_OR_FOLDER",
            help="also a table or an array",
        )
        add("--skip-unreadable", action="store_true", help="succeed even if some images are bad")
        add("--any-scale", action="store_true", help=_ANY_SCALE)
        return sub

    add = command_on_samples("predict", "classify samples, and print a CSV table").add_argument
    add("--scores", action="store_true", help="add a column for each class")
    add("--probabilities", action="store_true", help="add each class's calibrated probability")
    add(
        "--output",
        type=Path,
        metavar="FILE.png",
        help="for a scene: its map, with a .npy beside it",
    )
    add("--overwrite", action="store_true", help="replace those files")
    add = command_on_samples("explain", "draw a saliency map for each sample").add_argument
    add("--output-dir", type=Path, default=Path("maps"), metavar="DIR", help="default: maps")
    add("--class", dest="class_name", metavar="NAME", help="default: the predicted class")
    add("--overwrite", action="store_true", help="replace the maps in --output-dir")

    add = command("export", "write a TFLite file, an ONNX file or a SavedModel").add_argument
    add("model", type=Path, metavar="MODEL", help="a run folder or a .keras file")
    add("output", type=Path, metavar="OUTPUT", help="a .tflite, .onnx or .keras file, or a folder")
    add(
        "--quantization", choices=("float16", "dynamic", "int8", "integer"), help="default: float32"
    )
    add(
        "--any-size", action="store_true", help="take uint8 RGB images, and resize them in the file"
    )
    add("--target", choices=("mediapipe",), help="write a file for MediaPipe's ImageClassifier")
    add("--data", dest="source", metavar="DATA", help="to calibrate int8, and to check accuracy")
    add("--max-accuracy-loss", type=float, metavar="POINTS", help="default: 0.5; int8, integer: 1")
    add("--overwrite", action="store_true", help="replace OUTPUT")
    add("--class-map", type=_parse_class_map, metavar="MAP", help=_CLASS_MAP)
    _add_layout_options(add)

    add = command("report", "draw a run's results and capsules on one HTML page").add_argument
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--output", type=Path, metavar="FILE", help="default: RUN/report.html")
    add("--data", dest="source", metavar="DATA", help="the run's data, if it has moved")
    add("--overwrite", action="store_true", help="replace the page")

    add = command("compare", "compare runs or evaluations, in a table and a plot").add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="each is compared with the first")
    add("--metric", choices=_METRICS, metavar="METRIC", help="default: the first run's --monitor")
    add("--output", type=Path, metavar="FILE", help="default: a new comparison.png")
    add("--table", type=Path, metavar="FILE", help="also write the table, as .csv, .md or .tex")
    add("--overwrite", action="store_true", help="replace the picture and the table")
    return parser
