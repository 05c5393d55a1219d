"""The `inspect` command."""

import warnings
from argparse import Namespace

from keras_capsules import data
from keras_capsules._files import printable
from keras_capsules.cli import _pictures
from keras_capsules.cli._options import given


def inspect(args: Namespace) -> None:
    from keras_capsules.plotting import contact_sheet

    output = _pictures.target(args, "contact-sheet")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            loaded = data.load(**given(args, data.load))
        except ValueError as error:  # the warnings may explain it
            raise ValueError("\n".join([str(error), *(str(w.message) for w in caught)])) from error
    low, high = loaded.pixel_range
    kind = "8-bit pixels" if loaded.train.images.dtype == "uint8" else "kept as they are stored"
    remarks = list(
        dict.fromkeys(f"Warning: {w.message}" for w in caught if w.category is UserWarning)
    )
    lines = [f"Layout: {loaded.layout}", loaded, f"Shape: {loaded.image_shape}"]
    lines.append(f"Values: {low:g} to {high:g}, {kind}")
    if loaded.train.groups is not None:
        splits = {name: getattr(loaded, name) for name in ("train", "validation", "test")}
        counts = (f"{len(set(split.groups))} for {name}" for name, split in splits.items())
        lines.append(f"Groups: {', '.join(counts)}")
    print(*map(printable, [*lines, *(remarks or ["No warnings."])]), sep="\n")

    sheet = contact_sheet(loaded.train.images, loaded.train.labels, loaded.class_names, (low, high))
    _pictures.write(sheet, output)
