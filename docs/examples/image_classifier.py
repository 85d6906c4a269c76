"""Train a small image classifier on CIFAR, on one process or several, and resume it after a kill.

    python docs/examples/image_classifier.py cifar-10-batches-py
    torchrun --standalone --nproc-per-node 2 docs/examples/image_classifier.py cifar-10-batches-py --checkpoint run.pt

The same command again goes on from the checkpoint, and ends with the weights of an unbroken run.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import shardmill
from shardmill.kinds.images import Classification, preprocess

BATCH_SIZE = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="CIFAR-10 or CIFAR-100: a folder or an archive")
    parser.add_argument("--steps", type=int, default=1000, help="training steps in all")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--init-method", default="env://", help="how torchrun's processes find each other")
    return parser.parse_args()


def make_model(channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (16, 32, 64):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, classes))
    return model.to(memory_format=torch.channels_last)


def train(model: nn.Module, loader: shardmill.Loader, options: argparse.Namespace, is_first: bool) -> float:
    """Train up to the last step, and return the share of the time that went on waiting for batches."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=options.steps)
    # The loader's state is the same on all processes, so one file serves them all.
    stateful = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        if (planned := saved["schedule"]["total_steps"]) != options.steps:
            sys.exit(f"error: {options.checkpoint} is from a run of {planned} steps. Pass the same, or another file.")
        for name, owner in stateful.items():
            owner.load_state_dict(saved[name])
        if is_first:
            print(f"resumed at step {schedule.last_epoch}")
    shared = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    waited = 0.0
    started = asked = time.perf_counter()
    # torch's schedules call their count of steps `last_epoch`.
    while schedule.last_epoch < options.steps:
        for batch in islice(loader, options.steps - schedule.last_epoch):
            waited += time.perf_counter() - asked
            optimizer.zero_grad()
            nn.functional.cross_entropy(shared(batch["x"]), batch["y"], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
            is_due = schedule.last_epoch % options.save_every == 0 or schedule.last_epoch == options.steps
            if is_first and options.checkpoint and is_due:
                # Written aside, so that a kill never leaves half a checkpoint.
                aside = options.checkpoint.with_name(f"{options.checkpoint.name}.part")
                torch.save({name: owner.state_dict() for name, owner in stateful.items()}, aside)
                aside.replace(options.checkpoint)
            asked = time.perf_counter()
    return waited / (time.perf_counter() - started)


@torch.no_grad()
def accuracy(model: nn.Module, dataset: shardmill.Dataset, task: Classification) -> float:
    model.eval()
    # One process scores the whole part, so it must not read only its share.
    batches = shardmill.Loader(dataset, 256, task=task, world_size=1)
    return sum(int((model(batch["x"]).argmax(1) == batch["y"]).sum()) for batch in batches) / len(dataset)


def run(options: argparse.Namespace, folder: Path, rank: int, processes: int) -> None:
    # The same sources give the same dataset, so each process can build its own, and again after a kill.
    preprocess(options.data, folder, jobs=1)
    shardmill.split(folder, ratios="train=80,valid=20", seed=42)
    training, valid = shardmill.open(folder, split="train"), shardmill.open(folder, split="valid")
    task = Classification(pad=4, flip=0.5, normalize=True, channels_last=True)
    loader = shardmill.Loader(training, BATCH_SIZE // processes, task=task, train=True, seed=0)
    torch.manual_seed(0)
    model = make_model(training.fields["image"].shape[0], len(training.fields["label"].classes))
    waiting = train(model, loader, options, is_first=rank == 0)
    if rank == 0:
        score = accuracy(model, valid, task)
        baseline = np.mean(valid.column("label") == np.bincount(training.column("label")).argmax())
        error = np.sqrt(score * (1 - score) / len(valid))
        print(f"accuracy on {len(valid):,} held-out images: {score:.1%} (always the commonest class: {baseline:.1%})")
        print(f"waiting for data: {waiting:.1%} of the training time")
        if len(valid) < 2000:
            print(f"With so few images the score means little: its standard error is {100 * error:.1f} points.")


def main() -> None:
    options = parse_arguments()
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if processes > 1:
        distributed.init_process_group("gloo", options.init_method, rank=rank, world_size=processes)
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(options, Path(folder, "images"), rank, processes)
    except shardmill.ShardmillError as error:
        sys.exit(f"error: {error}")
    finally:
        if processes > 1:
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
