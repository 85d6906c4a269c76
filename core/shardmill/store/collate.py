"""Lets torch's plain DataLoader batch samples whose arrays differ in size."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Collatable(dict[str, Any]):
    """An exact sample for a user's own `collate_fn`, which torch's default one knows how to pad."""

    def __init__(self, sample: Any = (), varying: tuple[str, ...] = ()) -> None:
        super().__init__(sample)
        self.varying = varying


def teach_torch_to_pad() -> None:
    # The extension point that the docstring of torch's default_collate names.
    from torch.utils.data._utils.collate import default_collate_fn_map

    default_collate_fn_map.setdefault(Collatable, _collate)


def _collate(samples: Sequence[Collatable], **_: Any) -> dict[str, Any]:
    from torch.utils.data import default_collate

    batch = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        if name in samples[0].varying:
            shapes = np.array([value.shape for value in values])
            gaps = shapes.max(axis=0) - shapes
            values = [np.pad(value, [(0, gap) for gap in own]) for value, own in zip(values, gaps, strict=True)]
            batch[f"{name}_shape"] = default_collate(list(shapes))
        batch[name] = default_collate(values)
    return batch
