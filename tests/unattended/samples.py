"""One small, sound file for each parser, with the call that reads it."""

import io
import json
import pickle
import struct
import tarfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

import shardmill
from shardmill.pipeline.options import BuildOptions
from shardmill.settings import parameters
from shardmill_cli.config import config_options
from unattended import corpora


def preprocess(kind, source="raw", **options):
    return partial(import_module(f"shardmill.kinds.{kind}").preprocess, source, "out", jobs=1, **options)


def idx(shape, values=b""):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + values


def _write(name, content):
    Path("raw").mkdir(exist_ok=True)
    path = Path("raw", name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _of_corpus(build, name):
    corpora.prepare(corpora.BUILDS[build], ".", corpora.first(2))
    return Path(name), partial(corpora.BUILDS[build].call, ".", shard_size=10**6)


def _kaldi(name):
    corpora.write_sources("speech", ".", corpora.first(2))
    _write("wav.scp", "a s00.wav\nb s01.wav\n")
    _write("segments", "a1 a 0.0 0.08\na2 a 0.05 0.15\nb1 b 0 -1\n")
    _write("utt2spk", "a1 x\na2 x\nb1 y\n")
    return Path("raw", name), preprocess("speech")


def _utterance_list():
    corpora.write_sources("speech", ".", corpora.first(2))
    path = _write("list.csv", 'id,wav,start,stop,text\na,s00.wav,0,2000,"one, two"\nb,s01.wav,100,2100,three\n')
    return path, preprocess("speech", path)


def _librispeech(name):
    import soundfile

    chapter = Path("raw/dev-clean/19/198")
    chapter.mkdir(parents=True)
    soundfile.write(chapter / "19-198-0000.flac", np.random.default_rng(0).uniform(-0.1, 0.1, 900), 16000)
    (chapter / "19-198.trans.txt").write_text("19-198-0000 ONE TWO\n")
    _write("SPEAKERS.TXT", ";ID |SEX| SUBSET |MINUTES| NAME\n19 | F | dev-clean | 25.19 | A Reader\n")
    return next(Path("raw").rglob(name)), preprocess("speech")


def _mnist(role):
    _write("train-images-idx3-ubyte", idx((3, 2, 2), bytes(range(12))))
    _write("train-labels-idx1-ubyte", idx((3,), bytes([0, 1, 2])))
    return next(Path("raw").glob(f"*{role}*")), preprocess("images")


def _cifar_pickle():
    return pickle.dumps({b"data": np.zeros((1, 3072), np.uint8), b"labels": [3], b"filenames": [b"a.png"]}, 4)


def _cifar(name, content):
    return _write(name, content), preprocess("images", classes=tuple("abcdefghij"))


def _cifar_archive():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        entry = tarfile.TarInfo("cifar-10-batches-py/data_batch_1")
        entry.size = len(_cifar_pickle())
        archive.addfile(entry, io.BytesIO(_cifar_pickle()))
    return _cifar("cifar.tar", packed.getvalue())


def _npy(kind, **options):
    Path("raw").mkdir()
    np.save("raw/a.npy", np.arange(24, dtype=np.uint16).reshape(2, 3, 4))
    return Path("raw/a.npy"), preprocess(kind, **options)


def _verbs():
    _, call = _of_corpus("preprocess captions", "")
    path = _write("verbs.json", json.dumps({"s00": [[1], [2, 49]], "s01": [[], [3]]}))
    return path, partial(call, actions=[path])


def _glove():
    corpora.write_sources("captions", ".", corpora.first(2))
    path = _write("glove.txt", "".join(f"{word} 0.25 -1e-2 3\n" for word in corpora.WORDS))
    return path, partial(shardmill.build_vocab, ["raw/train.json"], "vocab.json", min_word_count=0, glove=path)


def _split_list():
    shardmill.write("data", ({"key": key} for key in ("one", "two", "three")))
    lists = {"from_": [f"train={_write('train.txt', 'one' + chr(10) + 'two')}", f"test={_write('test.txt', 'three')}"]}
    return Path("raw/train.txt"), partial(shardmill.split, "data", redraw=True, **lists)


def _config():
    path = _write("c.yaml", "preprocess: &all\n  jobs: 2\n  ecg: {shard-size: 1MB}\nslice:\n  <<: {limit: 3}\n")
    return path, partial(config_options, str(path), "preprocess ecg", parameters(BuildOptions))


# Each writes into the current folder, and returns the file and the call.
SAMPLES = {
    "WFDB header": partial(_of_corpus, "preprocess ecg", "raw/s00.hea"),
    "WFDB signal": partial(_of_corpus, "preprocess ecg", "raw/s00.dat"),
    "WFDB annotations": partial(_of_corpus, "preprocess ecg", "raw/s00.atr"),
    "WAV": partial(_of_corpus, "preprocess speech", "raw/s00.wav"),
    "wav.scp": partial(_kaldi, "wav.scp"),
    "Kaldi segments": partial(_kaldi, "segments"),
    "utt2spk": partial(_kaldi, "utt2spk"),
    "list of utterances": _utterance_list,
    "LibriSpeech transcripts": partial(_librispeech, "*.trans.txt"),
    "LibriSpeech speakers": partial(_librispeech, "SPEAKERS.TXT"),
    "caption annotations": partial(_of_corpus, "preprocess captions", "raw/train.json"),
    "durations": partial(_of_corpus, "preprocess captions", "raw/durations.csv"),
    "video features": partial(_of_corpus, "preprocess captions", "raw/features/s00_bn.npy"),
    "verb ids": _verbs,
    "vocabulary": partial(_of_corpus, "slice captions", "raw/vocab.json"),
    "GloVe": _glove,
    "PNG": partial(_of_corpus, "preprocess images", "raw/cat/s00.png"),
    "idx images": partial(_mnist, "images"),
    "idx labels": partial(_mnist, "labels"),
    "CIFAR pickle": lambda: _cifar("data_batch_1", _cifar_pickle()),
    "CIFAR binary": partial(_cifar, "data_batch_1.bin", bytes(3073)),
    "CIFAR archive": _cifar_archive,
    "TIFF": partial(_of_corpus, "preprocess microscopy", "raw/s00.tif"),
    "npy stack": partial(_npy, "microscopy", axes="CYX"),
    "npy rows": partial(_npy, "arrays", rows=True),
    "npz": partial(_of_corpus, "preprocess arrays", "raw/s00.npz"),
    "table of labels": partial(_of_corpus, "preprocess arrays", "raw/labels.csv"),
    "list of a split": _split_list,
    "config": _config,
}
