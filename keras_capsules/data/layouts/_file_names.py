"""Files whose own names hold their classes."""

import os
import re
from pathlib import Path

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import listing, option, split_in_name
from keras_capsules.data._sample_files import all_files, no_samples, samples_among
from keras_capsules.data.layouts import _masks, _opening, _side_tables


class FileNames(Layout):
    name = "file-names"
    options = ("label_pattern", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return options.label_pattern is not None and path.is_dir()

    def read(self, path: Path, options: Options) -> Contents:
        rule = re.compile(options.label_pattern or "")
        if not rule.groups or not path.is_dir():
            raise ValueError(
                f"{option('label_pattern')} needs a folder of files, and brackets around the "
                r"class, as in '^(\w+?)_'."
            )
        everything = list(all_files(path))
        if not (files := samples_among(everything)):
            raise ValueError(no_samples(path, everything))
        masks, contents, missed = _masks.masks_among(files, str(path)), Contents({}), []
        for file in (file for file in files if file not in masks):
            *above, name = Path(file).relative_to(path).parts
            if (found := rule.search(name) or rule.search("/".join([*above, name]))) and found[1]:
                split = next(filter(None, map(split_in_name, above)), "train")
                part = contents.parts.setdefault(split, Part([], []))
                part.samples.append(file)
                part.labels.append([found[1]])
            else:
                missed.append(name)
        if missed:
            raise ValueError(
                f"{option('label_pattern')} finds no class in {listing(missed, 3)}. Correct the "
                "pattern, or move those files away."
            )
        first = next(iter(contents.parts.values()))
        example = f"{first.labels[0][0]!r} in {os.path.relpath(first.samples[0], path)}"
        contents.notes.append(f"The classes come from the files' names, as {example}.")
        contents.notes += _opening.passed_over(everything, files, masks)
        _side_tables.add_groups(contents, path, options)
        return contents
