"""Telling from the files' names which layout SRC has."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardmill.errors import DataError, UsageError, counted, some
from shardmill.inputs.folders import files_under
from shardmill.kinds.images.archives import ARCHIVE_SUFFIXES
from shardmill.kinds.images.cifar import list_archive, list_batches
from shardmill.kinds.images.cifar_files import NAMES_FILES, layout_of
from shardmill.kinds.images.class_folders import IMAGE_SUFFIXES, Tree, list_class_folders
from shardmill.kinds.images.idx import idx_name, list_idx
from shardmill.kinds.images.listing import CLASS_FOLDERS, Listing
from shardmill.kinds.images.settings import ImageSettings
from shardmill.settings import flag

# torchvision keeps MNIST two folders down, in MNIST/raw.
_MOST_FOLDERS_ABOVE = 2


def list_sources(paths: Sequence[Path], settings: ImageSettings) -> Listing:
    listing = _list(paths, settings)
    layouts = {
        "labels": "CIFAR-100",
        "batch_order": "CIFAR-10 ",
        "transpose": "idx",
        "exif_orientation": CLASS_FOLDERS,
    }
    for name, layout in layouts.items():
        if getattr(settings, name) != getattr(ImageSettings, name) and not listing.layout.startswith(layout):
            raise UsageError(
                f"{flag(name)} is for {layout.strip()}, but {some(paths)} holds {listing.layout}. Leave it out."
            )
    return listing


def _list(paths: Sequence[Path], settings: ImageSettings) -> Listing:
    trees = [_tree(path) for path in paths]
    near = [path for tree in trees for key, path in tree.others if key.count("/") <= _MOST_FOLDERS_ABOVE]
    images = sum(len(tree.images) for tree in trees)
    sets = _unpacked_sets(near, among_images=images > 0)
    # An archive beside unpacked files is what they came from.
    archives = [] if sets or images else [path for path in near if path.lower().endswith(ARCHIVE_SUFFIXES)]
    found = [*(min(files.values()) for files in sets.values()), *archives]
    if len(found) > 1:
        raise DataError(
            f"{some(paths)}: holds several sets of images, those of {some(found)}. Give the folder or the files of one."
        )
    if archives:
        return list_archive(archives[0], settings)
    if sets:
        (((folder, _), files),) = sets.items()
        layout = layout_of(min(files))
        if layout is None:
            listing = list_idx(folder, files, settings)
        else:
            listing = list_batches(layout, folder, files, settings, is_whole=all(map(Path.is_dir, paths)))
        unread = [path for path in near if _looks_like_a_batch(path, files)]
        unread += [path for tree in trees for _, path in tree.images]
        if unread:
            warning = f"Read {listing.layout}, and passed over {counted(len(unread), 'file')}: {some(unread, 3)}."
            return replace(listing, warnings=[*listing.warnings, warning])
        return listing
    if images:
        return list_class_folders(trees, settings)
    others = some((key for tree in trees for key, _ in tree.others), 3)
    raise DataError(
        f"{some(paths)}: holds no CIFAR batches, idx files or images{f', only {others}' if others else ''}. "
        f"Check the path, and unpack any zip file. Images end in {', '.join(IMAGE_SUFFIXES)}."
    )


def _tree(root: Path) -> Tree:
    images: list[tuple[str, str]] = []
    others: list[tuple[str, str]] = []
    for file in files_under(root):
        (images if file[0].lower().endswith(IMAGE_SUFFIXES) else others).append(file)
    return Tree(root, images, others)


def _unpacked_sets(paths: Sequence[str], *, among_images: bool) -> dict[tuple[str, str], dict[str, str]]:
    """Return name -> path of the data files, for each folder and each layout or family of idx files."""
    sets: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in paths:
        folder, name = os.path.split(path)
        if among_images and name in ("train", "test") and not os.path.exists(os.path.join(folder, "meta")):
            continue
        if layout := layout_of(name):
            sets[folder, layout.name][name] = path
        elif parsed := idx_name(name):
            sets[folder, parsed.family][name] = path
    return sets


def _looks_like_a_batch(path: str, read: dict[str, str]) -> bool:
    name = os.path.basename(path)
    return name not in read and name not in NAMES_FILES and name.lower().startswith(("data_batch", "test_batch"))
