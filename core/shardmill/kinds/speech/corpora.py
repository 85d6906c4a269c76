"""Telling the kinds of corpus apart, and listing their utterances."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

from shardmill.errors import DataError, counted, some
from shardmill.inputs.folders import files_under
from shardmill.kinds.speech import librispeech
from shardmill.kinds.speech.kaldi import read_kaldi
from shardmill.kinds.speech.lists import read_list
from shardmill.kinds.speech.settings import FeatureSettings
from shardmill.kinds.speech.utterances import Remarks, Utterance

_READABLE = "wav wave flac ogg oga opus mp3 aif aiff aifc sph nist au snd caf w64 rf64"
# Listed too, so that the user hears how to convert them rather than missing them.
_UNREADABLE = "m4a aac wma amr webm shn wv1 wv2"
_AUDIO_SUFFIXES = frozenset(f"{_READABLE} {_UNREADABLE}".split())
_LIST_SUFFIXES = ("csv", "tsv", "scp")
_PART = "train|training|dev|val|valid|validation|test|testing"
_PART_FOLDER = re.compile(rf"({_PART})/", re.IGNORECASE)
_PART_IN_NAME = re.compile(rf"(?<![a-z])({_PART})(?![a-z])", re.IGNORECASE)


def suffix(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def list_utterances(paths: Sequence[Path], settings: FeatureSettings, remarks: Remarks) -> list[Utterance]:
    """Return the utterances of all SRC arguments, in the order of their keys."""
    utterances: list[Utterance] = []
    for path in paths:
        found = _read_corpus(path, settings.audio_root, remarks)
        if not found:
            raise DataError(
                f"{path}: holds no utterance. Give a folder of audio files, a Kaldi folder, or a CSV or TSV list."
            )
        if len(paths) > 1 and (subset := _subset_named_by(path)):
            found = [utterance._replace(subset=utterance.subset or subset) for utterance in found]
        utterances += found
    utterances.sort(key=lambda utterance: utterance.key)
    for one, other in pairwise(utterances):
        if one.key == other.key:
            raise DataError(
                f"Two utterances have the id {one.key} ({one.path}, {other.path}). "
                "Rename or leave out one; for folders of audio, give the folder above them as SRC."
            )
    if settings.speaker_pattern:
        utterances = _with_speakers(utterances, settings.speaker_pattern)
    return [_with_one_spelling(utterance) for utterance in utterances]


def _with_one_spelling(utterance: Utterance) -> Utterance:
    """Two encodings of an accent must not make two speakers, whom a split could part."""
    speaker = utterance.speaker
    return utterance._replace(speaker=normalize("NFC", speaker)) if speaker and not speaker.isascii() else utterance


def _read_corpus(path: Path, audio_root: Path | None, remarks: Remarks) -> list[Utterance]:
    if path.is_dir():
        scp = path / "wav.scp"
        return read_kaldi(scp, audio_root, remarks) if scp.exists() else _read_folder(path, remarks)
    if suffix(path.name) in _AUDIO_SUFFIXES:
        return _read_folder(path, remarks)
    return read_kaldi(path, audio_root, remarks) if suffix(path.name) == "scp" else read_list(path, audio_root)


def _read_folder(folder: Path, remarks: Remarks) -> list[Utterance]:
    tree = librispeech.Tree(remarks)
    utterances, lists = [], []
    deep_tree = None
    for name, path in files_under(folder):
        if suffix(name) in _LIST_SUFFIXES:
            lists.append(name)
        elif suffix(name) in _AUDIO_SUFFIXES:
            utterance = tree.utterance(name, path)
            if utterance is None:
                part = _PART_FOLDER.match(name)
                utterance = Utterance(name, path, subset=part[1] if part else None)
                if deep_tree is None and librispeech.has_layout(path):
                    deep_tree = Path(path).parents[librispeech.DEPTH - 1]
            utterances.append(utterance)
    if lists and not utterances:
        raise DataError(f"{folder}: holds no audio files, but {some(lists, 3)}. Give such a list as SRC.")
    if lists:
        remarks.warnings.append(
            f"{folder} is read as a folder of audio. To use {some(lists, 3)}, give the list as SRC."
        )
    if deep_tree:
        remarks.warnings.append(
            f"{deep_tree} is read as plain audio. For its speakers and transcripts, give it as SRC."
        )
    return utterances


def _subset_named_by(path: Path) -> str | None:
    """Return `dev` for dev.csv and `train_si84` for data/train_si84."""
    full = Path(os.path.abspath(path))
    name = full.name if full.is_dir() else full.parent.name if full.name == "wav.scp" else full.stem
    return name if _PART_IN_NAME.search(name) and suffix(full.name) not in _AUDIO_SUFFIXES else None


def _with_speakers(utterances: Sequence[Utterance], pattern: str) -> list[Utterance]:
    search = re.compile(pattern).search
    matches = (search(utterance.key) for utterance in utterances)
    speakers = [match[min(1, match.re.groups)] if match else None for match in matches]
    if missed := [utterance.key for utterance, speaker in zip(utterances, speakers, strict=True) if not speaker]:
        raise DataError(
            f"--speaker-pattern finds no speaker in {counted(len(missed), 'key')}: {some(missed, 3)}. Change it."
        )
    return [utterance._replace(speaker=speaker) for utterance, speaker in zip(utterances, speakers, strict=True)]
