"""What `export` writes for an image."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.store.fields import Field


def exported(sample: dict[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Return `x`, float32 (C, H, W) from 0 to 1, and, if there is a label, `y`: one-hot float32."""
    arrays = {"x": sample["image"] / np.float32(255)}
    if sample.get("label", -1) >= 0:
        arrays["y"] = np.zeros(len(fields["label"].classes or ()), np.float32)
        arrays["y"][sample["label"]] = 1
    return arrays
