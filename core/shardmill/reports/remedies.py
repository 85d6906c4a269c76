"""The `split` command that avoids a leak."""

from typing import Any

import numpy as np

from shardmill.reports.examination import Examination
from shardmill.reports.recipes import fold_stem, split_command
from shardmill.splits.duplicates import joined_groups, spread_over
from shardmill.store.parts import Assignment, Split, subset_assignment


class Remedies:
    """Where it can, one command mends all of a split's findings. It keeps the split's other parameters."""

    def __init__(self, examination: Examination, name: str, assignment: Assignment, split: Split | None) -> None:
        self._examination, self._name, self._assignment, self._split = examination, name, assignment, split
        self._recipe = split.recipe if split else {}
        subsets = None if self._recipe.get("pool") else subset_assignment(examination.view)
        self._subsets_leak = subsets is not None and bool(examination.leaks(subsets, split)[0])
        self._kept = None if self._subsets_leak else subsets
        self._drawn: dict[str, dict[str, Any]] = {}

    def of(self, finding: dict[str, Any]) -> dict[str, Any]:
        """Return `command`, or None if no split can help, and `advice` to go with it."""
        examination = self._examination
        if finding["sort"] == "groups":
            return self._by(finding["field"])
        finest = "key" if examination.extents is None else "parent"
        for field in examination.group_fields(self._split):
            cuts_parents = finest == "parent" and spread_over(*map(examination.members, (finest, field))).max() >= 0
            if not cuts_parents and self._by(field)["command"]:
                return self._by(field)
        return self._by(finest)

    def _by(self, field: str) -> dict[str, Any]:
        if field not in self._drawn:
            self._drawn[field] = self._draw_by(field)
        return self._drawn[field]

    def _draw_by(self, field: str) -> dict[str, Any]:
        examination, split = self._examination, self._split
        storage = examination.view.storage
        divided = self._kept.positions("train") if self._kept else np.arange(len(examination.view))
        members = np.unique(examination.members(field)[divided], return_inverse=True)[1]
        # Copies within one part count too, because a new draw may part them.
        copies = examination.copies(divided, members)[0]
        has_copies = bool(copies.max() >= 0)
        count = len(np.unique(joined_groups(members, copies)))
        if count < 2:
            cause = f"Copies link every {field}" if has_copies else f"There is only one {field} to divide"
            return {"command": None, "advice": f"{cause}, so no split avoids this. Add data of another {field}."}

        recipe = {name: value for name, value in self._recipe.items() if name != "from"}
        if "folds" in recipe:
            recipe["folds"] = min(recipe["folds"], count)
        elif self._subsets_leak or "ratios" not in recipe:
            recipe["ratios"] = None if self._kept else _present_ratios(self._assignment)
        if recipe.get("stratify") not in ("none", *storage.manifest.fields):
            recipe.pop("stratify", None)
        recipe |= {"by": field, "pool": self._subsets_leak or self._recipe.get("pool"), "join_duplicates": has_copies}
        recipe["content"] = examination.settings.content if has_copies else None
        advice = []
        if has_copies:
            advice.append("Better still, remove the copies from the sources and build again.")
        if self._subsets_leak:
            advice.append("--pool gives up the source's own subsets, so scores will not compare with published ones.")
        if split and split.inherited:
            advice.append(
                "This split was inherited, and the parent's other slices keep it. If you test on one of those, "
                "split the parent in this way instead, and repeat each `slice`."
            )
        name = fold_stem(self._name, self._recipe)
        command = split_command(storage.root, storage.manifest, name, recipe)
        return {"command": f"{command} --redraw" if split else command, "advice": " ".join(advice)}


def _present_ratios(assignment: Assignment) -> str | None:
    """Return the parts' shares in whole percent, or None where the default must do."""
    counts = {part: len(assignment.positions(part)) for part in assignment.parts}
    held_out = {part: max(1, round(100 * count / sum(counts.values()))) for part, count in counts.items() if count}
    held_out.pop("train", None)
    if not 0 < sum(held_out.values()) < 100:
        return None
    shares = {"train": 100 - sum(held_out.values()), **held_out}
    return ",".join(f"{part}={share}" for part, share in shares.items())
