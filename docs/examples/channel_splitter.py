"""Train a small U-Net to split the mean of a stack's channels into those channels, and score it on held-out frames.

python docs/examples/channel_splitter.py xyzc_16bit__dna_conf_wf.tif
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardmill
from shardmill.kinds import microscopy

PATCH, GRID = 64, 32


def block(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GELU(), nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GELU()
    )


class UNet(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.fine = block(1, 8)
        self.coarse = nn.Sequential(block(8, 16, 2), block(16, 32, 2), nn.Conv2d(32, 8, 1), nn.Upsample(scale_factor=4))
        self.head = nn.Conv2d(17, channels, 3, 1, 1)

    def forward(self, mixed):
        fine = self.fine(mixed)
        return self.head(torch.cat([mixed, fine, self.coarse(fine)], 1))


def train(loader, channels, steps):
    """Return the model, the seconds that its training took, and those of them spent waiting for batches."""
    model = UNet(channels)
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = (batch for _ in range(steps) for batch in loader)
    start, waiting = time.perf_counter(), 0.0
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        waiting += time.perf_counter() - asked
        loss = nn.functional.mse_loss(model(batch["input"]), batch["target"])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model.eval(), time.perf_counter() - start, waiting


def best_rescaling(frames):
    """Return the baseline: each channel is the input times the one number that fits the training frames best."""
    products = squares = 0
    for batch in shardmill.Loader(frames, 64, task=microscopy.Splitting(patch=PATCH)):
        products += (batch["input"] * batch["target"]).sum((0, 2, 3))
        squares += batch["input"].square().sum()
    return lambda mixed: mixed * (products / squares)[:, None, None]


@torch.no_grad()
def predict(model, frames, statistics):
    """Return whole frames in the data's own units. Patches overlap, and only their middles are used."""
    task = microscopy.Splitting(patch=PATCH, grid=GRID, statistics=statistics)
    patches = torch.cat([model(batch["input"]) for batch in shardmill.Loader(frames, 64, task=task)])
    return microscopy.stitch(task.denormalize(patches), frames, grid=GRID)


def error_of(predicted, frames):
    """Return each channel's root mean square error."""
    squares = [((guess - frame["image"]) ** 2).mean((1, 2)) for guess, frame in zip(predicted, frames, strict=True)]
    return np.sqrt(np.mean(squares, 0))


def main(folder, options):
    torch.manual_seed(0)
    microscopy.preprocess(options.stacks, folder / "frames")
    shardmill.split(folder / "frames", by="key", ratios="80,20")
    known, test = (shardmill.open(folder / "frames", part) for part in ("train", "test"))
    task = microscopy.Splitting(patch=PATCH, grid=GRID, flip_rotate=True)
    loader = shardmill.Loader(known, 16, task=task, train=True)
    model, seconds, waiting = train(loader, task.statistics["channels"], options.steps)
    print(f"{options.steps} steps in {seconds:.0f} s, {waiting / seconds:.1%} of it waiting for data.")

    errors, baselines = (error_of(predict(one, test, task.statistics), test) for one in (model, best_rescaling(known)))
    for channel, (error, baseline) in enumerate(zip(errors, baselines, strict=True)):
        print(f"Channel {channel}: held-out RMS error {error:,.1f} counts; the input rescaled: {baseline:,.1f}.")
    print(
        f"The {len(test)} held-out frames are neighbours of training frames, so this says little about new specimens. "
        "With several stacks, split by stack."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", help="a TIFF stack with two or more channels, or a folder of them")
    parser.add_argument("--steps", type=int, default=1000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
