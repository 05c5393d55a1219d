"""Tell a lack of memory from other faults. Each library has its own words for it."""

import re
import traceback

ADVICE = "Free some, or lower --batch-size or --image-size."

_WORDS = re.compile(
    r"MemoryError|Resource_?Exhausted|bad_alloc|can(no|')t allocate memory|ALLOC_FAILED"
    r"|(CUDA|MPS backend)[ _](error[:_] ?)?out[ _]of[ _]memory",
    re.IGNORECASE,
)


def is_out_of_memory(report: str) -> bool:
    """Return whether an error, as Python prints it, is a lack of memory."""
    return bool(_WORDS.search(report))


def out_of_memory_message(error: BaseException | None) -> str | None:
    """Return the end of the out-of-memory error that is, or that led to, `error`."""
    while error is not None:
        if is_out_of_memory(report := "".join(traceback.format_exception_only(error))):
            return " ".join(report.split())[-200:]
        error = error.__cause__ or error.__context__
    return None
