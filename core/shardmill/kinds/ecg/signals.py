"""WFDB signal files: formats 16 and 212 directly, every other layout through the wfdb package."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.kinds.ecg.header import BYTES_PER_VALUE, MAX_SAMPLES, Channel, Header

_MISSING_CODES = {16: -32768, 212: -2048}
_MILLIVOLTS = {"mv": 1.0, "uv": 1e-3, "µv": 1e-3, "μv": 1e-3, "v": 1e3}
# Gaps between segments take no room on disk, so a short header could otherwise ask for any amount of memory.
_MAX_SEGMENTED_VALUES = 2**30


@dataclass(frozen=True)
class Lead:
    """Millivolts are (values - baseline) / gain, except at the ascending positions `missing`."""

    name: str
    values: NDArray[Any]
    baseline: float
    gain: float
    missing: NDArray[np.intp]
    checksum_differs: bool = False


def choose_channels(header: Header, wanted: Sequence[str] | None) -> list[int]:
    """Return the numbers of the leads `wanted`, or else of the channels in mV, or else of all voltages."""
    channels = header.channels
    listed = ", ".join(f"{channel.name} ({channel.unit})" for channel in channels) or "none"
    voltages = [number for number, channel in enumerate(channels) if channel.unit.lower() in _MILLIVOLTS]
    if wanted is None:
        if not voltages:
            raise DataError(f"{header.path}: no signal is a voltage; it has {listed}. Leave the record out.")
        return [number for number in voltages if channels[number].unit.lower() == "mv"] or voltages
    names = [channel.name.lower() for channel in channels]
    chosen = [
        names.index(lead.lower()) if lead.lower() in names else int(lead) if lead.isdecimal() else -1 for lead in wanted
    ]
    for lead, number in zip(wanted, chosen, strict=True):
        if number not in voltages:
            raise DataError(f"{header.path}: has no ECG lead {lead}; it has {listed}. Choose other --leads.")
    if len(set(chosen)) < len(chosen):
        raise DataError(f"{header.path}: --leads names one lead twice; it has {listed}. Choose other --leads.")
    return chosen


def read_leads(header: Header, numbers: Sequence[int]) -> list[Lead]:
    """Read these channels, or raise DataError if a file is shorter than the header says."""
    for part in header.segments or (header,):
        length = _checked_length(part)
    direct = not header.segments and all(
        channel.format in _MISSING_CODES and channel.per_frame == 1 and not channel.skew for channel in header.channels
    )
    if not direct:
        return _read_with_wfdb(header, numbers)
    frames: dict[str, NDArray[np.int16]] = {}
    leads = []
    for number in numbers:
        channel = header.channels[number]
        sharing = [other for other, same in enumerate(header.channels) if same.file == channel.file]
        if channel.file not in frames:
            values = _read_values(header.beside(channel.file), header.channels[sharing[0]], length * len(sharing))
            frames[channel.file] = values.reshape(length, len(sharing))
        leads.append(_lead(channel, np.ascontiguousarray(frames[channel.file][:, sharing.index(number)])))
    return leads


def _checked_length(header: Header) -> int:
    """Return the number of frames; without one in the header, the first file's size gives it."""
    length = header.length
    for file in dict.fromkeys(channel.file for channel in header.channels):
        channels = [channel for channel in header.channels if channel.file == file]
        if len({channel.format for channel in channels}) > 1:
            raise DataError(f"{header.path}: gives {file} more than one format. Copy the header again, or mend it.")
        if file == "~" or channels[0].format not in BYTES_PER_VALUE:
            continue
        frame_bytes = BYTES_PER_VALUE[channels[0].format] * sum(channel.per_frame for channel in channels)
        size, offset = os.path.getsize(header.beside(file)), channels[0].byte_offset
        if length is None:
            length = min(max(0, int((size - offset) / frame_bytes + 1e-6)), MAX_SAMPLES)
        if size < (needed := offset + math.ceil(length * frame_bytes - 1e-6)):
            raise DataError(
                f"{header.beside(file)}: is cut short: {size:,} bytes, where {os.path.basename(header.path)} "
                f"needs {needed:,}. Copy the file again."
            )
    return length or 0


