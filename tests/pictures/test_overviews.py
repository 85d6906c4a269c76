"""What the overviews count, and arrays of every sort."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import shardmill
from pictures.texts import checked_plot, drawn_lines, figure_of, flaws
from shardmill.figures.counts import draw_class_counts, draw_histograms
from shardmill.figures.values import draw_array, outline


def panel_headed(figure, heading):
    return next(panel for panel in figure.axes if panel.get_title("left").startswith(heading))


def bars(figure, heading):
    return [container.datavalues.tolist() for container in panel_headed(figure, heading).containers]


def histogram_totals(panel):
    return [int(patch.get_data().values.sum()) for patch in panel.patches[::2]]


@pytest.mark.parametrize("name", ["records", "windows", "rr"])
def test_an_ecg_overview_counts_each_part(name, made):
    figure, parts = figure_of(made[name]), [shardmill.open(made[name], part) for part in ("train", "test")]
    assert bars(figure, "Diagnosis") == [np.bincount(part.column("diagnosis")).tolist() for part in parts]
    assert figure.legends[0].get_texts()[1].get_text() == f"test: {len(parts[1])}"
    if name == "records":
        assert bars(figure, "Highest diagnosis") == [[2, 2, 2], [1, 1, 1]]
        beats = sum(len(record["rpeaks"]) - 1 for record in shardmill.open(made[name]))
        assert sum(histogram_totals(panel_headed(figure, "Rhythm"))) == beats
    else:
        masks = [part.column("af_mask") for part in parts]
        assert bars(figure, "Time in AF") == [
            np.bincount(mask.max(axis=1) + mask.min(axis=1)).tolist() for mask in masks
        ]


def test_an_overview_of_arrays_counts_each_part(made):
    figure = figure_of(made["trials"])
    parts = [shardmill.open(made["trials"], part) for part in ("train", "valid", "test")]
    assert bars(figure, "label") == [np.bincount(part.column("label"), minlength=3).tolist() for part in parts]
    assert histogram_totals(panel_headed(figure, "age")) == [140, 30, 30]
    values = [sum(sample["eeg"].size for sample in part) for part in parts]
    assert histogram_totals(panel_headed(figure, "eeg: all values")) == values
    assert bars(figure_of(made["trials"], split="valid"), "label") == bars(figure, "label")[1:2]


def test_more_parts_than_colours_are_pooled_and_fit_the_legend(tmp_path):
    shardmill.write(tmp_path / "rows", ({"key": f"{n}", "x": n % 2} for n in range(100)))
    shardmill.split(tmp_path / "rows", ratios=",".join(["train=10", *(f"held_out_hospital_{n}=10" for n in range(9))]))
    figure, _ = checked_plot(tmp_path / "rows")
    assert [key.get_text() for key in figure.legends[0].texts[6:]] == ["held_out_hospital_5: 10", "other parts: 30"]


def test_large_values_that_differ_little_get_different_ticks():
    figure = Figure()
    draw_array(figure.subplots(), "time", 1.7e9 + np.arange(9), "s", 5)
    assert {"1700000000", "1700000008"} <= {line.text for line in drawn_lines(figure)}


def test_odd_fields_are_drawn(tmp_path):
    samples = [
        {"key": f"{n}", "class": n % 3 - 1, "text": f"word{min(n, 25)}", "holes": np.array([np.nan, np.inf, n])}
        | {"huge": np.uint64(2**64 - 1 - n), "flag": n > 3}
        for n in range(30)
    ]
    shardmill.write(tmp_path / "odd", samples, classes={"class": ["a", "b"]})
    figure, _ = checked_plot(tmp_path / "odd")
    assert bars(figure, "class") == [[10, 10, 10]]
    assert bars(figure, "text: 26 texts") == [[5] + [1] * 19]
    assert bars(figure, "flag") == [[4, 26]]
    assert histogram_totals(panel_headed(figure, "holes: all values, 60 not finite")) == [30]


@pytest.mark.parametrize("fields", [{}, {"x": 1.5}, {f"x{n}": n for n in range(40)}])
def test_a_sample_without_arrays_is_listed(fields, tmp_path):
    shardmill.write(tmp_path / "few", [{"key": "a", **fields}])
    texts = [line.text.strip() for line in checked_plot(tmp_path / "few", sample="a")[1]]
    listed = [f"{name}: {value}" for name, value in fields.items()]
    assert sorted(texts) == sorted(["few: a", *listed[:30], *["not shown: 10 more fields"] * (len(fields) > 30)])


@pytest.mark.parametrize(
    ("values", "heading_end", "lines", "image_shape"),
    [
        (np.ones((0, 3)), "float64", 0, None),
        (np.ones((1, 1, 1), bool), "bool", 1, None),
        (np.full((90, 3), 3 + 4j), "complex128", 3, None),
        (np.array([1e308, -1e308, 1e-320, np.nan]), "1 not finite", 1, None),
        (np.full((9, 9), np.nan, np.float16), "81 not finite", 0, (9, 9)),
        (np.full((3, 8, 9), 7.0), "float64", 0, (8, 9, 3)),
        (np.full((5, 4, 8, 9), 2**62), "plane [2, 2]", 0, (8, 9)),
        (np.zeros((8, 100_000), np.int8), "int8", 0, (8, 991)),
    ],
)
def test_any_array_is_drawn(values, heading_end, lines, image_shape):
    figure = Figure(figsize=(7, 4))
    panel = figure.subplots()
    draw_array(panel, "x", values, None, 5)
    assert panel.get_title("left").endswith(heading_end)
    assert (len(panel.lines), panel.images[0].get_array().shape if panel.images else None) == (lines, image_shape)
    assert flaws(figure, drawn_lines(figure)) == []


def test_a_long_line_keeps_a_single_spike():
    values = np.zeros(1_000_003, np.float32)
    values[[777_777, -1]] = 5, -2
    places, shown = outline(values)
    assert (len(shown) < 20_000, shown.max(), shown.min()) == (True, 5, -2)
    assert abs(places[shown.argmax()] - 777_777) < 500


@pytest.mark.parametrize(
    "values", [[0.0], [1e-320, 0], [1e18, 1e18 + 256], [7, 7], [-(2**62), 2**62], [0, 39, 40], [True]]
)
def test_a_histogram_loses_no_value(values):
    panel = Figure().subplots()
    draw_histograms(panel, [np.array(values)])
    assert histogram_totals(panel) == [len(values)]


@pytest.mark.parametrize("count", [3, 12, 38, 1000])
def test_the_names_of_any_number_of_classes_keep_apart(count):
    figure = Figure(figsize=(4.8, 3), layout="constrained")
    parts = {"train": np.arange(2000), "test": np.arange(2000, 3000)}
    draw_class_counts(figure.subplots(), parts, np.arange(3000) % count, [f"Wg_jay {n}" for n in range(count)], 4)
    lines = drawn_lines(figure)
    assert flaws(figure, lines) == []
    assert sum(line.text.startswith("Wg_jay") for line in lines) == (count if count < 1000 else 0)
