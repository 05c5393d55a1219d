"""What each command does. The parser is in `_keras_capsules_cli`, which loads without Keras.

The commands reach `kc.plotting` and `kc.tuning` through the top level, which loads each on first
use, so that a command starts without the libraries that it does not need.
"""

from argparse import Namespace

from keras_capsules._out_of_memory import ADVICE, out_of_memory_message
from keras_capsules.cli import _compare, _evaluate, _export, _inspect, _predict, _report, _train
from keras_capsules.cli._options import import_file


def run_command(args: Namespace) -> None:
    commands = {
        "inspect": _inspect.inspect,
        "train": _train.train,
        "tune": _train.tune,
        "evaluate": _evaluate.evaluate,
        "predict": _predict.predict,
        "explain": _predict.explain,
        "export": _export.export,
        "report": _report.report,
        "compare": _compare.compare,
    }
    try:
        for file in args.imports:
            import_file(file)
        commands[args.command](args)
    except Exception as error:
        if (message := out_of_memory_message(error)) is None:
            raise
        raise MemoryError(f"Out of memory or disk space. {ADVICE} ({message})") from error
