"""Drawing a window, a stretch of a record, or an RR sequence."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.figures import new_figure, plain
from shardmill.kinds.ecg.annotations import DIAGNOSES, UNKNOWN, is_inside
from shardmill.kinds.ecg.settings import PaperSettings
from shardmill.store.dataset import Dataset, view_of

_AF_RED = "#D7191C"
_BEAT_SECONDS = 0.07
_PANEL_INCHES = 1.6
_MOST_PANELS = 200
# More lines than this would only tint the panel.
_MOST_GRID_LINES = 80


def draw(dataset: Dataset, position: int | None, settings: PaperSettings) -> Figure:
    sample = view_of(dataset).sample(position or 0, copy=False)
    return _draw_rr(sample) if "rr" in sample else _draw_signal(sample, dict(dataset.attrs), settings)


def _title(sample: dict[str, Any]) -> str:
    title = f"{sample['key']}: subject {sample['subject']}"
    if "origin" in sample:
        title += f", {sample['origin']}, {'beats' if 'rr' in sample else 'samples'} "
        title += "{:,} to {:,} of the record".format(*sample["interval"])
    if sample.get("ratio", 1) != 1:
        title += f", resampled by {sample['ratio']:.3f}"
    return title


def _draw_signal(sample: dict[str, Any], attrs: dict[str, Any], settings: PaperSettings) -> Figure:
    rate_hz, names = attrs["rate_hz"], attrs["leads"]
    count = sample["signal"].shape[1]
    first, last = (
        round(settings.start * rate_hz),
        min(count, math.ceil((settings.start + settings.seconds) * rate_hz)),
    )
    if first >= last:
        raise UsageError(f"--start must be below the {count / rate_hz:g} seconds of {sample['key']}.")
    places = np.arange(first, last)
    microvolts = sample["signal"][:, first:last] * 1000.0
    in_af = sample["af_mask"][first:last] > 0 if "af_mask" in sample else is_inside(places, sample["af_intervals"])
    seconds = min(settings.strip_seconds, (last - first) / rate_hz)
    strips = math.ceil((last - first) / rate_hz / seconds - 1e-9)
    if strips * len(names) > _MOST_PANELS:
        raise UsageError(f"That would take over {_MOST_PANELS} panels. Draw fewer --seconds.")

    width = max(8.0, seconds * settings.inches_per_second + 1)
    figure = new_figure(width, strips * (len(names) * _PANEL_INCHES + 0.5) + 0.9, _title(sample))
    grid = figure.subplots(strips * len(names), squeeze=False).reshape(strips, len(names))
    times, beats = places / rate_hz, sample["rpeaks"] / rate_hz
    for strip, panels in enumerate(grid):
        start = first / rate_hz + strip * seconds
        shown = slice(*times.searchsorted([start - 1 / rate_hz, start + seconds + 1 / rate_hz]))
        near = beats[(beats > start - _BEAT_SECONDS) & (beats < min(start + seconds, times[-1]) + _BEAT_SECONDS)]
        for panel, name, lead in zip(panels, names, microvolts, strict=True):
            panel.plot(times[shown], lead[shown], color="black", linewidth=0.8, label=f"lead - {plain(name, 24)}")
            panel.plot(times[shown], np.where(in_af[shown], lead[shown], np.nan), color=_AF_RED, linewidth=1.3)
            for beat in near:
                panel.axvspan(beat - _BEAT_SECONDS, beat + _BEAT_SECONDS, color="yellow", alpha=0.3, linewidth=0)
            margin = 0.08 * max(np.ptp(lead), 500.0)
            panel.set(xlim=(start, start + seconds), ylim=(lead.min() - margin, lead.max() + margin))
            _rule(panel, settings.ticks_granularity)
            panel.set_ylabel("Voltage [μV]")
            panel.legend(loc="upper right", fontsize="small")
            panel.tick_params(labelbottom=panel is panels[-1])
        panels[-1].set_xlabel("Time [s]")
    label = "no annotations" if sample["diagnosis"] == UNKNOWN else f"class {DIAGNOSES[sample['diagnosis']]}"
    keys = [
        Line2D([], [], color="black", label=f"ECG (record: {label})"),
        Line2D([], [], color=_AF_RED, linewidth=2, label="atrial fibrillation"),
        Patch(color="yellow", alpha=0.3, label="R peak"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure


def _rule(panel: Axes, granularity: int) -> None:
    """Draw ECG paper. These are plain lines, because a tick for each would take seconds."""
    (left, right), (bottom, top) = panel.get_xlim(), panel.get_ylim()
    rulings: list[tuple[float, float, dict[str, Any]]] = [
        (0.2, 500, {"colors": "red", "linewidths": 0.5, "alpha": 0.4}),
        (0.04, 100, {"colors": "black", "linewidths": 0.3, "alpha": 0.3, "linestyles": "dotted"}),
    ]
    for seconds, microvolts, style in rulings[:granularity]:
        panel.vlines(_multiples(left, right, seconds), bottom, top, zorder=1, **style)
        if (top - bottom) / microvolts <= _MOST_GRID_LINES:
            panel.hlines(_multiples(bottom, top, microvolts), left, right, zorder=1, **style)
    panel.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 10]))
    panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 5, 10]))
    panel.ticklabel_format(useOffset=False, style="plain")


def _multiples(low: float, high: float, step: float) -> NDArray[np.float64]:
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1, dtype=np.float64) * step


def _draw_rr(sample: dict[str, Any]) -> Figure:
    figure = new_figure(10, 3.5, _title(sample))
    panel = figure.subplots()
    beats, in_af = np.arange(*sample["interval"]), sample["af_mask"] > 0
    panel.plot(beats, sample["rr"], "o-", color="black", markersize=4, linewidth=0.8, label="RR interval")
    panel.plot(beats[in_af], sample["rr"][in_af], "s", color=_AF_RED, label="atrial fibrillation")
    panel.set(xlabel="Beat", ylabel="RR interval [s]", ylim=(0, 1.15 * sample["rr"].max()))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
