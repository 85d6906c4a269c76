"""`inspect --leaks`: what the parts of a split have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.errors import DataError
from shardmill.reports.examination import Examination
from shardmill.reports.remedies import Remedies
from shardmill.reports.settings import InspectSettings
from shardmill.settings import Progress
from shardmill.store.parts import assign, read_split, subset_assignment
from shardmill.store.view import View


def audit_splits(
    view: View, names: Sequence[str], settings: InspectSettings, progress: Progress | None
) -> dict[str, Any]:
    """Return `findings`, what was `checked` in which `splits`, and `notes` on what was let pass."""
    root = view.storage.root
    examination = None
    findings, notes, audited = [], [], []
    for name in names:
        split = read_split(root, name)
        assignment = assign(view, split) if split else subset_assignment(view)
        if assignment is None or np.count_nonzero(np.bincount(assignment.codes + 1)[1:]) < 2:
            notes.append(f"The split {name} has no two parts with samples, so it was not audited.")
            continue
        audited.append(name)
        examination = examination or Examination(view, settings, progress)
        found, passed = examination.leaks(assignment, split)
        notes += passed
        if found:
            remedies = Remedies(examination, name, assignment, split)
            findings += [{**finding, "split": name, **remedies.of(finding)} for finding in found]
    if examination is None:
        # An audit of nothing must not pass for a clean one.
        raise DataError(
            f"{root}: has no split with samples in two parts, so there is nothing to audit. "
            "Make one with `shardmill split`, or pass --against OTHER."
        )
    if not (examination.content or examination.extents or examination.group):
        raise DataError(f"{root}: no field is known to hold a group or content. Name one with --by or --content.")
    if examination.group is None and settings.by is None and view.storage.manifest.kind == "arrays":
        notes.append("No field is known to name a group, such as a subject. If one does, give it with --by.")
    return {
        "findings": findings,
        "splits": audited,
        "checked": {
            "groups": examination.group,
            "content": examination.content,
            "overlaps": examination.extents is not None,
        },
        "notes": list(dict.fromkeys(notes)),
    }
