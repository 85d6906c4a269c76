"""Passing a dataset's splits on to its slices."""

from pathlib import Path

from shardmill.splits.summary import with_summary
from shardmill.store.atomic import holds
from shardmill.store.parts import Split, assign, read_split, split_names, split_path
from shardmill.store.view import View


def inherited_changes(parent: View, child: View) -> dict[Path, bytes | None]:
    """Return the split files of `child` that are out of date, with their new content or None to delete."""
    root = child.storage.root
    existing = {name: read_split(root, name) for name in split_names(root)}
    changes: dict[Path, bytes | None] = {
        split_path(root, name): None for name, split in existing.items() if split and split.inherited
    }
    for name in split_names(parent.storage.root):
        original, present = read_split(parent.storage.root, name), existing.get(name)
        if original is None or (present and not present.inherited):
            continue
        assignment, keys = assign(parent, original), parent.texts("key")
        parts = {part: [keys[position] for position in assignment.positions(part)] for part in assignment.parts}
        split = Split(by="parent", inherited=True, grown=original.grown, recipe=original.recipe, parts=parts)
        changes[split_path(root, name)] = with_summary(child, split).encode()
    return {path: content for path, content in changes.items() if content is None or not holds(path, content)}
