"""The counts that a split file keeps, so that `inspect` need not read any shard."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.store.parts import Assignment, Split, assign
from shardmill.store.view import View


def summarize(view: View, assignment: Assignment, group: str) -> dict[str, dict[str, Any]]:
    """Count each part's samples, its values of the field `group`, and its classes in each class field."""
    fields = view.storage.manifest.fields
    members = np.arange(len(view)) if group == "key" else view.categories(group)[1]
    labels = {
        name: (field.classes, view.take([name], np.arange(len(view)))[name])
        for name, field in fields.items()
        if field.classes and not field.shape
    }
    summary = {}
    for part in assignment.parts:
        positions = assignment.positions(part)
        classes = {}
        for name, (names, values) in labels.items():
            found, counts = np.unique(values[positions], return_counts=True)
            classes[name] = {
                names[value] if 0 <= value < len(names) else str(value): count
                for value, count in zip(found.tolist(), counts.tolist(), strict=True)
            }
        groups = int(np.count_nonzero(np.bincount(members[positions])))
        summary[part] = {"samples": len(positions), "groups": groups, "classes": classes}
    return summary


def counted_group(view: View, split: Split | None) -> str:
    """Return the field whose values a split's summary counts as groups."""
    manifest = view.storage.manifest
    drawn_by = split.recipe.get("by") if split else manifest.roles.get("group")
    if split and split.inherited and (drawn_by == "key" or drawn_by not in manifest.fields):
        return "parent"
    return str(drawn_by) if drawn_by in manifest.fields else "key"


def with_summary(view: View, split: Split) -> Split:
    summary = summarize(view, assign(view, split), counted_group(view, split))
    return replace(split, fingerprint=view.storage.manifest.fingerprint, summary=summary)
