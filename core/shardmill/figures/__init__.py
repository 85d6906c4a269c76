"""What all pictures share. Figures are made without pyplot, so they need no display."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from shardmill.errors import printable
from shardmill.store.atomic import replace_file

# Okabe and Ito's colours, which colour-blind people can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, YELLOW, GREY = "#CC79A7", "#56B4E9", "#F0E442", "#777777"
COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW, GREY)


def new_figure(width_inches: float, height_inches: float, title: str) -> Figure:
    """Return a figure that lays itself out. `title` may hold users' text."""
    figure = Figure(figsize=(width_inches, height_inches), dpi=100, layout="constrained")
    figure.suptitle(plain(title, int(width_inches * 10)))
    return figure


def plain(text: object, most: int = 60) -> str:
    """Return users' text as matplotlib will show it letter for letter, with a long middle left out."""
    shown = printable(str(text))
    if len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[-((most - 1) // 2) :]}"
    return shown.replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A letter that the font lacks is drawn as a box, which says as much.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=path.suffix[1:].lower())
    replace_file(path, content.getvalue())
