"""The image task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shardmill.errors import DataError, UsageError, counted
from shardmill.kinds.images.statistics import histograms, image_shape, mean_and_std
from shardmill.kinds.images.steps import ChannelsLast, Crop, Flip, Normalize, OneHot, Scale, Start
from shardmill.loading.task import Step, Task
from shardmill.settings import option
from shardmill.store.dataset import Dataset, require_fields


@dataclass(eq=False, kw_only=True)
class Classification(Task):
    """Images to `x`, float32 (batch, C, H, W), and `y`: int64 (batch,), or one-hot float32 (batch, classes).

    The usual CIFAR recipe is `Classification(pad=4, flip=0.5, normalize=True)`.
    """

    pad: int = option(0, "Pixels to add on each side before the random crop.", minimum=0, maximum=10_000)
    pad_mode: Literal["constant", "reflect"] = option("constant", "Pad with `fill`, or with the mirrored image.")
    fill: int = option(0, "The byte that constant padding has.", minimum=0, maximum=255)
    flip: float = option(0.0, "Chance of mirroring an image left to right.", minimum=0, maximum=1)
    normalize: bool = option(False, "Normalise by the train part's mean and std, unless they are given.")
    mean: tuple[float, ...] | None = option(None, "Mean of each channel, or one for all, on the scale 0 to 1.")
    std: tuple[float, ...] | None = option(None, "Std of each channel, likewise.", above=0)
    one_hot: bool = option(False, "Give one-hot labels.")
    channels_last: bool = option(False, "Give `x` in torch's channels_last memory format.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.mean is None) != (self.std is None):
            raise UsageError("Give both mean and std, or neither and normalize=True to take those of the train part.")
        if self.mean and max(self.mean) > 1:
            raise UsageError(f"mean and std are on the scale 0 to 1, but mean is {self.mean}: divide them by 255.")

    def _default_steps(self) -> list[Step]:
        steps: list[Step] = [
            Start(tuple(self.keep)),
            Crop(self.pad, self.pad_mode, self.fill),
            Flip(self.flip),
            Normalize(self.mean, self.std) if self.mean is not None or self._needs_statistics() else Scale(),
        ]
        if self.one_hot:
            steps.append(OneHot())
        if self.channels_last:
            steps.append(ChannelsLast())
        return steps

    def _fields(self, dataset: Dataset) -> Sequence[str]:
        require_fields(dataset, "images", ["image"], "preprocess images")
        channels, height, width = image_shape(dataset)
        if self.pad_mode == "reflect" and self.pad >= min(height, width):
            raise UsageError(f"To reflect, pad ({self.pad}) must be below the images' side of {min(height, width)}.")
        self._check_channels(channels)
        if "label" not in dataset.fields:
            return ["image"]
        labelled = dataset.column("label") >= 0
        if labelled.any() and not labelled.all():
            raise DataError(
                f"{dataset.path}: some images have a label, but {counted(int((~labelled).sum()), 'image')} none. "
                "Open one part, or leave them out with dataset.select(dataset.column('label') >= 0)."
            )
        return ["image", "label"] if labelled.all() else ["image"]

    def _check_channels(self, channels: int) -> None:
        given = {"mean": self.mean, "std": self.std}
        if self.mean is None and self.statistics is not None and self.statistics is not self._computed:
            given = {f"statistics[{name!r}]": self.statistics.get(name, ()) for name in given}
        for name, values in given.items():
            if values is not None and not (isinstance(values, Sequence | np.ndarray) and len(values) in (1, channels)):
                raise UsageError(f"{name} must list one number, or one for each channel ({channels}), not {values}.")

    def _needs_statistics(self) -> bool:
        return self.mean is None and (self.normalize or self.statistics is not None)

    def _compute_statistics(self, train: Dataset) -> dict[str, Any]:
        mean, std = mean_and_std(histograms(train))
        return {"mean": mean, "std": std}
