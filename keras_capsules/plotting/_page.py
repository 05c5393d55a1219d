"""Tables and pictures, on one HTML page that needs no other file."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure

from keras_capsules.plotting._sections import Section

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1, p, body > table td { overflow-wrap: anywhere }
h2 { margin: 2.5rem 0 0 }
th { text-align: left; vertical-align: top; padding-right: 2rem }
img { max-width: 100% }
div { overflow-x: auto; margin: 1rem 0 }
div table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
div th, div td { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #ddd; white-space: nowrap }
"""


def report_page(title: str, facts: Mapping[str, str], sections: Iterable[Section]) -> str:
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>",
        f"<h1>{html.escape(title)}</h1>\n<table>",
        *(f"<tr><th>{html.escape(k)}<td>{html.escape(v)}" for k, v in facts.items()),
        "</table>",
    ]
    for heading, note, content in sections:
        if heading:
            lines.append(f"<h2>{heading}</h2>\n<p>{html.escape(note)}</p>")
        if isinstance(content, Figure):
            lines.append(f'<img alt="{heading}" src="{_uri(content)}">')
        elif content:
            lines.append(_table(content))
    return "\n".join([*lines, "</html>\n"])


def _table(rows: Sequence[Sequence[str]]) -> str:
    import pandas as pd

    # As objects, since pandas's own type for text may refuse a file name that is not UTF-8.
    frame = pd.DataFrame(rows[1:], columns=pd.Index(rows[0], dtype=object), dtype=object)
    return f"<div>{frame.to_html(index=False, border=0, escape=True)}</div>"


def _uri(figure: Figure) -> str:
    """SVG whose text the browser sets, as it has fonts for more scripts than Matplotlib."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
