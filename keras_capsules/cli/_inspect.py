"""The `inspect` command."""

import warnings
from argparse import Namespace

import keras_capsules as kc
from keras_capsules import data
from keras_capsules._files import printable
from keras_capsules.cli._options import options_for, picture_path, write_picture


def inspect(args: Namespace) -> None:
    output = picture_path(args, "contact-sheet")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            loaded = data.load(**options_for(data.load, args))
        except ValueError as error:  # the warnings may explain it
            raise ValueError("\n".join([str(error), *(str(w.message) for w in caught)])) from error
    train, (low, high) = loaded.train, loaded.pixel_range
    kind = "8-bit pixels" if train.images.dtype == "uint8" else "kept as they are stored"
    lines = [f"Layout: {loaded.layout}", loaded, f"Shape: {loaded.image_shape}"]
    lines.append(f"Values: {low:g} to {high:g}, {kind}")
    if train.groups is not None:
        splits = ("train", "validation", "test")
        counts = (f"{len(set(getattr(loaded, name).groups))} for {name}" for name in splits)
        lines.append(f"Groups: {', '.join(counts)}")
    messages = dict.fromkeys(f"Warning: {w.message}" for w in caught if w.category is UserWarning)
    print(*map(printable, [*lines, *(messages or ["No warnings."])]), sep="\n")
    sheet = kc.plotting.contact_sheet(train.images, train.labels, loaded.class_names, (low, high))
    write_picture(sheet, output)
