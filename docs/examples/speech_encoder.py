"""Train a small encoder to fill in masked speech features, and score it on held-out speakers.

python docs/examples/speech_encoder.py LibriSpeech/
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import shardmill
from shardmill.kinds import speech

WIDTH = 128


class Encoder(nn.Module):
    """A transformer. The convolution before it spares it learning, from so little speech, which frames are near."""

    def __init__(self, columns):
        super().__init__()
        self.embed = nn.Linear(columns, WIDTH)
        self.neighbours = nn.Conv1d(WIDTH, WIDTH, 15, padding="same", groups=8)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.predict = nn.Linear(WIDTH, columns)

    def forward(self, batch):
        hidden = self.embed(batch["x"]) * batch["attention_mask"][..., None]
        hidden = hidden + self.neighbours(hidden.mT).mT + 0.1 * batch["position_encoding"]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=batch["attention_mask"] == 0)
        return self.predict(hidden)


def summed_error(prediction, batch):
    return ((prediction - batch["label"]).abs() * batch["label_mask"]).sum()


def train(model, loader, steps):
    """Return the seconds that training took, and those of them spent waiting for batches."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    start = asked = time.perf_counter()
    waiting = 0.0
    for step, batch in zip(range(steps), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False):
        waiting += time.perf_counter() - asked
        optimizer.param_groups[0]["lr"] = 0.003 * min((step + 1) / 20, 1 - step / steps)
        optimizer.zero_grad()
        (summed_error(model(batch), batch) / batch["label_mask"].sum()).backward()
        optimizer.step()
        asked = time.perf_counter()
    return time.perf_counter() - start, waiting


@torch.no_grad()
def score(predict, loader):
    """Return the mean absolute error where `label_mask` is true. Outside training, the masks never change."""
    errors, counts = zip(*((summed_error(predict(one), one), one["label_mask"].sum()) for one in loader), strict=True)
    return sum(errors) / sum(counts)


def main(folder, options):
    torch.manual_seed(0)
    speech.preprocess(options.corpus, folder / "feats")
    shardmill.split(folder / "feats", ratios="70,30", pool=True)
    speech.slice_chunks(folder / "feats", folder / "chunks", frames=150, min_frames=50)
    seen, unseen = (shardmill.open(folder / "chunks", part) for part in ("train", "test"))
    task = speech.MaskedReconstruction(position_encoding_size=WIDTH)
    model = Encoder(columns=seen[0]["features"].shape[1])
    seconds, waiting = train(model, shardmill.Loader(seen, 8, task=task, train=True), options.steps)
    print(f"{options.steps} steps in {seconds:.0f} s, {waiting / seconds:.1%} of it waiting for data.")

    test = shardmill.Loader(unseen, 32, task=task)
    print(f"Held-out L1 error on masked values: {score(model.eval(), test):.3f}.")
    mean, unchanged = score(lambda batch: 0, test), score(lambda batch: batch["x"], test)
    print(f"Always the utterance's mean: {mean:.3f}; the input as it is: {unchanged:.3f}.")
    print(
        f"That rests on {len(set(unseen.column('speaker')))} speakers. The deltas of nearby frames also give "
        "masked ones away, so a low error does not show that the encoder is of use for other tasks."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a LibriSpeech tree, Kaldi folder or list that names its speakers")
    parser.add_argument("--steps", type=int, default=800)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
