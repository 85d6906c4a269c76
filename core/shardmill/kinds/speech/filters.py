"""Kaldi's windows, mel filters and cepstral transform, in float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.kinds.speech.settings import FeatureSettings


def window(settings: FeatureSettings) -> NDArray[np.float64]:
    angles = 2 * np.pi * np.arange(settings.window_samples) / (settings.window_samples - 1)
    cosine, constant = np.cos(angles), settings.blackman_coeff
    windows: dict[str, NDArray[np.float64]] = {
        "hanning": 0.5 - 0.5 * cosine,
        "povey": (0.5 - 0.5 * cosine) ** 0.85,
        "hamming": 0.54 - 0.46 * cosine,
        "rectangular": np.ones_like(cosine),
        "blackman": constant - 0.5 * cosine + (0.5 - constant) * np.cos(2 * angles),
    }
    return windows[settings.window_type]


def mel_weights(settings: FeatureSettings) -> NDArray[np.float64]:
    """Return (FFT bins without the last, filters): triangles of height 1, evenly spaced in mel."""
    low, high = _mel([settings.low_freq, settings.top_hz])
    spacing = (high - low) / (settings.mel_bins + 1)
    bins = _mel(np.arange(settings.fft_samples // 2) * settings.sample_rate / settings.fft_samples)
    rise = (bins[:, None] - low) / spacing - np.arange(settings.mel_bins)
    weights: NDArray[np.float64] = np.minimum(rise, 2 - rise).clip(0)
    return weights


def cepstral_weights(settings: FeatureSettings) -> NDArray[np.float64]:
    """Return (filters, coefficients): the orthonormal DCT-II, times the lifter."""
    count, orders, lifter = settings.mel_bins, np.arange(settings.num_ceps), settings.cepstral_lifter
    weights: NDArray[np.float64] = np.cos(np.pi * np.outer(np.arange(count) + 0.5, orders) / count)
    weights *= np.sqrt(np.where(orders == 0, 2 if settings.htk_compat else 1, 2) / count)
    if lifter:
        weights *= 1 + lifter / 2 * np.sin(np.pi * orders / lifter)
    return weights


def _mel(hertz: ArrayLike) -> NDArray[np.float64]:
    mels: NDArray[np.float64] = 1127 * np.log1p(np.divide(hertz, 700))
    return mels
