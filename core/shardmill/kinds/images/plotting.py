"""Drawing a grid of images with the class counts of each part, or one image with its histograms."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from shardmill.errors import counted
from shardmill.figures import BLUE, COLOURS, GREEN, GREY, RED, new_figure, plain
from shardmill.kinds.images.settings import GridSettings
from shardmill.kinds.images.statistics import histograms, image_shape, mean_and_std
from shardmill.store.dataset import Dataset, view_of
from shardmill.store.parts import DEFAULT_SPLIT, NO_PART, assignment_of

_WIDTH_INCHES = 12
_MOST_NAMED_CLASSES = 100
_MOST_HISTOGRAM_BYTES = 200_000_000
_LEAST_PIXELS_FOR_EACH_VALUE = 200


def draw(dataset: Dataset, position: int | None, settings: GridSettings) -> Figure:
    return _draw_overview(dataset, settings.images) if position is None else _draw_one(dataset, position)


def show_image(panel: Axes, image: NDArray[np.uint8], title: str) -> None:
    """Draw uint8 (C, H, W) pixel for pixel."""
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    panel.imshow(pixels, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    panel.set_title(title, fontsize="small", pad=3)
    panel.set_axis_off()


def _labels(dataset: Dataset) -> tuple[NDArray[np.int64], list[str]]:
    """Return each image's place in a list of names, which ends in "no label" if any has none."""
    if "label" not in dataset.fields:
        return np.zeros(len(dataset), np.int64), ["no label"]
    labels, names = dataset.column("label"), list(dataset.fields["label"].classes or ())
    return np.where(labels < 0, len(names), labels), names + ["no label"] * bool((labels < 0).any())


def _draw_overview(dataset: Dataset, count: int) -> Figure:
    labels, names = _labels(dataset)
    shown = _dealt_by_class(labels, count)
    channels, height, width = image_shape(dataset)
    columns = max(min(10, max(len(shown), 6)), math.ceil(math.sqrt(len(shown))))
    rows = math.ceil(len(shown) / columns)
    grid_inches = rows * (_WIDTH_INCHES / columns * min(max(height / width, 0.3), 2) + 0.15)
    title = f"{dataset.path.name}: {counted(len(dataset), 'image')} of {width} x {height}, "
    figure = new_figure(_WIDTH_INCHES, grid_inches + 4, title + ("RGB" if channels == 3 else "grey"))
    top, bottom = figure.subfigures(2, height_ratios=[grid_inches, 3.6])
    _draw_grid(top, dataset.select(shown).column("image"), [names[label] for label in labels[shown]], rows, columns)
    counts_panel, histogram_panel = bottom.subplots(1, 2, width_ratios=[3 if len(names) <= 30 else 5, 1.4])
    _draw_counts(counts_panel, dataset, labels, names)
    _draw_histograms(histogram_panel, dataset)
    return figure


def _dealt_by_class(labels: NDArray[np.int64], count: int) -> NDArray[np.intp]:
    """Return the first image of each class, then the second of each, and so on."""
    by_class = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - labels[by_class].searchsorted(labels[by_class])
    return by_class[ranks.argsort(kind="stable")[:count]]


def _draw_grid(area: SubFigure, images: NDArray[np.uint8], titles: list[str], rows: int, columns: int) -> None:
    cells = area.add_gridspec(rows, columns)
    for place, (image, title) in enumerate(zip(images, titles, strict=True)):
        show_image(area.add_subplot(cells[divmod(place, columns)]), image, plain(title, 150 // columns))


def _draw_counts(panel: Axes, dataset: Dataset, labels: NDArray[np.int64], names: list[str]) -> None:
    view = view_of(dataset)
    # One part may be of any split, so the default split says nothing about it.
    is_whole = len(view) == view.storage.manifest.samples
    assignment = assignment_of(view, DEFAULT_SPLIT) if is_whole else None
    parts = {"all" if is_whole else "this part": labels}
    if assignment is not None:
        parts = {part: labels[assignment.positions(part)] for part in assignment.parts}
        if (assignment.codes == NO_PART).any():
            parts["in no part"] = labels[assignment.codes == NO_PART]
    places, width = np.arange(len(names)), 0.8 / len(parts)
    for number, (part, own) in enumerate(parts.items()):
        counts, colour = np.bincount(own, minlength=len(names)), COLOURS[number % len(COLOURS)]
        legend = f"{plain(part, 20).lstrip('_')}: {len(own):,}"
        if len(names) <= _MOST_NAMED_CLASSES:
            panel.bar(places - 0.4 + width * number, counts, width, align="edge", color=colour, label=legend)
        else:
            panel.plot(places, counts, drawstyle="steps-mid", linewidth=0.8, color=colour, label=legend)
    if len(names) <= _MOST_NAMED_CLASSES:
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        fits_level = len(names) * max(map(len, names)) <= 70
        style = {} if fits_level else slant if len(names) <= 30 else {"rotation": 90, "fontsize": 6}
        panel.set_xticks(places, [plain(name, 18) for name in names], **style)  # type: ignore[arg-type]
    else:
        panel.set_xlabel("Label")
    panel.set(ylabel="Images", xlim=(-0.6, len(names) - 0.4))
    panel.set_ylim(0, 1.2 * panel.get_ylim()[1])
    panel.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    panel.set_title("Images of each class", fontsize="medium")
    panel.legend(loc="upper right", ncols=min(len(parts), 5), fontsize="small")


def _draw_histograms(panel: Axes, dataset: Dataset) -> None:
    step = math.ceil(len(dataset) * math.prod(image_shape(dataset)) / _MOST_HISTOGRAM_BYTES)
    chosen = dataset.select(np.arange(0, len(dataset), step))
    counts = histograms(chosen)
    channels = [("red", RED, "-"), ("green", GREEN, "--"), ("blue", BLUE, ":")]
    styles = channels if len(counts) == 3 else [("grey", GREY, "-")]
    # Single values would be mostly noise in a small image.
    bin_width = 1 if counts[0].sum() >= _LEAST_PIXELS_FOR_EACH_VALUE * 256 else 8
    for own, (name, colour, line), mean, std in zip(counts, styles, *mean_and_std(counts), strict=True):
        legend = f"{name}: mean {mean:.3f}, std {std:.3f}"
        binned = own.reshape(-1, bin_width).sum(axis=1)
        panel.stairs(binned, np.arange(0, 257, bin_width) - 0.5, color=colour, linestyle=line, label=legend)
    panel.set(xlabel="Stored value", ylabel="Pixels", yscale="log")
    bottom, top = panel.get_ylim()
    panel.set_ylim(bottom, top * (top / bottom) ** 0.3)
    panel.set_title(f"Values in {counted(len(chosen), 'image')}", fontsize="medium")
    panel.legend(loc="upper center", fontsize="x-small")


def _draw_one(dataset: Dataset, position: int) -> Figure:
    one = dataset.select([position])
    sample, (labels, names) = one[0], _labels(one)
    figure = new_figure(9, 4.2, f"{sample['key']}, of the source's subset {sample['subset']}")
    image_panel, histogram_panel = figure.subplots(1, 2)
    show_image(image_panel, sample["image"], plain(names[labels[0]], 50))
    _draw_histograms(histogram_panel, one)
    return figure
