"""The steps of the classification task. Up to `Scale`, `x` is uint8."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from shardmill.kinds.images.shifting import flip, pad_and_crop
from shardmill.loading.task import Batch, StepContext


@dataclass(frozen=True)
class Start:
    """Hand on `image` as `x` and `label` as `y`. Only the `kept` ones also stay as they were stored."""

    kept: tuple[str, ...]

    def __call__(self, batch: Batch) -> None:
        for name, field in (("x", "image"), ("y", "label")):
            if field in batch:
                batch[name] = batch[field].clone() if field in self.kept else batch.pop(field)


@dataclass(frozen=True)
class Crop:
    """In training, pad all four sides and cut the image's own size out at a drawn place."""

    pad: int
    mode: str
    fill: int

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if context.augment and self.pad:
            offsets = context.draws.integers("offset", 0, 2 * self.pad + 1, shape=2)
            batch["x"] = pad_and_crop(batch["x"], offsets, self.pad, self.mode, self.fill)


@dataclass(frozen=True)
class Flip:
    """In training, mirror an image left to right."""

    probability: float

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if context.augment and self.probability:
            batch["x"] = flip(batch["x"], context.draws.chance("flip", self.probability))


@dataclass(frozen=True)
class Scale:
    """Turn bytes into float32 from 0 to 1."""

    def __call__(self, batch: Batch, context: StepContext) -> None:
        scaled = context.empty(batch["x"].shape, torch.float32).copy_(batch["x"])
        # By a tensor: CUDA would multiply by the inverse of a Python number, which changes the last bit.
        batch["x"] = scaled.div_(_per_channel((255.0,), context.device))


@dataclass(frozen=True)
class Normalize:
    """Subtract each channel's mean and divide by its std. Without them, take the task's statistics."""

    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    def __call__(self, batch: Batch, context: StepContext) -> None:
        mean = self.mean or tuple(context.statistics["mean"])
        # A channel that never varies comes out as 0.
        std = self.std or tuple(value or 1.0 for value in context.statistics["std"])
        batch["x"].sub_(_per_channel(mean, context.device)).div_(_per_channel(std, context.device))


@dataclass(frozen=True)
class OneHot:
    """Turn `y` into float32 (batch, classes)."""

    def __call__(self, batch: Batch, context: StepContext) -> None:
        if "y" in batch:
            shape = (len(batch["y"]), len(context.dataset.fields["label"].classes or ()))
            zeros = torch.zeros(shape, dtype=torch.float32, device=context.device)
            batch["y"] = zeros.scatter_(1, batch["y"][:, None], 1.0)


@dataclass(frozen=True)
class ChannelsLast:
    """Lay `x` out in torch's channels_last memory format. Its shape stays (B, C, H, W)."""

    def __call__(self, batch: Batch, context: StepContext) -> None:
        planes = batch["x"]
        count, channels, height, width = planes.shape
        interleaved = context.empty((count, height, width, channels), planes.dtype)
        batch["x"] = interleaved.permute(0, 3, 1, 2).copy_(planes)


@lru_cache(maxsize=64)
def _per_channel(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    # A tensor made under inference mode could not serve a later step that takes gradients.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
