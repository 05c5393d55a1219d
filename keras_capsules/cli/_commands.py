"""Which function carries out each command."""

from argparse import Namespace

from keras_capsules import _out_of_memory
from keras_capsules.cli import (
    _compare,
    _evaluate,
    _explain,
    _export,
    _importing,
    _inspect,
    _predict,
    _report,
    _train,
)


def run_command(args: Namespace) -> None:
    commands = {
        "inspect": _inspect.inspect,
        "train": _train.train,
        "tune": _train.tune,
        "evaluate": _evaluate.evaluate,
        "predict": _predict.predict,
        "explain": _explain.explain,
        "export": _export.export,
        "report": _report.report,
        "compare": _compare.compare,
    }
    try:
        for file in args.imports:
            _importing.import_file(file)
        commands[args.command](args)
    except Exception as error:
        if (words := _out_of_memory.out_of_memory_message(error)) is None:
            raise
        raise MemoryError(
            f"Out of memory or disk space. {_out_of_memory.ADVICE} ({words})"
        ) from error
