"""The parameters of `split`."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from shardmill.errors import UsageError
from shardmill.settings import Settings, option

_NUMBER = r"(?:\d{1,6}\.?\d{0,20}|\.\d{1,20})"
_SHARE = re.compile(rf"(?:(\w[\w.-]*)\s*=\s*)?({_NUMBER})\s*%?")


def _ratios_text(value: Any) -> str:
    if isinstance(value, Mapping):
        items = [f"{part}={share}" for part, share in value.items()]
    else:
        items = list(map(str, value)) if isinstance(value, list | tuple) else str(value).split(",")
    matches = [match for item in items if (match := _SHARE.fullmatch(item.strip()))]
    names = {match[1] for match in matches}
    bare = names == {None} and len(items) in (2, 3)
    named = "train" in names and None not in names and len(names) == len(items) > 1
    if len(matches) < len(items) or not (bare or named):
        raise ValueError("like 80,20 or 0.8,0.1,0.1 or train=80,holdout=20")
    shares = [Fraction(match[2]) for match in matches]
    if not all(shares) or not any(math.isclose(sum(shares), whole) for whole in (1, 100)):
        raise ValueError("numbers above 0 that add up to 1 or to 100")
    return ",".join(match[2] if bare else f"{match[1]}={match[2]}" for match in matches)


def _lists_text(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{part}={os.fspath(file)}" for part, file in value.items()]
    items = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    if not all(re.fullmatch(r"\w[\w.-]*=.+", item) for item in items):
        raise ValueError("like train=FILE")
    return items


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    ratios: str | None = option(
        None,
        "Shares of the parts: 80,20 (the default), 0.8,0.1,0.1 or train=80,holdout=20.",
        parse=_ratios_text,
        metavar="SHARES",
    )
    by: str | None = option(
        None, "Samples with one value of this field stay together. Default: the kind's group.", metavar="FIELD"
    )
    stratify: str | None = option(
        None, "Draw each value of this field separately, or none. Default: the kind's.", metavar="FIELD"
    )
    seed: int = option(0, "Seed of the draw.")
    name: str | None = option(None, "Name of the split (default), or the stem of the folds' names (fold).")
    folds: int | None = option(
        None, "Write this many splits for cross-validation: fold0, fold1, ...", minimum=2, maximum=1000
    )
    from_: tuple[str, ...] = option(
        (),
        "Take a part's groups from a list instead of drawing. Give once for each part.",
        parse=_lists_text,
        repeated=True,
        metavar="PART=FILE",
    )
    pool: bool = option(False, "Divide all samples, whatever subsets they came in.")
    join_duplicates: bool = option(False, "Keep groups together that have a sample's content in common.")
    content: tuple[str, ...] | None = option(
        None, "The fields that duplicates have in common. Default: the kind's, or the largest.", metavar="FIELD,FIELD"
    )
    redraw: bool = option(False, "Replace a split of this name, though groups may change parts.")
    wait: bool = option(False, "Wait if another command is writing to the dataset.")

    def check(self) -> None:
        ways = {"--ratios": self.ratios, "--folds": self.folds, "--from": self.from_}
        given = [name for name, value in ways.items() if value]
        if len(given) > 1:
            raise UsageError(f"{' and '.join(given)} each decide the parts. Give only one of them.")
        if self.join_duplicates and self.from_:
            raise UsageError("--join-duplicates cannot change the parts that --from lists. Give only one of them.")
        if self.content and not self.join_duplicates:
            raise UsageError("--content goes with --join-duplicates. Add that, or leave it out.")

    def shares(self, held_out: str) -> dict[str, Fraction]:
        """Return each part's exact share, train first. Two bare numbers mean train and `held_out`."""
        items = [item.rpartition("=") for item in (self.ratios or "80,20").split(",")]
        bare_names = ["train", held_out] if len(items) == 2 else ["train", "valid", "test"]
        named = {name or bare_names[place]: Fraction(share) for place, (name, _, share) in enumerate(items)}
        return {name: share / sum(named.values()) for name, share in {"train": named["train"], **named}.items()}
