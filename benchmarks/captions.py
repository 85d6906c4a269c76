"""Caption batches and build-vocab on one core: real annotations, synthetic features."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import nltk
import numpy as np
import torch

import captions_baseline as baseline
import shardmill
from harness import (
    PROJECT,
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
from shardmill.kinds.captions import Captioning, preprocess, slice_clips

synthetic = SimpleNamespace(**run_path(str(PROJECT / "tests/captions/synthetic.py")))
YOUCOOK, ACTIVITYNET = SHARED / "data/captions/youcook2", SHARED / "data/captions/activitynet"
DURATIONS = YOUCOOK / "captioning_video_feat_duration.csv"
VERBS = YOUCOOK / "extract_verbs/vidname2index_train.json"
WORDS = YOUCOOK / "cost_word2idx.json"
CLIPS, VIDEOS = 64, 16

MEMORY_PROBE = """
import re, sys, shardmill
from shardmill.kinds.captions import Captioning
loader = shardmill.Loader(shardmill.open(sys.argv[1]), int(sys.argv[2]), task=Captioning(), train=True, drop_last=True)
print(max(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) for _ in range(2) for _ in loader))
"""


def first_videos(source, count, out):
    videos = dict(islice(json.loads(source.read_text()).items(), count))
    return videos, synthetic.write_json(out, videos)


def check_equal(clips, plain, batch_size):
    """Compare the first batch of each, and return ours."""
    ours = next(iter(shardmill.Loader(shardmill.open(clips), batch_size, task=Captioning(), prefetch=0)))
    theirs = plain.collate([plain[position] for position in range(min(batch_size, len(plain)))])
    for name in theirs[0] if plain.recurrent else theirs:
        expected = torch.stack([step[name] for step in theirs]) if plain.recurrent else theirs[name]
        if not torch.equal(ours[name], expected):
            raise SystemExit(f"the baseline's {name} differs from ours")
    return ours


def our_rate(clips, batch_size, passes):
    loader = shardmill.Loader(shardmill.open(clips), batch_size, task=Captioning(), train=True)

    def rate():
        start = time.perf_counter()
        count = sum(sum(batch.get("step_sizes", [len(batch["meta"])])) for _ in range(passes) for batch in loader)
        return count / (time.perf_counter() - start)

    return rate


def baseline_rate(plain, batch_size, batches):
    orders = np.random.default_rng(0)

    def rate():
        order = orders.permutation(len(plain))[: batch_size * batches].tolist()
        loader = torch.utils.data.DataLoader(plain, batch_size, sampler=order, collate_fn=plain.collate)
        seconds = timed(lambda: sum(1 for _ in loader))
        return sum(len(plain.samples[position][1]) for position in order) / seconds

    return rate


def give_to_peer(clips, folder):
    """Write each clip's unpadded features beside its finished ids, masks and labels."""
    folder.mkdir()
    dataset = shardmill.open(clips)
    for position, batch in enumerate(shardmill.Loader(dataset, 1, task=Captioning())):
        arrays = {name: value[0].numpy() for name, value in batch.items() if getattr(value, "ndim", 0) == 2}
        features = {name: value for name, value in dataset[position].items() if name.endswith("_feature")}
        np.savez(folder / f"{position:06}.npz", **arrays, **features)


def copy_rate(batch):
    """Return a function that times a plain copy of a padded batch's bytes, in clips a second."""
    source = np.ones(sum(getattr(value, "nbytes", 0) for value in batch.values()), np.uint8)
    target, clips = source.copy(), len(batch["meta"])
    return lambda: clips / timed(np.copyto, target, source)