def _read_values(path: str, channel: Channel, count: int) -> NDArray[np.int16]:
    if channel.format == 16:
        return np.fromfile(path, "<i2", count, offset=channel.byte_offset)
    pairs = (count + 1) // 2
    packed = np.zeros(3 * pairs + 1, np.uint8)
    with open(path, "rb") as file:
        file.seek(channel.byte_offset)
        file.readinto(packed[:-1].data)
    values = np.empty((pairs, 2), np.int16)
    # Each value is put into the top 12 bits, so that the shift back extends its sign.
    np.left_shift(np.ndarray(pairs, "<i2", packed, strides=(3,)), 4, out=values[:, 0])
    triples = packed[:-1].reshape(pairs, 3)
    values[:, 1] = (triples[:, 1] & 0xF0).astype(np.int16) << 8 | triples[:, 2].astype(np.int16) << 4
    values >>= 4
    return values.reshape(-1)[:count]


def _lead(channel: Channel, values: NDArray[np.int16]) -> Lead:
    code = _MISSING_CODES[channel.format]
    missing = np.flatnonzero(values == code) if values.min(initial=0) == code else np.empty(0, np.intp)
    # Writers that compute no checksum put 0.
    differs = bool(channel.checksum) and (int(values.sum(dtype=np.int16)) - (channel.checksum or 0)) % 65536 != 0
    gain = channel.gain / _MILLIVOLTS[channel.unit.lower()]
    return Lead(channel.name, values, channel.baseline, gain, missing, differs)


def _check_that_wfdb_agrees(header: Header) -> None:
    """The package reads only ASCII, and silently stops in the middle of a gain such as 1E3."""
    import wfdb

    try:
        theirs = wfdb.rdheader(os.path.abspath(header.path)[:-4])
        scales = list(zip(theirs.file_name, theirs.adc_gain, theirs.baseline, strict=True))
    except (ValueError, OSError, IndexError, TypeError):
        scales = []
    if scales != [(channel.file, channel.gain, channel.baseline) for channel in header.channels]:
        raise DataError(
            f"{header.path}: this layout is read by the wfdb package, which misreads the header. "
            "Save it as ASCII under a lower-case .hea, with plain numbers and file names."
        )


def _read_with_wfdb(header: Header, numbers: Sequence[int]) -> list[Lead]:
    import wfdb

    name = os.path.abspath(header.path)[:-4]
    if "::" in name:
        raise DataError(f"{header.path}: the wfdb package would take '::' for a URL. Rename the folder or file.")
    if header.segments and (header.length or 0) * len(numbers) > _MAX_SEGMENTED_VALUES:
        raise DataError(f"{header.path}: has over {_MAX_SEGMENTED_VALUES:,} values. Give its segments as sources.")
    for part in header.segments or (header,):
        _check_that_wfdb_agrees(part)
    # Frames come apart, because wfdb would average a missing value's code into its neighbours.
    record = wfdb.rdrecord(name, channels=sorted(set(numbers)), smooth_frames=False)
    columns = dict(zip(sorted(set(numbers)), zip(record.e_p_signal, record.units, strict=True), strict=True))
    leads = []
    for number in numbers:
        channel = header.channels[number]
        values, unit = columns[number]
        values = values.reshape(record.sig_len, -1).mean(axis=1) if len(values) > record.sig_len else values
        # The package drops the letters outside ASCII, which turns "µV" into "V".
        unit = unit if header.segments and unit and channel.unit.isascii() else channel.unit
        leads.append(Lead(channel.name, values, 0, 1 / _MILLIVOLTS[unit.lower()], np.flatnonzero(np.isnan(values))))
    return leads
