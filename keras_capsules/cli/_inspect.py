"""The `inspect` command."""

import warnings
from argparse import Namespace
from pathlib import Path

from keras_capsules import data
from keras_capsules._files import printable, staged, unused_paths
from keras_capsules.cli._fitting import given


def inspect(args: Namespace) -> None:
    from keras_capsules.plotting._sheet import contact_sheet

    output = args.output
    if output is None:
        names = (path.with_suffix(".png") for path in unused_paths(Path("contact-sheet")))
        output = next(path for path in names if not path.exists())
    elif output.suffix.lower() != ".png" or output.is_dir():
        raise ValueError(f"--output must name a .png file, not {output}.")
    elif output.exists() and not args.overwrite:
        raise FileExistsError(f"{output} exists. Choose another --output, or pass --overwrite.")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            loaded = data.load(**given(args, data.load))
        except ValueError as error:  # the warnings may explain it
            raise ValueError("\n".join([str(error), *(str(w.message) for w in caught)])) from error
    low, high = loaded.pixel_range
    kind = "8-bit pixels" if loaded.train.images.dtype == "uint8" else "kept as they are stored"
    remarks = [f"Warning: {w.message}" for w in caught if w.category is UserWarning]
    lines = [f"Layout: {loaded.layout}", loaded, f"Shape: {loaded.image_shape}"]
    lines.append(f"Values: {low:g} to {high:g}, {kind}")
    if loaded.train.groups is not None:
        splits = {name: getattr(loaded, name) for name in ("train", "validation", "test")}
        counts = (f"{len(set(split.groups))} for {name}" for name, split in splits.items())
        lines.append(f"Groups: {', '.join(counts)}")
    print(*map(printable, [*lines, *(remarks or ["No warnings."])]), sep="\n")

    sheet = contact_sheet(loaded.train.images, loaded.train.labels, loaded.class_names, (low, high))
    with staged(output) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        sheet.savefig(draft, format="png", dpi=110)
    print(f"Wrote {printable(output)}")
