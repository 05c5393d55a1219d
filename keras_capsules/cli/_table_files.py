"""A table of text in Markdown or LaTeX, in which no cell is read as markup."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

_IN_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # which the end of a row would take
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def markdown(rows: Rows, note: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$!#@:]", r"\\\g<0>", _one_line(text))

    first, *rest = ([*map(escaped, row)] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (first, ["---"] * len(first), *rest)]
    return "\n".join([*lines, *(["", escaped(note)] if note else []), ""])


def latex(rows: Rows, note: str) -> str:
    """A `tabular` that needs no package. The note is a comment, for the caption."""

    def line(row: Sequence[str]) -> str:
        cells = (_one_line(cell).translate(str.maketrans(_IN_LATEX)) for cell in row)
        return re.sub("-(?=-)", "-{}", " & ".join(cells)) + r" \\"

    body = [r"\hline", line(rows[0]), r"\hline", *map(line, rows[1:]), r"\hline"]
    table = [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", *body, r"\end{tabular}"]
    return "\n".join([*([f"% {_one_line(note)}"] if note else []), *table, ""])


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
