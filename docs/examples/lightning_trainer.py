"""The Loader under Lightning, on two processes: pip install lightning, then run this file.

The Loader takes its rank from torch.distributed, and Lightning adds its own sampler only to a torch DataLoader, so
the samples are divided once. Every epoch checks that. The data is generated, and the score says nothing else.
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch

import shardmill

BATCH_SIZE = 32


def write_points(out):
    points = np.random.default_rng(0).normal(size=(1001, 8)).astype(np.float32)
    shardmill.write(out, ({"key": str(n), "x": x, "label": int(x.sum() > 0)} for n, x in enumerate(points)))
    shardmill.split(out, ratios="80,20")


class Classifier(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.data, self.seen = data, []
        self.linear = torch.nn.Linear(8, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    # In these hooks each process knows its device.
    def train_dataloader(self):
        return shardmill.Loader(shardmill.open(self.data, split="train"), BATCH_SIZE, train=True, device=self.device)

    def val_dataloader(self):
        return shardmill.Loader(shardmill.open(self.data, split="test"), BATCH_SIZE, device=self.device)

    def training_step(self, batch, step):
        if step == 0:
            self.seen = []
        self.seen += batch["index"][~batch["is_repeat"]].tolist()
        return torch.nn.functional.cross_entropy(self.linear(batch["x"]), batch["label"])

    def on_train_epoch_end(self):
        if not self.trainer.is_last_batch:
            return
        by_rank = [self.seen] * self.trainer.world_size
        if len(by_rank) > 1:
            torch.distributed.all_gather_object(by_rank, self.seen)
        count = len(self.trainer.train_dataloader.dataset)
        if sorted(index for seen in by_rank for index in seen) != list(range(count)):
            raise RuntimeError("the ranks did not read each sample exactly once")
        self.print(f"epoch {self.current_epoch}: {' + '.join(str(len(seen)) for seen in by_rank)} of {count} samples")

    def validation_step(self, batch):
        # Repeats only keep the ranks in step, and must not count.
        real = ~batch["is_repeat"]
        right = (self.linear(batch["x"]).argmax(1) == batch["label"]) & real
        counts = {"right": right.sum(), "ones": batch["label"][real].sum(), "samples": real.sum()}
        self.log_dict(
            {name: count.float() for name, count in counts.items()}, reduce_fx="sum", sync_dist=True, batch_size=1
        )


def train(folder, options):
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.processes,
        strategy="ddp_spawn",
        max_steps=options.steps,
        enable_checkpointing=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(folder / "points"))
    return trainer.callback_metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=39, help="an epoch has 13 on two processes")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_points(Path(folder, "points"))
        counts = train(Path(folder), options)
    if counts:
        baseline = max(counts["ones"], counts["samples"] - counts["ones"]) / counts["samples"]
        print(f"accuracy {counts['right'] / counts['samples']:.2f} on {counts['samples']:.0f} held-out samples")
        print(f"always answering the commoner class: {baseline:.2f}")


if __name__ == "__main__":
    main()
