"""Cleaning a lead: filling gaps, resampling, baseline removal and the band-pass, in float64."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.kinds.ecg.settings import RecordSettings, samples_in
from shardmill.kinds.ecg.signals import Lead

# Long records are cleaned in pieces with margins, which gives the same numbers in little memory.
_PIECE_SAMPLES = 100_000


def tap_count(rate_hz: float) -> int:
    return samples_in(0.3, rate_hz) | 1


def band_pass_taps(band_hz: tuple[float, float], rate_hz: float) -> NDArray[np.float64]:
    """Return the Hamming-windowed FIR band-pass with gain 1 at the band's centre, as scipy's `firwin` does."""
    count = tap_count(rate_hz)
    low, high = (2 * edge / rate_hz for edge in band_hz)
    places = np.arange(count) - count // 2
    taps = (high * np.sinc(high * places) - low * np.sinc(low * places)) * np.hamming(count)
    scaled: NDArray[np.float64] = taps / (taps * np.cos(np.pi * places * (low + high) / 2)).sum()
    return scaled


@cache
def _two_way_response(band_hz: tuple[float, float], rate_hz: float) -> NDArray[np.complex128]:
    taps = band_pass_taps(band_hz, rate_hz)
    return np.fft.rfft(np.convolve(taps, taps[::-1]), 1 << (12 * len(taps)).bit_length())


def band_pass(values: NDArray[np.float64], band_hz: tuple[float, float], rate_hz: float) -> NDArray[np.float64]:
    """Filter forwards and backwards, as scipy's `filtfilt` does, in one overlap-save convolution."""
    response = _two_way_response(band_hz, rate_hz)
    reach, size, count = tap_count(rate_hz) - 1, 2 * (len(response) - 1), len(values)
    hop = size - 2 * reach
    blocks = -(-count // hop)
    extended = np.empty(blocks * hop + 2 * reach)
    extended[:reach] = 2 * values[0] - values[reach:0:-1]
    extended[reach : reach + count] = values
    extended[reach + count : 2 * reach + count] = 2 * values[-1] - values[-2 : -2 - reach : -1]
    extended[2 * reach + count :] = 0
    spectra = np.fft.rfft(np.ndarray((blocks, size), np.float64, extended, strides=(8 * hop, 8)))
    spectra *= response
    return np.fft.irfft(spectra)[:, 2 * reach :].reshape(-1)[:count]


def median_window(seconds: float, rate_hz: float) -> int:
    return samples_in(seconds, rate_hz) | 1


def without_baseline(values: NDArray[np.float64], seconds: tuple[float, float], rate_hz: float) -> NDArray[np.float64]:
    from scipy.ndimage import median_filter

    baseline = values
    for span in seconds:
        baseline = median_filter(baseline, median_window(span, rate_hz), mode="nearest")
    return values - baseline


@dataclass(frozen=True)
class Cleaning:
    """The settings at one record's rate. `ratio` is the stored rate over the file's."""

    settings: RecordSettings
    rate_hz: float
    ratio: Fraction

    def length(self, file_length: int) -> int:
        return -(-file_length * self.ratio.numerator // self.ratio.denominator)

    def apply(self, lead: Lead, out: NDArray[np.float32]) -> None:
        """Write a lead's cleaned millivolts to `out`."""
        up, down = self.ratio.numerator, self.ratio.denominator
        reach = tap_count(self.rate_hz) if self.settings.band_pass else 0
        if self.settings.baseline:
            reach += sum(median_window(span, self.rate_hz) for span in self.settings.baseline_windows)
        # In whole periods of the resampler, whose own filter reaches 10 samples of the lower rate.
        margin = (reach // up + 11) * down
        piece = max(_PIECE_SAMPLES // max(up, down), 8 * margin // down) * down
        fills = _gap_fills(lead)
        for start in range(0, len(lead.values), piece):
            first, last = max(0, start - margin), min(len(lead.values), start + piece + margin)
            values = lead.values[first:last].astype(np.float64)
            if fills.size:
                gaps = slice(*lead.missing.searchsorted([first, last]))
                values[lead.missing[gaps] - first] = fills[gaps]
            values -= lead.baseline
            values /= lead.gain
            target = out[start * up // down : (start + piece) * up // down]
            skipped = (start - first) * up // down
            target[:] = self._clean(values)[skipped : skipped + len(target)]

    def _clean(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.ratio != 1:
            values = _resample(values, self.ratio)
        if self.settings.baseline:
            values = without_baseline(values, self.settings.baseline_windows, self.rate_hz)
        return band_pass(values, self.settings.filter_band, self.rate_hz) if self.settings.band_pass else values


def _gap_fills(lead: Lead) -> NDArray[np.float64]:
    """Return straight lines across the missing samples; at the record's ends, the nearest value."""
    if not lead.missing.size:
        return np.empty(0)
    ends = np.flatnonzero(np.diff(lead.missing) > 1)
    beside = np.union1d(lead.missing[np.append(0, ends + 1)] - 1, lead.missing[np.append(ends, -1)] + 1)
    beside = beside[(beside >= 0) & (beside < len(lead.values))]
    if not beside.size:
        return np.full(len(lead.missing), float(lead.baseline))
    return np.asarray(np.interp(lead.missing, beside, lead.values[beside]))


def _resample(values: NDArray[np.float64], ratio: Fraction) -> NDArray[np.float64]:
    from scipy.signal import resample_poly

    taps: Any = _resampling_taps(ratio)
    return resample_poly(values, ratio.numerator, ratio.denominator, window=taps, padtype="edge")


@cache
def _resampling_taps(ratio: Fraction) -> NDArray[np.float64]:
    """Return scipy's default filter, with each phase scaled to pass a constant exactly.

    Otherwise the 5 mV offset of some recorders comes out with a ripple.
    """
    from scipy.signal import firwin

    up, widest = ratio.numerator, max(ratio.numerator, ratio.denominator)
    taps: NDArray[np.float64] = firwin(20 * widest + 1, 1 / widest, window=("kaiser", 5.0))
    phases = np.arange(len(taps)) % up
    return taps / (up * np.bincount(phases, taps)[phases])
