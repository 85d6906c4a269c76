"""Train a small captioner on YouCook2's real sentences and SYNTHETIC video features, and score it on held-out videos.

python docs/examples/captioner.py youcook2/

The real features take many gigabytes. Here a clip's rows are noise plus a random vector for each word of its sentence.
"""

import argparse
import json
import tempfile
import time
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardmill
from shardmill.kinds import captions

SECONDS_PER_ROW, FEATURE_WIDTH, VIDEO_SLOTS, MODEL_WIDTH = 2, 64, 16, 128


@cache
def look_of(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=FEATURE_WIDTH)


def write_synthetic_features(annotations, folder):
    folder.mkdir()
    noise = np.random.default_rng(0)
    for path in annotations:
        for name, video in json.loads(path.read_text(encoding="utf-8")).items():
            rows = noise.normal(size=(int(video["duration"] / SECONDS_PER_ROW) + 1, FEATURE_WIDTH))
            for (start, end), sentence in zip(video["timestamps"], video["sentences"], strict=True):
                looks = [look_of(word) for word in captions.tokenize(sentence)]
                rows[int(start / SECONDS_PER_ROW) : int(end / SECONDS_PER_ROW) + 1] += sum(looks) / len(looks) ** 0.5
            np.save(folder / f"{name}.npy", rows.astype(np.float32))


class Captioner(nn.Module):
    """A GRU that reads the words so far, each beside the mean of the clip's rows."""

    def __init__(self, vocabulary_size):
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, MODEL_WIDTH - FEATURE_WIDTH)
        self.memory = nn.GRU(MODEL_WIDTH, MODEL_WIDTH, batch_first=True)
        self.next_word = nn.Linear(MODEL_WIDTH + FEATURE_WIDTH, vocabulary_size)

    def forward(self, batch, ids):
        clip = batch["video_feature"].sum(1, keepdim=True) / batch["video_mask"].sum(1)[:, None, None]
        clip = clip.expand(-1, ids.shape[1], -1)
        return torch.cat([self.memory(torch.cat([self.words(ids), clip], 2))[0], clip], 2)

    def logits_and_labels(self, batch):
        """Return both for the slots that have a next word."""
        is_labelled = batch["text_labels"] >= 0
        return self.next_word(self(batch, batch["text_ids"])[is_labelled]), batch["text_labels"][is_labelled]

    def describe(self, batch):
        """Return ids that go on from [BOS] with the likeliest word each time."""
        ids = batch["text_ids"][:, :1]
        while ids.shape[1] < batch["text_ids"].shape[1]:
            ids = torch.cat([ids, self.next_word(self(batch, ids)[:, -1:]).argmax(2)], 1)
        return ids


def train(model, clips, steps):
    """Return the seconds that training took, and those of them spent waiting for batches."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.005, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loader = shardmill.Loader(clips, 64, task=captions.Captioning(), train=True)
    batches = (batch for _ in range(steps) for batch in loader)
    start, waiting = time.perf_counter(), 0.0
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        waiting += time.perf_counter() - asked
        optimizer.zero_grad()
        nn.functional.cross_entropy(*model.logits_and_labels(batch)).backward()
        optimizer.step()
        schedule.step()
    return time.perf_counter() - start, waiting


def commonest_followers(clips, vocabulary):
    """Return, for each id, the one that most often comes next: a baseline that sees no video."""
    ids = clips.column("text_ids")
    counts = np.zeros((len(vocabulary), len(vocabulary)), int)
    np.add.at(counts, (ids[:, :-1], ids[:, 1:]), 1)
    return torch.from_numpy(counts.argmax(1))


@torch.no_grad()
def evaluate(model, clips, followers, vocabulary):
    loader, hits = shardmill.Loader(clips, 128, task=captions.Captioning()), []
    for batch in loader:
        logits, labels = model.logits_and_labels(batch)
        guesses = followers[batch["text_ids"][batch["text_labels"] >= 0]]
        hits.append(torch.stack([logits.argmax(1) == labels, guesses == labels], 1))
    ours, baseline = torch.cat(hits).float().mean(0)
    print(f"Next word right in {len(clips):,} held-out clips: {ours:.1%}; the commonest follower: {baseline:.1%}.")
    print("The features are synthetic and made from the sentences, so this says nothing about real video.")
    (batch,) = shardmill.Loader(clips.select(range(min(3, len(clips)))), 3, task=captions.Captioning())
    for ids, clip in zip(model.describe(batch), batch["meta"], strict=True):
        print(f"  annotation: {clip['gt_sentence']!r}\n       model: {vocabulary.decode(ids)!r}")


def main(folder, options):
    torch.manual_seed(0)
    annotations = [options.youcook2 / "captioning_train.json", options.youcook2 / "captioning_val.json"]
    write_synthetic_features(annotations, folder / "feats")
    captions.preprocess(annotations, folder / "videos", features=folder / "feats", seconds_per_row=SECONDS_PER_ROW)
    shardmill.build_vocab(folder / "videos", folder / "words.json")
    captions.slice_clips(
        folder / "videos", folder / "clips", vocab=folder / "words.json", layout="untied", max_v_len=VIDEO_SLOTS
    )
    clips = shardmill.open(folder / "clips", "train")
    vocabulary = captions.Vocabulary.of(clips)
    model = Captioner(len(vocabulary))
    seconds, waiting = train(model, clips, options.steps)
    print(f"{options.steps} steps in {seconds:.0f} s, {waiting / seconds:.1%} of it waiting for data.")
    evaluate(model, shardmill.open(folder / "clips", "valid"), commonest_followers(clips, vocabulary), vocabulary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("youcook2", type=Path, help="a folder with captioning_train.json and captioning_val.json")
    parser.add_argument("--steps", type=int, default=1000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
