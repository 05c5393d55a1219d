"""Where a command's picture goes."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from keras_capsules._files import atomic_path, printable, unused_paths
from keras_capsules.cli._options import checked_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def target(args: Namespace, usual: str) -> Path:
    output: Path | None = args.output
    if output is None:
        names = (path.with_suffix(".png") for path in unused_paths(Path(usual)))
        return next(path for path in names if not path.exists())
    return checked_file(output, "--output", (".png",), args.overwrite)


def write(figure: "Figure", output: Path) -> None:
    with atomic_path(output) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(draft, format="png", dpi=110)
    print(f"Wrote {printable(output)}")
