"""The steps of the ECG tasks. Each works on a whole batch, in place where it can."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from shardmill.errors import UsageError
from shardmill.loading.task import Batch, StepContext

_EPSILON = 1e-7
_SIGMA_SECONDS = 0.8


@dataclass(frozen=True)
class Flip:
    """In training, turn all leads of a sample upside down."""

    probability: float

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if context.augment and self.probability:
            signs = np.where(context.draws.chance("flip", self.probability), -1.0, 1.0)
            batch["signal"].mul_(context.tensor(signs[:, None, None], batch["signal"].dtype))


@dataclass(frozen=True)
class Normalize:
    """Give each lead a mean and std drawn from these ranges; outside training, their midpoints."""

    mean: tuple[float, float]
    std: tuple[float, float]

    def __call__(self, batch: Batch, context: StepContext) -> None:
        signal = batch["signal"]
        if context.augment:
            shape = (signal.shape[1], 1)
            mean = context.tensor(context.draws.uniform("mean", *self.mean, shape=shape), signal.dtype)
            std = context.tensor(context.draws.uniform("std", *self.std, shape=shape), signal.dtype)
            normalize_(signal, mean, std)
        else:
            normalize_(signal, sum(self.mean) / 2, sum(self.std) / 2)


def normalize_(signal: torch.Tensor, mean: torch.Tensor | float, std: torch.Tensor | float) -> torch.Tensor:
    """Give each row along the last axis this mean and population std, in place. A flat row becomes `mean`."""
    signal.sub_(signal.mean(-1, keepdim=True))
    # What rounding left of the mean. Ignored, it would be blown up to `std` in a flat lead.
    rest = signal.mean(-1, keepdim=True)
    power = torch.linalg.vector_norm(signal, dim=-1, keepdim=True).square_().div_(signal.shape[-1])
    scale = std / power.sub_(rest.square()).clamp_min_(0).sqrt_().add_(_EPSILON)
    return signal.mul_(scale).add_(mean - rest * scale)


@dataclass(frozen=True)
class Label:
    """Turn a stored mask into `label` (batch, T, 1), which is 1 where a whole block of `reduction` is."""

    mask: str
    reduction: int

    def __call__(self, batch: Batch) -> None:
        if self.mask not in batch:
            return
        mask = batch[self.mask]
        count, length = mask.shape
        if self.reduction == 8 and length % 8 == 0 and mask.dtype == torch.int8 and mask.is_contiguous():
            # Eight bytes compare at once, ten times faster than a minimum over them.
            whole = mask.view(torch.int64) == 0x0101010101010101
        else:
            whole = mask[:, : length - length % self.reduction].reshape(count, -1, self.reduction).amin(-1)
        batch["label"] = whole.to(torch.float32).unsqueeze(-1)


@dataclass(frozen=True)
class Weight:
    """Add `weight`: more on AF, and a bell of width `sigma` at each change of `label`.

    Without a `sigma` it is 0.8 s at the label's rate, which is the signal's over `reduction`.
    """

    fg_weight: float
    boundary_weight: float
    sigma: float | None
    reduction: int = 1

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if "label" in batch:
            sigma = self.sigma or max(1, int(_SIGMA_SECONDS * context.dataset.attrs["rate_hz"] / self.reduction + 1e-9))
            batch["weight"] = label_weights(batch["label"], self.fg_weight, self.boundary_weight, sigma)


def label_weights(label: torch.Tensor, fg_weight: float, boundary_weight: float, sigma: float) -> torch.Tensor:
    positive = (label.squeeze(-1) > 0.5).to(torch.float32)
    length = positive.shape[1]
    samples, boundaries = positive.diff(dim=1).nonzero(as_tuple=True)
    weight = positive.mul_(fg_weight - 1).add_(1)
    bells = _bells(length, sigma, label.device).index_select(0, length - 1 - boundaries)
    return weight.index_add_(0, samples, bells, alpha=boundary_weight).unsqueeze(-1)


@lru_cache(8)
def _bells(length: int, sigma: float, device: torch.device) -> torch.Tensor:
    """Return a view whose row r is the bell centred on length - 1 - r."""
    bell = np.exp(-np.square(np.arange(1 - length, length) / sigma))
    # Denormal numbers are slow.
    bell[bell < 1e-20] = 0
    with torch.inference_mode(False):
        return torch.tensor(bell, dtype=torch.float32, device=device).unfold(0, length, 1)


@dataclass(frozen=True)
class SmoothLabel:
    """In training, move `label` from 0 and 1 towards 0.5."""

    smoothing: float

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if context.augment and "label" in batch:
            batch["label"].mul_(1 - self.smoothing).add_(self.smoothing / 2)


@dataclass(frozen=True)
class Finish:
    """Drop the stored fields that have served, give `rr` its last axis, and convert to `dtype`."""

    dtype: torch.dtype
    dropped: tuple[str, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise UsageError(f"dtype must be a floating-point torch dtype, not {self.dtype}.")

    def __call__(self, batch: Batch) -> None:
        for name in self.dropped:
            batch.pop(name, None)
        if "rr" in batch and batch["rr"].ndim == 2:
            batch["rr"] = batch["rr"].unsqueeze(-1)
        for name in batch.keys() & {"signal", "rr", "label", "weight"}:
            batch[name] = batch[name].to(self.dtype)
