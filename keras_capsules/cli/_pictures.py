"""Where a command's picture goes."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from keras_capsules._files import printable, staged, unused_paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def target(args: Namespace, usual: str) -> Path:
    output: Path | None = args.output
    if output is None:
        names = (path.with_suffix(".png") for path in unused_paths(Path(usual)))
        return next(path for path in names if not path.exists())
    if output.suffix.lower() != ".png" or output.is_dir():
        raise ValueError(f"--output must name a .png file, not {output}.")
    if output.exists() and not args.overwrite:
        raise FileExistsError(f"{output} exists. Choose another --output, or pass --overwrite.")
    return output


def write(figure: "Figure", output: Path) -> None:
    with staged(output) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(draft, format="png", dpi=110)
    print(f"Wrote {printable(output)}")
