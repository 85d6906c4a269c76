"""Window maxima beside OpenCV and SciPy, splitting batches beside a plain Dataset; then size and memory."""

import hashlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import scipy
import tifffile
import torch
from scipy import ndimage
from torch.utils.data import DataLoader

import shardmill
from harness import (
    SHARED,
    Row,
    arguments,
    cores,
    peak_megabytes,
    peer,
    peer_python,
    race,
    report,
    scratch,
    shardmill_command,
    timed,
)
from microscopy_plain import PlainSplitting
from shardmill.kinds.microscopy import EmptyPatches, Splitting, preprocess, window_max

REAL = SHARED / "data" / "microscopy"
OPENCV = "5.1.0.95"
PATCH = BATCH = 64
# About a fifth of the windows of the large frames' second channel are below this.
THRESHOLD = 130
AUGMENTED = {
    "flip_rotate": True,
    "uncorrelated": True,
    "alpha_ranges": [(0.3, 0.7)] * 2,
    "empty_channel": 1,
    "empty_prob": 0.2,
}


def large_frames(count, side):
    image = tifffile.imread(REAL / "xyc_16bit__nup_nuclei.tif")
    image = np.pad(image, [(0, 0), *((0, side - length) for length in image.shape[1:])], "symmetric")
    return np.stack([np.roll(image, 37 * number, axis=2) for number in range(count)])


