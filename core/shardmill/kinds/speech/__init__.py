"""Speech: audio files to Kaldi features, and batches for masked reconstruction."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.speech.chunks import slice_chunks
    from shardmill.kinds.speech.extraction import preprocess
    from shardmill.kinds.speech.steps import Cmvn, Deltas
    from shardmill.kinds.speech.tasks import MaskedReconstruction
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "chunks": ["slice_chunks"],
            "extraction": ["preprocess"],
            "steps": ["Cmvn", "Deltas"],
            "tasks": ["MaskedReconstruction"],
        },
    )

__all__ = ["Cmvn", "Deltas", "MaskedReconstruction", "preprocess", "slice_chunks"]
