"""Made-up WFDB records, for the demo and the tests. They look like ECG, and mean nothing medically."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

RATE_HZ = 200
_GAIN = 2000
_CLASSES = ("non", "persistent", "paroxysmal")
# Seconds from the R peak, width in seconds and height in mV of the P, Q, R, S and T waves.
_WAVES = ((-0.17, 0.025, 0.18), (-0.03, 0.01, -0.12), (0.0, 0.012, 1.0), (0.03, 0.01, -0.22), (0.24, 0.05, 0.28))


def write_corpus(folder: Path, subjects: int = 12, seconds: int = 150) -> list[Path]:
    """Write two records for each subject. The subjects take turns among the three diagnoses."""
    headers = []
    for subject in range(subjects):
        for number in (1, 2):
            start = seconds * (0.2 + 0.1 * number)
            episodes = [[], [(0.0, float(seconds))], [(start, start + 0.35 * seconds)]][subject % 3]
            headers.append(write_record(folder, f"data_{subject}_{number}", seconds, episodes, 2 * subject + number))
    return headers


def write_record(folder: Path, name: str, seconds: float, episodes: Sequence[tuple[float, float]], seed: int) -> Path:
    """Write a two-lead record with AF in the `episodes` (in seconds), and return its header's path."""
    import wfdb

    draws = np.random.default_rng(seed)
    times = np.arange(int(seconds * RATE_HZ)) / RATE_HZ
    in_af = np.zeros(len(times), bool)
    marks = []
    for start, stop in episodes:
        first, last = int(start * RATE_HZ), min(int(stop * RATE_HZ), len(times) - 1)
        in_af[first:last] = True
        marks += [(first, "+", "(AFIB"), (last, "+", "(N")]
    trace = in_af * 0.07 * np.sin(2 * np.pi * draws.uniform(5, 7) * times)
    beat, resting = int(0.4 * RATE_HZ), draws.uniform(0.75, 1.0)
    while beat < len(times):
        marks.append((beat, "N", ""))
        near = slice(max(0, beat - RATE_HZ // 2), beat + RATE_HZ // 2)
        # Fibrillation has no P wave, and no steady beat.
        for delay, width, height in _WAVES[int(in_af[beat]) :]:
            trace[near] += height * np.exp(-0.5 * ((times[near] - times[beat] - delay) / width) ** 2)
        beat += int(RATE_HZ * (draws.uniform(0.38, 0.85) if in_af[beat] else draws.normal(resting, 0.02)))
    wander = 0.1 * np.sin(2 * np.pi * 0.2 * times + draws.uniform(0, 6))
    leads = np.outer(trace, draws.uniform(0.6, 1.4, 2)) + wander[:, None] + draws.normal(0, 0.015, (len(times), 2))

    folder.mkdir(parents=True, exist_ok=True)
    diagnosis = 0 if not episodes else 1 if in_af[:-1].all() else 2
    wfdb.wrsamp(
        name,
        RATE_HZ,
        ["mV", "mV"],
        ["I", "II"],
        d_signal=np.rint(leads * _GAIN).astype(np.int16),
        fmt=["16", "16"],
        adc_gain=[_GAIN, _GAIN],
        baseline=[0, 0],
        comments=[f"{_CLASSES[diagnosis]} atrial fibrillation", "synthetic"],
        write_dir=str(folder),
    )
    samples, symbols, texts = zip(*sorted(marks), strict=True)
    wfdb.wrann(name, "atr", np.array(samples), list(symbols), aux_note=list(texts), write_dir=str(folder))
    return folder / f"{name}.hea"
