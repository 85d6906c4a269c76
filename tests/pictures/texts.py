"""Finding the texts that a figure really draws, and those among them that collide."""

from itertools import combinations
from typing import NamedTuple
from unittest import mock

from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.path import Path
from matplotlib.transforms import Affine2D, Bbox

import shardmill
from shardmill.reports import plotting


class Line(NamedTuple):
    """A line of text as the renderer got it. `outline` is in pixels from the top left corner."""

    text: str
    is_math: bool
    outline: Path


def drawn_lines(figure):
    """Lay the figure out and draw it. Hidden ticks and labels never reach the renderer, so they do not count."""
    lines = []

    def record(renderer, gc, x, y, text, font, angle, ismath=False, mtext=None):
        width, height, descent = renderer.get_text_width_height_descent(text, font, ismath)
        box = Path.unit_rectangle().transformed(Affine2D().scale(width, height).translate(0, descent - height))
        if text.strip():
            lines.append(Line(text, bool(ismath), box.transformed(Affine2D().rotate_deg(-angle).translate(x, y))))

    with mock.patch.object(RendererAgg, "draw_text", record):
        FigureCanvasAgg(figure).draw()
    return lines


def flaws(figure, lines):
    """Return a sentence for each pair of texts that overlap, and for each text that leaves the picture."""
    page = Bbox.from_bounds(0, 0, *figure.bbox.size).padded(1)
    boxes = [(line, Bbox([line.outline.vertices.min(0), line.outline.vertices.max(0)])) for line in lines]
    found = [f"{line.text!r} is cut off" for line, box in boxes if page.count_contains(box.corners()) < 4]
    for (one, box), (other, other_box) in combinations(boxes, 2):
        if box.overlaps(other_box) and one.outline.intersects_path(other.outline):
            found.append(f"{one.text!r} overlaps {other.text!r}")
    return found


def checked_plot(dataset, **options):
    """Call `shardmill.plot`, fail on a flaw in its texts, and return the figure and its lines. No file is written."""
    seen = []
    with mock.patch.object(plotting, "save_figure", lambda figure, _: seen.extend([figure, drawn_lines(figure)])):
        shardmill.plot(dataset, **options)
    assert flaws(*seen) == [], flaws(*seen)
    return seen


def figure_of(dataset, **options):
    """Return what `shardmill.plot` would save. Laying it out takes longer than all the rest, so that is left."""
    with mock.patch.object(plotting, "save_figure") as save:
        shardmill.plot(dataset, **options)
    return save.call_args.args[0]
