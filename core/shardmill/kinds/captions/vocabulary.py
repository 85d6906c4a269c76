"""Tokens and their ids."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

from shardmill.errors import DataError, UsageError, some
from shardmill.inputs.text import read_json
from shardmill.settings import PathLike
from shardmill.store.dataset import Dataset

SPECIAL_TOKENS = PAD, CLS, SEP, VID, BOS, EOS, UNK = ("[PAD]", "[CLS]", "[SEP]", "[VID]", "[BOS]", "[EOS]", "[UNK]")
STREAM_TOKENS = DET, ACT, CLS_DET, CLS_ACT = ("[DET]", "[ACT]", "[CLS_DET]", "[CLS_ACT]")
IGNORED = -1
"""The label of a slot that no loss should count."""


class Vocabulary:
    """`tokens[i]` is the token with id i, and `ids` is the reverse: the `word2idx` of existing models."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = tuple(tokens)
        self.ids = {token: place for place, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a `{token: id}` JSON file. Its ids stay as they are."""
        return cls(tokens_by_id(read_json(path), path))

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """Return the vocabulary that a dataset of clips was cut with."""
        if "vocabulary" not in dataset.attrs:
            raise DataError(f"{dataset.path}: has no vocabulary. Give a dataset made by `shardmill slice captions`.")
        return cls(dataset.attrs["vocabulary"])

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """Return the tokens' ids; an unknown token gets that of [UNK]."""
        unknown = self.ids[UNK]
        return [self.ids.get(token, unknown) for token in tokens]

    def decode(self, ids: Iterable[Any], *, sentence_only: bool = True, drop_padding: bool = True) -> str:
        """Return the text of one row of ids: a list, an array or a tensor. Ids of -1 are passed over.

        The sentence is what lies between the first token and the first [EOS]; it never has padding.
        """
        try:
            numbers = [operator.index(number) for number in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        except TypeError:
            raise UsageError("decode takes one row of whole numbers. Call it for each row of a batch.") from None
        if outside := [number for number in numbers if not IGNORED <= number < len(self)]:
            raise UsageError(f"The id {outside[0]} is not among the {len(self):,} of this vocabulary.")
        tokens = [self.tokens[number] for number in numbers if number != IGNORED]
        if sentence_only or drop_padding:
            tokens = [token for token in tokens if token != PAD]
        if sentence_only:
            rest = [*tokens[1:], EOS]
            tokens = rest[: rest.index(EOS)]
        return " ".join(tokens)


def with_stream_tokens(tokens: Sequence[str]) -> list[str]:
    return [*tokens, *(token for token in STREAM_TOKENS if token not in tokens)]


def looks_like_vocabulary(document: Any) -> bool:
    return isinstance(document, dict) and PAD in document


def tokens_by_id(document: Any, path: PathLike) -> list[str]:
    """Return the tokens of a `{token: id}` document in the order of their ids, or raise DataError."""
    advice = "Give the model's word2idx.json, or make one with `shardmill build-vocab`."
    if not isinstance(document, dict):
        raise DataError(f"{path}: is not a vocabulary, which is a JSON object of token: id. {advice}")
    by_id: dict[float, str] = {}
    for token, number in document.items():
        if type(number) not in (int, float) or number % 1:
            raise DataError(f"{path}: the id of {token[:80]!r} is not a whole number. {advice}")
        if by_id.setdefault(number, token) != token:
            raise DataError(f"{path}: {by_id[number]!r} and {token!r} both have the id {number}. {advice}")
    if missing := [token for token in SPECIAL_TOKENS if token not in document]:
        raise DataError(f"{path}: lacks {some(missing, 7)}. {advice}")
    if gaps := [number for number in range(len(by_id)) if number not in by_id]:
        raise DataError(f"{path}: no token has the id {gaps[0]}, but ids must count up from 0. {advice}")
    return [by_id[number] for number in range(len(by_id))]