def stored(folder, name, stack):
    tifffile.imwrite(folder / f"{name}.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    preprocess(folder / f"{name}.tif", folder / name, jobs=1)
    return shardmill.open(folder / name)


def rate(count, function, *positional, **named):
    return count / timed(function, *positional, **named)


def maxima_rows(folder, planes, call, rounds):
    def opencv(window, expected):
        speed, digest = call("dilate", path=folder / "planes.npy", window=window)
        assert digest == expected
        return speed

    rows, ours = [], {}
    for dtype, window in [
        ("uint16", 16),
        ("uint16", 32),
        ("uint16", 64),
        ("uint16", 256),
        ("float32", 16),
        ("float32", 64),
    ]:
        frames = planes.astype(dtype)
        np.save(folder / "planes.npy", frames)
        expected = hashlib.sha256(window_max(frames, window).tobytes()).hexdigest()
        rivals = {
            "ours": partial(rate, len(frames), window_max, frames, window),
            "OpenCV": partial(opencv, window, expected),
        }
        speeds = race(rivals, rounds)
        ours[dtype, window] = speeds["ours"]
        rows.append(
            Row(f"`window_max`, {dtype}, window {window}", speeds["ours"], "frames/s", "OpenCV", speeds["OpenCV"], 1)
        )
    narrow, wide = (1000 / ours["uint16", window] for window in (32, 256))
    return [*rows, Row("`window_max`, window 256", wide, "ms a frame", "window 32", narrow, 2, at_most=True)]


def plain_maxima_rows(planes, rounds):
    filtered, looped = planes[0].copy(), np.empty((64, 64), planes.dtype)
    maxima = window_max(planes[0], PATCH)

    def loop():
        for y, x in np.ndindex(looped.shape):
            looped[y, x] = planes[0, y : y + PATCH, x : x + PATCH].max()

    speeds = race(
        {
            "ours": partial(rate, len(planes), window_max, planes, PATCH),
            "SciPy": partial(rate, 1, ndimage.maximum_filter, planes[0], PATCH, output=filtered, origin=-PATCH // 2),
            "a Python loop": partial(rate, looped.size / maxima.size, loop),
        },
        rounds,
    )
    np.testing.assert_array_equal(filtered[: 1 - PATCH, : 1 - PATCH], maxima)
    np.testing.assert_array_equal(looped, maxima[:64, :64])
    return [
        Row("`window_max`, uint16, window 64", speeds["ours"], "frames/s", name, speeds[name], target)
        for name, target in [("SciPy", 10), ("a Python loop", 200)]
    ]


def patches_a_second(loader, least):
    """Time whole epochs until they hold `least` patches."""
    count = seconds = 0
    while count < least:
        sizes = []
        seconds += timed(sizes.extend, (len(batch["input"]) for batch in loader))
        count += sum(sizes)
    return count / seconds


def copies_a_second(stack):
    out = np.empty(BATCH * 3 * PATCH**2 * 4, np.uint8)
    source = stack.reshape(-1).view(np.uint8)
    pieces = source[: len(source) // len(out) * len(out)].reshape(-1, len(out))
    return rate(BATCH * len(pieces), lambda: [np.copyto(out, piece) for piece in pieces])


def training(frames, **options):
    return shardmill.Loader(frames, BATCH, task=Splitting(patch=PATCH, **options), train=True)


def splitting_race(frames, stack, least, rounds, *, augmented=False):
    ours = next(iter(shardmill.Loader(frames, 400, task=Splitting(patch=PATCH))))
    for name, theirs in next(iter(DataLoader(PlainSplitting(stack, PATCH, random_crop=False), 400))).items():
        torch.testing.assert_close(ours[name], theirs, rtol=0, atol=1e-4)
    if augmented:
        corners = EmptyPatches(frames, PATCH, THRESHOLD, channel=1).draw(100_000, seed=0)
        loader = training(frames, **AUGMENTED, empty_threshold=THRESHOLD)
        plain = PlainSplitting(stack, PATCH, **AUGMENTED, empty_corners=corners)
    else:
        loader, plain = training(frames), PlainSplitting(stack, PATCH)
    rivals = {
        "ours": partial(patches_a_second, loader, 4 * least),
        "plain": partial(patches_a_second, DataLoader(plain, BATCH, shuffle=True), least),
    }
    return race(rivals, rounds)


def splitting_rows(folder, stack, few, many, least, rounds):
    small_stack = np.tile(tifffile.imread(REAL / "xyzc_16bit__dna_conf_wf.tif"), (10, 1, 1, 1))
    races = {
        "small frames": splitting_race(stored(folder, "small", small_stack), small_stack, least, rounds),
        "large frames": splitting_race(few, stack[: len(few)], least, rounds),
        "large frames, augmented": splitting_race(few, stack[: len(few)], least, rounds, augmented=True),
    }
    loaders = {"few": training(few), "many": training(many), "levels": training(few, levels=3)}
    rivals = {name: partial(patches_a_second, loader, least) for name, loader in loaders.items()}
    speeds = race({**rivals, "copy": partial(copies_a_second, stack)}, rounds)
    return [
        *(
            Row(f"`Splitting`, {what}", both["ours"], "patches/s", "a plain Dataset", both["plain"], 12)
            for what, both in races.items()
        ),
        Row("`Splitting`, large frames", speeds["few"], "patches/s", "a plain copy", speeds["copy"]),
        Row("`Splitting`, ten times the frames", speeds["many"], "patches/s", f"{len(few)} frames", speeds["few"]),
        Row("`Splitting`, `levels=3`", speeds["levels"], "patches/s", "one level", speeds["few"]),
    ]


def size_rows(folder, side, counts):
    """Read each stack's channels as frames, and search those."""
    search = (
        "import sys, shardmill, shardmill.kinds.microscopy as m; m.EmptyPatches(shardmill.open(sys.argv[1]), 64, {})"
    )
    measured = {}
    for name in "few", "many":
        out = folder / f"{name}-planes"
        build = shardmill_command(
            "preprocess", "microscopy", folder / f"{name}.tif", out, "--axes", "ZTYX", "--jobs", 1
        )
        build.append("--quiet")
        measured[name] = {
            ("`preprocess`", "MB"): peak_megabytes(*build),
            ("`preprocess`", "s"): timed(subprocess.run, [*build, "--force"], check=True),
            ("`EmptyPatches`", "MB"): peak_megabytes(sys.executable, "-c", search.format(THRESHOLD), out),
            ("`EmptyPatches`", "s"): timed(EmptyPatches, shardmill.open(out), PATCH, THRESHOLD),
        }
    size = f"{counts[1]} frames of {side} x {side}"
    rows = [
        Row(
            f"{'peak memory: ' if unit == 'MB' else ''}{what}, {size}",
            value,
            unit,
            f"{counts[0]} frames",
            measured["few"][what, unit],
        )
        for (what, unit), value in measured["many"].items()
    ]
    peak = measured["many"]["`EmptyPatches`", "MB"]
    return [*rows, Row(f"peak memory: `EmptyPatches`, {size}", peak, "MB", target=1000, at_most=True)]


def main():
    options = arguments(__doc__)
    count, side, least, rounds = (2, 512, 64, 1) if options.quick else (5, 2048, 5000, 5)
    python = peer_python("microscopy", [f"opencv-python-headless=={OPENCV}"])
    with scratch() as folder:
        stack = large_frames(10 * count, side)
        few, many = stored(folder, "few", stack[:count]), stored(folder, "many", stack)
        planes = np.ascontiguousarray(stack[:count, 0])
        with cores(1), peer(python, Path(__file__).with_name("microscopy_peer.py")) as call:
            rows = [
                *maxima_rows(folder, planes, call, rounds),
                *plain_maxima_rows(planes, rounds),
                *splitting_rows(folder, stack, few, many, least, rounds),
                *size_rows(folder, side, (2 * len(few), 2 * len(many))),
            ]
    report("microscopy", rows, write=options.write, versions=f"OpenCV {OPENCV}, SciPy {scipy.__version__}")


if __name__ == "__main__":
    main()
