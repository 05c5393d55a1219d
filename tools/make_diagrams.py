"""Draw the pictures of docs/concepts.md. The routing in them is the library's own."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Circle, Ellipse

from keras_capsules import ops

FOLDER = Path(__file__).parent.parent / "docs" / "images"
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#999999"
PARTS = {BLUE: (-0.4, 0.3), ORANGE: (0.4, 0.3), GREEN: (0.0, -0.45)}  # their places in a face


def panels(rows: int, columns: int, size: tuple[float, float], reach: float) -> tuple[Any, Any]:
    figure = Figure(figsize=size, layout="constrained")
    found = figure.subplots(rows, columns)
    for panel in found.flat:
        panel.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1, xticks=[], yticks=[])
        panel.spines[:].set_color("#dddddd")
    return figure, found


def turned(point: Any, degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]]) @ point


def arrow(panel: Any, start: Any, step: Any, colour: str, width: float = 2) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "lw": width, "shrinkA": 0, "shrinkB": 0}
    panel.annotate("", np.add(start, step), start, arrowprops=style)


def part(panel: Any, place: Any, tilt: float, colour: str, alpha: float = 1) -> None:
    style = {"angle": tilt, "color": colour, "lw": 2.5, "alpha": alpha}
    if colour == GREEN:
        panel.add_patch(Arc(place, 0.7, 0.35, theta1=180, theta2=360, **style))
    else:
        panel.add_patch(Ellipse(place, 0.46, 0.22, fill=False, **style))
        panel.add_patch(Circle(place, 0.06, color=colour, alpha=alpha))


def pose() -> Figure:
    figure, found = panels(1, 3, (7.5, 2.8), 0.6)
    cases = (
        ("An eye", 0, 1),
        ("Tilted: the capsule turns", 40, 1),
        ("Faint: it shrinks", 40, 0.35),
    )
    for panel, (title, tilt, presence) in zip(found, cases, strict=True):
        part(panel, (0, -0.15), tilt, BLUE, presence)
        arrow(panel, (0, -0.15), turned((0, 0.65 * presence), tilt), "black")
        panel.set_title(title)
    return figure


def votes() -> Figure:
    figure, (whole, scrambled) = panels(1, 2, (7.5, 4.2), 2.05)
    fitting = [(turned(place, 20), 20) for place in PARTS.values()]
    strewn = [((0.3, -0.4), -50), ((-0.2, 0.4), 15), ((0.4, 0.35), -10)]
    for panel, poses in ((whole, fitting), (scrambled, strewn)):
        for index, (colour, (place, tilt)) in enumerate(zip(PARTS, poses, strict=True)):
            part(panel, place, tilt, colour)
            centre = place - turned(PARTS[colour], tilt)
            grown = 0.09 * index  # so that equal votes stay visible
            style = {"angle": tilt, "color": colour, "fill": False, "ls": "--"}
            panel.add_patch(Ellipse(centre, 1.7 + grown, 2.1 + grown, **style))
        panel.set_xlabel("Dashed: the face that each part votes for")
    whole.set_title("The votes agree: a face")
    scrambled.set_title("The same parts, and no face")
    return figure


def routing() -> Figure:
    angles = np.array([[-48, -40, -31, -22, 120], [10, 100, 175, 250, 300]]).T
    cast = np.array([[turned((0, 1.3), angle) for angle in child] for child in angles], "float32")
    figure, found = panels(2, 3, (7.5, 5.4), 1.75)
    for column, row in np.ndindex(3, 2):
        result = ops.dynamic_routing(cast[None], iterations=column + 1, return_couplings=True)
        parents, shares = (keras.ops.convert_to_numpy(x)[0] for x in result)
        panel = found[row, column]
        for vote, share in zip(cast[:, row], shares[:, row], strict=True):
            panel.scatter(*vote, s=170 * share, color=(BLUE, ORANGE)[row], zorder=2)
            panel.plot(*np.stack([(0, 0), vote]).T, color=GREY, lw=0.6, zorder=1)
        arrow(panel, (0, 0), parents[row], "black")
        panel.set_xlabel(f"length {np.linalg.norm(parents[row]):.2f}")
        found[0, column].set_title(f"Iteration {column + 1}")
        found[row, 0].set_ylabel(f"Parent {'AB'[row]}")
    figure.supxlabel("Dots: five children's votes, sized by their couplings. Arrow: the parent")
    return figure


if __name__ == "__main__":
    for draw in (pose, votes, routing):
        draw().savefig(FOLDER / f"{draw.__name__}.png", dpi=90, bbox_inches="tight")
