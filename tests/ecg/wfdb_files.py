"""Small WFDB files for tests."""

import numpy as np
import wfdb

import shardmill
from shardmill.kinds import ecg


def write_signal(folder, name="r", *, values=None, rate=200, fmt="16", names=("I", "II"), units=None, comments=()):
    if values is None:
        values = np.random.default_rng(0).integers(-100, 100, (1001, len(names)))
    count = len(names)
    folder.mkdir(exist_ok=True)
    wfdb.wrsamp(
        name,
        rate,
        list(units or ["mV"] * count),
        list(names),
        d_signal=np.asarray(values),
        fmt=[fmt] * count,
        adc_gain=[50.0] * count,
        baseline=[3] * count,
        comments=list(comments),
        write_dir=str(folder),
    )
    return folder / f"{name}.hea"


def write_marks(folder, marks, name="r", suffix="atr", **options):
    """`marks` are (sample, symbol, text)."""
    samples, symbols, texts = zip(*marks, strict=True)
    wfdb.wrann(name, suffix, np.array(samples), list(symbols), aux_note=list(texts), write_dir=str(folder), **options)


def stored(source, out, **options):
    ecg.preprocess(source, out, jobs=1, **options)
    return shardmill.open(out)
