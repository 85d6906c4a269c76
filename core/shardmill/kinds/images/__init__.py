"""Images: CIFAR, MNIST and class folders, for classification."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.images.preprocessing import preprocess
    from shardmill.kinds.images.tasks import Classification
else:
    __getattr__ = lazy_exports(__name__, {"preprocessing": ["preprocess"], "tasks": ["Classification"]})

__all__ = ["Classification", "preprocess"]
