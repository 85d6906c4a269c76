"""The groups that `split` divides."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError, UsageError, some, suggestion
from shardmill.splits.duplicates import content_hashes, copies_across, joined_groups
from shardmill.splits.roles import content_fields
from shardmill.splits.settings import SplitSettings
from shardmill.store.parts import Split, subset_assignment
from shardmill.store.view import View


@dataclass(frozen=True)
class Pool:
    """The groups to divide, by stratum, and the source's own parts that are `kept` as they are.

    Of groups that duplicates link, only the first is in `strata`. It is the others' entry in `leaders`.
    """

    root: Path
    by: str
    stratify: str | None
    strata: dict[str, list[str]]
    leaders: dict[str, str]
    kept: list[str]
    keeps_subsets: bool

    @property
    def held_out(self) -> str:
        return "valid" if "test" in self.kept else "test"

    def with_leaders(self, placed: Mapping[str, str]) -> dict[str, str]:
        """Place a new group where an old one that follows it is."""
        return {leader: placed[group] for group, leader in self.leaders.items() if group in placed} | dict(placed)

    def with_followers(self, owners: Mapping[str, str]) -> dict[str, str]:
        return dict(owners) | {group: owners[leader] for group, leader in self.leaders.items() if group not in owners}

    def split(self, recipe: Mapping[str, Any], parts: list[str], owners: Mapping[str, str]) -> Split:
        """List the groups in dataset order. Absent ones follow: should they return, they keep their part."""
        listed: dict[str, list[str]] = {part: [] for part in parts}
        present = [group for groups in (*self.strata.values(), self.leaders) for group in groups if group in owners]
        for group in dict.fromkeys([*present, *owners]):
            listed[owners[group]].append(group)
        return Split(by=self.by, keeps_subsets=self.keeps_subsets, recipe=dict(recipe), parts=listed)


def gather_pool(view: View, settings: SplitSettings) -> Pool:
    root, manifest = view.storage.root, view.storage.manifest

    def chosen(given: str | None, role: str, flag: str) -> str | None:
        name = given or manifest.roles.get(role)
        if given and given not in manifest.fields and (role, given.lower()) != ("stratify", "none"):
            raise UsageError(f"{flag}: {root} has no field {given!r}. {suggestion(given, list(manifest.fields))}")
        return name if name in manifest.fields else None

    by = chosen(settings.by, "group", "--by") or "key"
    stratify = None if settings.from_ else chosen(settings.stratify, "stratify", "--stratify")
    subsets = None if settings.pool else subset_assignment(view)
    if subsets is not None:
        if "train" not in subsets.parts:
            raise DataError(
                f"{root}: came with no training subset to divide, only {some(view.categories('subset')[0])}. "
                "Pass --pool to divide all its samples."
            )
        view = view.select(subsets.positions("train"))
    values, members = view.categories(by)
    groups = np.array(list(map(str, values)), object)
    own = heads = np.arange(len(groups))
    if settings.join_duplicates:
        content = content_fields(manifest, settings.content)
        heads = joined_groups(members, copies_across(view, content, content_hashes(view, content), members)[0])
    leading = np.flatnonzero(heads == own)
    strata = _strata(view, stratify, heads[members], leading) if stratify else {"": leading}
    return Pool(
        root,
        by,
        stratify,
        strata={name: groups[numbers].tolist() for name, numbers in strata.items()},
        leaders=dict(zip(groups[heads != own], groups[heads[heads != own]], strict=True)),
        kept=[part for part in subsets.parts if part != "train"] if subsets else [],
        keeps_subsets=subsets is not None,
    )


def _strata(
    view: View, stratify: str, members: NDArray[np.int64], groups: NDArray[np.intp]
) -> dict[str, NDArray[np.intp]]:
    """Sort `groups` by the highest value among their samples."""
    values, codes = view.categories(stratify)
    ascending = sorted(values)
    ranks = {value: rank for rank, value in enumerate(ascending)}
    highest = np.zeros(members.max() + 1, np.int64)
    np.maximum.at(highest, members, np.array([ranks[value] for value in values])[codes])
    ordered = groups[highest[groups].argsort(kind="stable")]
    present, firsts = np.unique(highest[ordered], return_index=True)
    classes = dict(enumerate(view.storage.manifest.fields[stratify].classes or ()))
    return {
        str(classes.get(ascending[rank], ascending[rank])): stratum
        for rank, stratum in zip(present, np.split(ordered, firsts[1:]), strict=True)
    }