def store_videos(root, count):
    """Store some videos and a tenth of them. Return their annotations, and the peak memory of both builds."""
    videos, listing = first_videos(YOUCOOK / "captioning_train.json", count, root / "train.json")
    counts = synthetic.row_counts(DURATIONS, "youcook2")
    synthetic.write_features(root / "feats", {name: counts[name] for name in videos}, detections=True)
    flags = ["--features", root / "feats", "--detections", root / "feats", "--durations", DURATIONS, "--actions", VERBS]
    flags += ["--jobs", 1, "--shard-size", "64MB", "--quiet"]
    return listing, [
        peak_megabytes(*shardmill_command("preprocess", "captions", listing, root / out, *flags, "--max-videos", most))
        for out, most in (("videos", count), ("few-videos", count // 10))
    ]


def feature_rows(root, call, quick):
    listing, (building, building_few) = store_videos(root, 10 if quick else 40)
    slice_clips(root / "videos", root / "three", vocab=WORDS)
    slice_clips(root / "few-videos", root / "tenth", vocab=WORDS)
    slice_clips(root / "videos", root / "joint", vocab=WORDS, layout="joint", recurrent=True)
    shutil.rmtree(root / "videos")
    inputs = (listing, WORDS, root / "feats", DURATIONS)
    three = baseline.ThreeStream(*inputs, verbs=VERBS, most_clips=12, recurrent=False)
    joint = baseline.Joint(*inputs, most_clips=12, recurrent=True)
    size, passes = (4, 1) if quick else (CLIPS, 4)
    ours = check_equal(root / "three", three, size)
    check_equal(root / "joint", joint, VIDEOS)
    give_to_peer(root / "three", root / "cut")
    version = call("store", clips=root / "cut", out=root / "arrow")
    shutil.rmtree(root / "cut")
    for name, digest in call("digests", positions=list(range(size))).items():
        if digest != hashlib.sha256(ours[name].numpy()).hexdigest():
            raise SystemExit(f"the peer's {name} differs from ours")
    with cores(1):
        rates = race(
            {
                "ours": our_rate(root / "three", size, passes),
                "peer": partial(call, "clips_a_second", batch_size=size, passes=passes),
                "copy": copy_rate(ours),
                "baseline": baseline_rate(three, size, 1),
            }
        )
        del ours
        recurrent = race(
            {"ours": our_rate(root / "joint", VIDEOS, 2 * passes), "baseline": baseline_rate(joint, VIDEOS, 2)}
        )
    # Batches so small that even a tenth of the videos fills the loader's queue.
    whole, tenth = (loader_megabytes(root / name, 1 if quick else 4) for name in ("three", "tenth"))
    speeds = [
        Row("Three-stream", rates["ours"], "clips/s", "baseline", rates["baseline"], 50),
        Row("Three-stream", rates["ours"], "clips/s", "Hugging Face datasets", rates["peer"], 1.5),
        Row("Three-stream", rates["ours"], "clips/s", "a plain copy of the padded batch", rates["copy"]),
        Row("Joint, recurrent", recurrent["ours"], "clips/s", "baseline", recurrent["baseline"], 8),
    ]
    memory = [
        Row(f"Peak memory of a three-stream loader, batches of {size}", loader_megabytes(root / "three", size), "MB"),
        Row("Peak memory of a loader, ten times the videos", whole, "MB", "a tenth", tenth, 1.1, at_most=True),
        Row("Peak memory of preprocess, ten times the videos", building, "MB", "a tenth", building_few),
    ]
    return version, speeds, memory


def loader_megabytes(clips, batch_size):
    return int(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, clips, str(batch_size)])) * 1024 / 1e6


def coot_rows(root, quick):
    videos, listing = first_videos(ACTIVITYNET / "train.json", 100 if quick else 3000, root / "coot-train.json")
    synthetic.write_coot(root / "coot.h5", {name: len(video["sentences"]) for name, video in videos.items()})
    preprocess(listing, root / "embedded", corpus="activitynet", coot=root / "coot.h5")
    words = ACTIVITYNET / "mart_word2idx.json"
    slice_clips(root / "embedded", root / "few-coot", vocab=words, max_videos=len(videos) // 10)
    for what, recurrent, size in (("COOT", False, CLIPS), ("COOT, recurrent", True, VIDEOS)):
        slice_clips(root / "embedded", root / what, vocab=words, recurrent=recurrent)
        plain = baseline.Coot(listing, words, root / "coot.h5", most_clips=6, recurrent=recurrent)
        check_equal(root / what, plain, size)
        with cores(1):
            rivals = {
                "ours": our_rate(root / what, size, 2),
                "baseline": baseline_rate(plain, size, 1 if quick else 10),
            }
            if not recurrent:
                rivals["tenth"] = our_rate(root / "few-coot", size, 20)
            rates = race(rivals)
        yield Row(what, rates["ours"], "clips/s", "baseline", rates["baseline"], None if recurrent else 50)
        if not recurrent:
            yield Row("COOT, ten times the videos", rates["ours"], "clips/s", "a tenth", rates["tenth"])


def vocabulary_row(root, quick):
    videos, listing = first_videos(ACTIVITYNET / "train.json", 300 if quick else None, root / "words-train.json")

    def with_nltk():
        sentences = (text for video in json.loads(listing.read_text()).values() for text in video["sentences"])
        counts = Counter(token for sentence in sentences for token in baseline.nltk_tokens(sentence))
        (root / "theirs.json").write_text(json.dumps(sorted(word for word, count in counts.items() if count > 3)))

    def ours():
        (root / "ours.json").unlink(missing_ok=True)
        shardmill.build_vocab(listing, root / "ours.json")

    with cores(1):
        seconds = race({"ours": partial(timed, ours), "nltk": partial(timed, with_nltk)})
    words, theirs = (json.loads((root / name).read_text()) for name in ("ours.json", "theirs.json"))
    # Later releases of nltk keep 6'2 whole, which costs them two digits.
    if any(not re.fullmatch(r"\d", word) for word in set(list(words)[7:]) ^ set(theirs)):
        raise SystemExit("nltk's words differ from ours")
    count = sum(len(video["sentences"]) for video in videos.values())
    return Row("Vocabulary", count / seconds["ours"], "sentences/s", "nltk", count / seconds["nltk"], 5)


def main():
    options = arguments(__doc__)
    python = peer_python("captions", ["datasets==5.2.0"])
    with scratch() as root:
        with cores(1), peer(python, Path(__file__).with_name("captions_peer.py")) as call:
            version, speeds, memory = feature_rows(root, call, options.quick)
        rows = [*speeds, *coot_rows(root, options.quick), vocabulary_row(root, options.quick), *memory]
    report("captions", rows, write=options.write, versions=f"datasets {version}, nltk {nltk.__version__}")


if __name__ == "__main__":
    main()
