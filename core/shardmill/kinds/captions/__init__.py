"""Video captions: annotations and video features to the batches of MART, COOT and COST."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.captions.clips import slice_clips
    from shardmill.kinds.captions.counting import build_vocab
    from shardmill.kinds.captions.tasks import Captioning, as_mart
    from shardmill.kinds.captions.tokens import tokenize
    from shardmill.kinds.captions.videos import preprocess
    from shardmill.kinds.captions.vocabulary import Vocabulary
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "clips": ["slice_clips"],
            "counting": ["build_vocab"],
            "tasks": ["Captioning", "as_mart"],
            "tokens": ["tokenize"],
            "videos": ["preprocess"],
            "vocabulary": ["Vocabulary"],
        },
    )

__all__ = ["Captioning", "Vocabulary", "as_mart", "build_vocab", "preprocess", "slice_clips", "tokenize"]
