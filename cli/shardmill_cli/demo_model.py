"""The demo's model: a few convolutions that give one AF score for each 8 samples."""

from pathlib import Path

import torch
from torch import nn

import shardmill
from shardmill.kinds.ecg import AfDetection

_EPOCHS = 6


def train_and_score(windows: Path, plain: Path) -> dict[str, float]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(2, 16, 32, stride=8, padding=12),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Conv1d(16, 16, 9, padding=4),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Conv1d(16, 1, 1),
        nn.AvgPool1d(51, stride=1, padding=25, count_include_pad=False),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train = shardmill.Loader(shardmill.open(windows, split="train"), 16, task=AfDetection(), train=True)
    losses = []
    for _ in range(_EPOCHS):
        for batch in train:
            scores = model(batch["signal"]).transpose(1, 2)
            loss = nn.functional.binary_cross_entropy_with_logits(scores, batch["label"], batch["weight"])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())

    model.eval()
    test = list(shardmill.Loader(shardmill.open(plain, split="test"), 64, task=AfDetection()))
    with torch.no_grad():
        predicted = torch.cat([model(batch["signal"]).transpose(1, 2) > 0 for batch in test])
    labels = torch.cat([batch["label"] for batch in test])
    return {
        "steps": len(losses),
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "accuracy": (predicted == labels).float().mean().item(),
        "baseline": max(labels.mean().item(), 1 - labels.mean().item()),
    }
