"""Excel workbooks, as the CSV text that they would be saved as."""

import functools
import warnings
import zipfile
from pathlib import Path

from keras_capsules.data._names import listing, split_in_name

MAX_BYTES = 2**28  # unpacked


def as_text(path: Path) -> str:
    facts = path.stat()
    text, unused = _read(path.resolve(), facts.st_mtime_ns, facts.st_size)
    if unused:
        warnings.warn(f"Not used: the sheet(s) {listing(unused)} of {path}", stacklevel=1)
    return text


@functools.lru_cache(maxsize=4)
def _read(path: Path, *version: int) -> tuple[str, list[str]]:
    """The sheet with the most rows, and the others' names. Each layout asks for it in turn."""
    import pandas as pd

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
            sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    except Exception as error:  # the library raises whatever its parser meets
        raise ValueError(f'{path} cannot be read ({error}). Save it as "CSV UTF-8".') from None
    filled = sorted((name for name in sheets if len(sheets[name])), key=lambda n: -len(sheets[n]))
    if len(filled) > 1 and any(map(split_in_name, filled)):
        raise ValueError(
            f"{path} has the sheets {listing(filled)}. Save each split's as a file of its own."
        )
    text = sheets[filled[0]].to_csv(sep="\t", header=False, index=False) if filled else ""
    return text, filled[1:]
