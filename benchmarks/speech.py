"""Speech beside lhotse and kaldi-native-fbank: fbank, stored features and masked batches; then memory and scale."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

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
from shardmill.kinds import speech
from shardmill.kinds.speech.features import static_features
from shardmill.kinds.speech.settings import FeatureSettings

FILES = sorted((SHARED / "data" / "speech" / "LibriSpeech").rglob("*.flac"))
SECONDS = sum(soundfile.info(path).duration for path in FILES)
EXTRACTORS = ("lhotse", "kaldi-native-fbank")
STATIC = {"delta_order": 0, "use_cmvn": False}
UNIT = "times real time"


def copy_corpus(folder, copies):
    """Copy the real utterances as new chapters of a LibriSpeech tree."""
    for copy in range(100, 100 + copies):
        for path in FILES:
            speaker, _, number = path.name.split("-")
            chapter = folder / "train-clean-100" / speaker / str(copy)
            chapter.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, chapter / f"{speaker}-{copy}-{number}")
    return folder


def write_long_recording(folder, seconds):
    """Write a Kaldi folder with one recording, and a segment of 25 s in every 30."""
    folder.mkdir()
    samples = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in FILES])
    with soundfile.SoundFile(folder / "long.flac", "w", 16000, 1) as file:
        while file.frames < seconds * 16000:
            file.write(samples[: seconds * 16000 - file.frames])
    (folder / "wav.scp").write_text("long long.flac\n")
    (folder / "segments").write_text("".join(f"{at:05} long {at} {at + 25}\n" for at in range(0, seconds, 30)))
    return folder


def check_same(ours, theirs, most=1e-2, mean=5e-5):
    gaps = np.abs(ours - np.array(theirs))
    assert gaps.max() <= most and gaps.mean() <= mean, (gaps.max(), gaps.mean())


def against_fastest(what, seconds, times, target=None):
    """Return a row for each peer. The target is on that of the fastest."""
    peers = sorted((name for name in times if name != "ours"), key=times.get)
    return [
        Row(what, seconds / times["ours"], UNIT, name, seconds / times[name], target if name == peers[0] else None)
        for name in peers
    ]


def fbank_rows(call, corpus, rounds):
    settings, signals = FeatureSettings(), [soundfile.read(path, dtype="float32")[0] for path in FILES]
    rivals = {"ours": partial(timed, lambda: sum(len(static_features(samples, settings)) for samples in signals))}
    for name in EXTRACTORS:
        check_same(static_features(signals[0], settings), call("fbank_of", path=FILES[0], extractor=name))
        rivals[name] = partial(call, "fbank", folder=corpus, extractor=name)
    return against_fastest("fbank of decoded samples", SECONDS, race(rivals, rounds), 2)


def store(corpus, out, **options):
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    return timed(speech.preprocess, corpus, out, jobs=1, **options)


def storing_rows(call, corpus, folder, seconds, rounds):
    rows = []
    for columns, options, writers in ((80, STATIC, ("numpy", "lilcom")), (240, {}, ("numpy",))):
        rivals = {"ours": partial(store, corpus, folder / f"ours-{columns}", snip_edges=False, **options)}
        for writer in writers:
            out = folder / f"{writer}-{columns}"
            rivals[f"lhotse, {writer}"] = partial(
                call, "store", folder=corpus, out=out, writer=writer, final=not options
            )
        rows += against_fastest(f"files to {columns} stored columns", seconds, race(rivals, rounds), 2)
        ours = shardmill.open(folder / f"ours-{columns}")[0]["features"]
        for writer in writers:
            # lilcom rounds to steps of 2**-5.
            tolerance = (3e-2, 1e-2) if writer == "lilcom" else ()
            check_same(ours, call("stored_features", out=folder / f"{writer}-{columns}"), *tolerance)
    return rows


def masked_loader(features, *, by_length=False, **options):
    task = speech.MaskedReconstruction(**options)
    return shardmill.Loader(shardmill.open(features), 8, task=task, train=True, by_length=by_length)


def epoch(loader):
    return timed(lambda: sum(len(batch["x"]) for batch in loader))


def copy_features(features):
    """Copy as many bytes as `x`, `label` and `label_mask` have without padding, into a buffer of one batch."""
    dataset = shardmill.open(features)
    source = np.ones(sum(dataset[key]["features"].size for key in dataset.keys) * 9 // 4, np.float32)
    parts = np.array_split(source, -(-len(dataset) // 8))
    buffer = np.ones_like(parts[0])
    return partial(timed, lambda: [np.copyto(buffer[: len(part)], part) for part in parts])


def loading_rows(call, corpus, folder, seconds, rounds):
    store(corpus, folder / "final")
    first = min(corpus.rglob("*.flac"))
    check_same(shardmill.open(folder / "final")[0]["features"], call("label_of", path=first, extractor="lhotse"))
    rows = []
    for what, by_length in (("masked batches of 8, by length", True), ("masked batches of 8, at random", False)):
        loader = masked_loader(folder / "final", by_length=by_length)
        batches = [batch["index"].tolist() for batch in loader]
        rivals = {
            "ours": partial(epoch, loader),
            "on the fly": partial(call, "extract_on_the_fly", folder=corpus, batches=batches, extractor="lhotse"),
            "lhotse, stored, unmasked": partial(call, "read_stored", out=folder / "numpy-240", batches=batches),
        }
        if by_length:
            rivals["a plain copy"] = copy_features(folder / "final")
        speeds = {name: seconds / time for name, time in race(rivals, rounds).items()}
        ours, targets = speeds.pop("ours"), {"on the fly": 20, "lhotse, stored, unmasked": 1}
        rows += [Row(what, ours, UNIT, name, speed, targets.get(name)) for name, speed in speeds.items()]
    late = masked_loader(folder / "ours-80", by_length=True, delta_order=2, use_cmvn=True)
    time = race({"ours": partial(epoch, late)}, rounds)["ours"]
    return [*rows, Row("by length, with deltas and CMVN at load time", seconds / time, UNIT)]


def scale_rows(folder, copies, long_seconds):
    """Run the whole command once for each corpus, with shards that the smallest one fills several times."""

    def peak_and_time(source):
        shutil.rmtree(folder / "out", ignore_errors=True)
        command = shardmill_command("preprocess", "speech", source, folder / "out", "--jobs", 1, "--quiet")
        peaks = []
        time = timed(lambda: peaks.append(peak_megabytes(*command, "--shard-size", "32MB")))
        return peaks[0], time

    small, large = (peak_and_time(copy_corpus(folder / f"x{n}", n)) for n in (copies, 10 * copies))
    hours = f"{10 * copies * SECONDS / 3600:.1f} hours"
    recording = write_long_recording(folder / "long", long_seconds)
    peak, time = peak_and_time(recording)
    segmented = f"a {long_seconds / 3600:.2g}-hour recording in {long_seconds // 30} segments"
    return [
        Row(f"`preprocess`, {hours}, with start-up", large[1], "s", "a tenth", small[1], 10, at_most=True),
        Row(f"peak memory, {hours}", large[0], "MB", "a tenth", small[0], 1.25, at_most=True),
        Row(segmented, long_seconds * 25 / 30 / time, UNIT, "short files", 10 * copies * SECONDS / large[1]),
        Row(f"peak memory, {segmented}", peak, "MB"),
    ]


def main():
    options = arguments(__doc__)
    copies, scale_copies, long_seconds, rounds = (1, 1, 600, 1) if options.quick else (4, 3, 3 * 3600, 3)
    # lhotse imports urllib3 without asking for it.
    packages = ["lhotse==1.33.0", "kaldi-native-fbank==1.22.4", "lilcom", "urllib3"]
    python = peer_python("speech", ["torch==2.13.0"], packages)
    with scratch() as folder, cores(1):
        corpus = copy_corpus(folder / "corpus", copies)
        with peer(python, Path(__file__).with_name("speech_peer.py")) as call:
            rows = fbank_rows(call, copy_corpus(folder / "once", 1), rounds)
            rows += storing_rows(call, corpus, folder, copies * SECONDS, rounds)
            rows += loading_rows(call, corpus, folder, copies * SECONDS, rounds)
        rows += scale_rows(folder, scale_copies, long_seconds)
    report("speech", rows, write=options.write, versions="lhotse 1.33.0, kaldi-native-fbank 1.22.4")


if __name__ == "__main__":
    main()
