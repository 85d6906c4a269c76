"""Audio files and corpora for the tests."""

import numpy as np
import soundfile

import shardmill
from shardmill.kinds import speech

STATIC = {"delta_order": 0, "use_cmvn": False}


def voice(count, seed=0, rate_hz=16000):
    """Return a swelling tone over noise, on the 16-bit grid so that lossless formats keep it exactly."""
    generator, times = np.random.default_rng(seed), np.arange(count) / rate_hz
    tone = np.sin(2 * np.pi * generator.uniform(120, 300) * times) * np.sin(5 * times)
    return (np.round(8000 * tone + generator.normal(0, 1000, count)) / 32768).astype(np.float32)


def write_audio(path, samples, rate_hz=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate_hz, **options)
    return path


def write_texts(folder, **texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def write_librispeech(root, speakers=5, each=3):
    """The n-th utterance has 60 + 17 n frames. No transcript ends in a newline."""
    for number in range(speakers):
        speaker, lines = 11 + number, []
        chapter = root / "train-clean-100" / str(speaker) / "7"
        for take in range(each):
            place, key = number * each + take, f"{speaker}-7-{take:04}"
            write_audio(chapter / f"{key}.flac", voice(400 + 160 * (59 + 17 * place), place))
            lines.append(f"{key} WORDS OF TAKE {take}")
        (chapter / f"{speaker}-7.trans.txt").write_text("\n".join(lines))
    (root / "SPEAKERS.TXT").write_text(
        ";ID |SEX| SUBSET | MINUTES | NAME\n11  | F | train-clean-100 | 25 | |A|B\n12  | M | train-clean-100 | 9 | C\n"
    )
    return root


def stored(source, out, **options):
    speech.preprocess(source, out, jobs=1, **options)
    return shardmill.open(out)


def waveforms(source, out, **options):
    dataset = stored(source, out, feat_type="waveform", **options)
    return {key: dataset[key]["features"][:, 0] for key in dataset.keys}


def reasons(result):
    return {entry["key"]: entry["reason"] for entry in result.skipped}
