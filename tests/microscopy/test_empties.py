"""Window maxima and empty windows, against their plain definitions."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.lib.stride_tricks import sliding_window_view

from microscopy.making import cells, frames_of, noise
from shardmill import DataError, ShardmillError, UsageError
from shardmill.kinds.microscopy import EmptyPatches, window_max

DTYPES = ["u1", "i1", "u2", "i2", ">u2", "u4", "f4", ">f4", "f8"]


def plain_maxima(frames, window):
    return sliding_window_view(frames, (window, window), axis=(-2, -1)).max(axis=(-2, -1))


@st.composite
def frames_and_window(draw):
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 24), st.integers(1, 24)))
    return draw(arrays(draw(st.sampled_from(DTYPES)), shape)), draw(st.integers(1, min(shape[1:])))


@given(frames_and_window())
def test_window_max_is_the_maximum_of_each_window(case):
    frames, window = case
    before, maxima = frames.tobytes(), window_max(frames, window)
    np.testing.assert_array_equal(maxima, plain_maxima(frames, window))
    assert maxima.dtype == frames.dtype.newbyteorder("=")
    assert frames.tobytes() == before


@pytest.mark.parametrize("window", [1, 2, 7, 13, 16])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_window_max_across_the_strips_of_a_wide_strided_frame(window, dtype):
    frames = noise((1, 9000, 50), dtype, high=60_000).transpose(0, 2, 1)[:, ::-1]
    along_x = sliding_window_view(frames, window, axis=2).max(axis=-1)
    np.testing.assert_array_equal(window_max(frames, window), sliding_window_view(along_x, window, axis=1).max(axis=-1))


@given(frames_and_window(), st.sampled_from([-300, -0.5, 0, 0.5, 1, 77.25, 256, 70_000, 1e40]), st.booleans())
def test_the_empty_windows_are_those_below_the_threshold(case, threshold, allow_negative):
    frames, window = case
    with np.errstate(invalid="ignore"):
        maxima = plain_maxima(frames, window).astype(np.float64)
    expected = np.argwhere((maxima < threshold) & ((maxima >= 0) | allow_negative))
    if not len(expected):
        with pytest.raises(DataError, match="no window"):
            EmptyPatches(frames, window, threshold, allow_negative=allow_negative)
        return
    empties = EmptyPatches(frames, window, threshold, allow_negative=allow_negative)
    assert (len(empties), empties.count, empties.windows) == (len(expected), len(expected), maxima.size)
    np.testing.assert_array_equal(empties.corners(), expected)
    np.testing.assert_array_equal(empties.corners([len(expected) - 1, 0, 0]), expected[[-1, 0, 0]])


def test_every_drawn_window_of_a_dataset_is_below_the_threshold(tmp_path):
    stacks = cells(2), cells(3, height=61, width=30, seed=1)
    frames = [*stacks[0], *stacks[1]]
    empties = EmptyPatches(frames_of(tmp_path, *stacks), 12, 20, channel=1)
    drawn = empties.draw(2000, seed=0)
    assert empties.count == sum((plain_maxima(frame[1], 12) < 20).sum() for frame in frames) < empties.windows
    assert set(drawn[:, 0]) == set(range(5))
    for frame, y, x in drawn:
        patch = frames[frame][1, y : y + 12, x : x + 12]
        assert patch.shape == (12, 12) and patch.max() < 20
    np.testing.assert_array_equal(drawn, empties.draw(2000, seed=0))


def test_draws_are_uniform_over_windows_not_over_frames():
    frames = np.full((3, 4, 4), 9, np.uint8)
    frames[0, :2, :2] = frames[2] = 0
    _, counts = np.unique(EmptyPatches(frames, 2, 1).draw(20_000, seed=1), axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [2000] * 10, atol=170)


def test_the_threshold_that_the_error_advises_gives_some():
    frames = noise((2, 20, 20)) + 100
    smallest = plain_maxima(frames, 4).min()
    with pytest.raises(DataError, match=f"a threshold above {smallest} gives some"):
        EmptyPatches(frames, 4, smallest)
    assert EmptyPatches(frames, 4, smallest + 0.01).count == (plain_maxima(frames, 4) == smallest).sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EmptyPatches(np.full((1, 4, 4), -3), 2, 5), "only with allow_negative"),
        (lambda: EmptyPatches(np.full((1, 4, 4), np.nan), 2, 5), "NaN"),
        (lambda: EmptyPatches(np.zeros((1, 4, 9)), 5, 5), "4 x 9, smaller than a patch of 5"),
        (lambda: EmptyPatches(np.zeros((1, 2, 4, 4)), 2, 5, channel=2), "has 2 channels"),
        (lambda: EmptyPatches(np.zeros((4, 4)), 2, 5), r"\(N, H, W\)"),
        (lambda: EmptyPatches(np.zeros((1, 4, 4)), 2, None), "threshold"),
        (lambda: EmptyPatches(np.zeros((1, 4, 4)), 2, np.nan), "threshold"),
        (lambda: EmptyPatches(np.zeros((1, 4, 4)), 2, 5).corners([9]), "There are 9 empty windows"),
        (lambda: EmptyPatches(np.zeros((1, 4, 4)), 2, 5).draw(-1), "count"),
        (lambda: window_max(np.zeros((1, 4, 9)), 5), "4 x 9, smaller than"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ShardmillError, match=message):
        call()


@pytest.mark.parametrize("window", [0, -1, 2.0, True, None])
def test_a_window_is_a_whole_number(window):
    with pytest.raises(UsageError, match="whole number"):
        window_max(np.zeros((1, 4, 4)), window)


def test_memory_is_under_two_bits_a_window():
    frames = np.broadcast_to(np.zeros((512, 512), np.uint16), (100, 512, 512))
    tracemalloc.start()
    empties = EmptyPatches(frames, 16, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert empties.count == 100 * 497**2 > 4 * peak


def test_a_negative_seed_is_refused():
    with pytest.raises(UsageError, match="seed"):
        EmptyPatches(np.zeros((1, 4, 4)), 2, 1).draw(1, seed=-1)
