"""Kaldi's fbank, MFCC and spectrogram, a cache-sized block of frames at a time."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from shardmill.kinds.speech import filters
from shardmill.kinds.speech.banded import bands_of, multiply
from shardmill.kinds.speech.settings import FeatureSettings
from shardmill.store.hashing import hash_labels

Floats = NDArray[np.float32]

_EPSILON = 2.0**-23
_BLOCK_VALUES = 256 * 512
_BAND_FILTERS = 16


def static_features(samples: Floats, settings: FeatureSettings, key: str = "") -> Floats:
    """Return (frames, columns) for at least one frame of samples. `key` seeds the dither."""
    if settings.sample_scale != 1:
        samples = samples * np.float32(settings.sample_scale)
    features = samples[:, None] if settings.is_waveform else _extractor(settings)(samples, key)
    if settings.subtract_mean:
        features = features - features.mean(axis=0, dtype=np.float64).astype(np.float32)
    return features


class _Extractor:
    """The tables that some settings imply. It keeps no state, so threads may share it."""

    def __init__(self, settings: FeatureSettings) -> None:
        self._settings = settings
        self._block_frames = max(4, _BLOCK_VALUES // settings.fft_samples)
        # As large as a block, so that windowing is one flat loop.
        self._window = np.zeros((self._block_frames, settings.fft_samples), np.float32)
        self._window[:, : settings.window_samples] = filters.window(settings)
        # NumPy's transform stays in float32 only if it divides by its length. SciPy's takes 0.2 s to import.
        self._window *= settings.fft_samples
        self._filters_power = settings.use_power or settings.feat_type == "mfcc"
        if settings.feat_type != "spectrogram":
            # Each weight twice, for the squares of the real and the imaginary part: the product adds them.
            weights = filters.mel_weights(settings).repeat(2 if self._filters_power else 1, axis=0)
            self._mel = bands_of(weights, _BAND_FILTERS)
        if settings.feat_type == "mfcc":
            self._cepstral = bands_of(filters.cepstral_weights(settings), _BAND_FILTERS)

    def __call__(self, samples: Floats, key: str) -> Floats:
        settings = self._settings
        count, width, shift = settings.frame_count(len(samples)), settings.window_samples, settings.shift_samples
        samples = np.ascontiguousarray(samples if settings.snip_edges else self._mirrored(samples, count))
        is_spectrogram = settings.feat_type == "spectrogram"
        noise = np.random.default_rng(int(hash_labels("dither", settings.seed, key))) if settings.dither else None
        energy = np.empty(count, np.float32) if settings.use_energy or is_spectrogram else None
        out = np.empty((count, settings.static_columns if is_spectrogram else settings.mel_bins), np.float32)
        buffer = np.zeros((min(count, self._block_frames), settings.fft_samples), np.float32)
        for start in range(0, count, len(buffer)):
            block = slice(start, min(start + len(buffer), count))
            frames = buffer[: block.stop - start]
            span = samples[start * shift : (block.stop - 1) * shift + width]
            self._fill(frames, span, noise, None if energy is None else energy[block])
            self._reduce(np.fft.rfft(frames, norm="forward"), out[block])
        if settings.use_log_fbank or settings.feat_type != "fbank":
            np.log(np.maximum(out, _EPSILON, out=out), out=out)
        if energy is not None:
            energy = np.log(np.maximum(energy, max(_EPSILON, settings.energy_floor)))
        return self._arranged(out, energy)

    def _mirrored(self, samples: Floats, count: int) -> Floats:
        width, shift = self._settings.window_samples, self._settings.shift_samples
        first = shift // 2 - width // 2
        beyond = first + (count - 1) * shift + width - len(samples)
        return np.pad(samples, (max(0, -first), max(0, beyond)), "symmetric")[max(0, first) :]

    def _framed(self, span: Floats, count: int) -> Floats:
        settings = self._settings
        return as_strided(span, (count, settings.window_samples), (4 * settings.shift_samples, 4), writeable=False)

    def _fill(self, frames: Floats, span: Floats, noise: np.random.Generator | None, energy: Floats | None) -> None:
        """Write the windowed frames of `span`, times their length, and their energy."""
        settings = self._settings
        width, coefficient = settings.window_samples, settings.preemphasis_coefficient
        raw = self._framed(span, len(frames))
        if noise is None:
            # Frames overlap, so this is less work on the signal than on each frame.
            emphasised = self._framed(_emphasised(span, coefficient), len(frames))
        else:
            raw = raw + np.float32(settings.dither) * noise.standard_normal(raw.shape, np.float32)
            emphasised = _emphasised(raw, coefficient)
        means = np.einsum("ij->i", raw) / width if settings.remove_dc_offset else np.zeros(len(raw), np.float32)
        # Pre-emphasis is linear: of a frame's mean, it leaves this share.
        with np.errstate():
            # With its default buffer, NumPy copies rows this short before it works on them, at twice the cost.
            np.setbufsize(16)
            np.subtract(emphasised, (means * (1 - coefficient))[:, None], out=frames[:, :width])
        frames[:, 0] = (raw[:, 0] - means) * (1 - coefficient)
        frames *= self._window[: len(frames)]
        if energy is not None:
            measured = raw - means[:, None] if settings.raw_energy else frames / settings.fft_samples
            np.einsum("ij,ij->i", measured, measured, out=energy)

    def _reduce(self, spectrum: NDArray[np.complexfloating], out: Floats) -> None:
        parts = spectrum.view(np.float32)
        if self._settings.feat_type == "spectrogram":
            np.square(parts, out=parts)
            np.add(parts[:, ::2], parts[:, 1::2], out=out)
        else:
            multiply(np.square(parts, out=parts) if self._filters_power else np.abs(spectrum), self._mel, out)

    def _arranged(self, out: Floats, energy: Floats | None) -> Floats:
        settings = self._settings
        if settings.feat_type == "fbank":
            if energy is None:
                return out
            return np.column_stack([out, energy] if settings.htk_compat else [energy, out])
        if settings.feat_type == "mfcc":
            mels, out = out, np.empty((len(out), settings.num_ceps), np.float32)
            multiply(mels, self._cepstral, out)
        if energy is not None:
            out[:, 0] = energy
        return np.roll(out, -1, axis=1) if settings.feat_type == "mfcc" and settings.htk_compat else out


_extractor = lru_cache(maxsize=4)(_Extractor)


def _emphasised(values: Floats, coefficient: float) -> Floats:
    """Subtract a share of the sample before, along the last axis. The first sample is left to the caller."""
    out = np.empty_like(values)
    out[..., 0] = 0
    np.multiply(values[..., :-1], -coefficient, out=out[..., 1:])
    out += values
    return out
