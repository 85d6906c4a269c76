"""Class folders as sources: one for each image file, in the order of torchvision's ImageFolder."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.errors import DataError, counted, some, suggestion
from shardmill.inputs.folders import folders_in
from shardmill.kinds.images.decoding import decode, sides
from shardmill.kinds.images.listing import CLASS_FOLDERS, PARTS, UNLABELLED, Listing, given_classes
from shardmill.kinds.images.pixels import stored_bytes
from shardmill.kinds.images.settings import ImageSettings
from shardmill.pipeline.job import Item, Note, Source
from shardmill.store.parts import subset_part

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")

_SUBSET_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_SUBSET_LIKE = re.compile("train|val|test", re.IGNORECASE)
_PROBES = 64

Files = Sequence[tuple[str, str]]
"""Each file's path under SRC and its full path, sorted by the former."""


class Tree(NamedTuple):
    """A SRC, with its files sorted into images and others."""

    root: Path
    images: Files
    others: Files


@dataclass
class _Subset:
    """`files` has (key, path) by class, and then by folder. The class of loose files is ""."""

    name: str
    folder: str
    files: dict[str, dict[str, Files]] = field(default_factory=lambda: defaultdict(dict))


def list_class_folders(trees: Sequence[Tree], settings: ImageSettings) -> Listing:
    subsets, passed_over = _subsets(trees)
    for subset in subsets:
        if len(subset.files) > 1:
            passed_over += [key for files in subset.files.pop("", {}).values() for key, _ in files]
    labelled = [subset for subset in subsets if "" not in subset.files]
    classes, warnings = _classes(labelled, given_classes(settings))
    labels = {name: label for label, name in enumerate(classes)} | {"": UNLABELLED}
    runs = [
        ((subset.name, labels[name]), files)
        for subset in subsets
        for name, folders in sorted(subset.files.items())
        for _, files in sorted(folders.items())
    ]
    if settings.size is None:
        height, width = _common_sides([path for _, files in runs for _, path in files], settings)
    else:
        height = width = settings.size
    size = stored_bytes((3, height, width), settings)
    warnings += [
        f"{subset.folder} has no class folders, so its images have no labels."
        for subset in subsets
        if "" in subset.files
    ]
    warnings += [warning for subset in labelled if (warning := _depth_warning(subset))]
    if passed_over:
        warnings.append(
            f"Passed over {counted(len(passed_over), 'file')} of other types, or outside the class folders: "
            f"{some(passed_over, 3)}."
        )
    return Listing(
        layout=CLASS_FOLDERS,
        sources=[Source(key, (path,), data, None, size) for data, files in runs for key, path in files],
        read=partial(_read_image, settings, (height, width), bool(classes)),
        classes={"label": classes} if classes else {},
        identity=[height, width, bool(classes)],
        warnings=warnings,
    )


def _read_image(settings: ImageSettings, common: tuple[int, int], has_labels: bool, source: Source) -> Iterator[Item]:
    (file,), (subset, label) = source.files, source.data
    pixels, has_orientation, has_more_frames = decode(file, settings)
    if pixels.shape[1:] != common:
        raise DataError(
            f"{file}: is {_shown(pixels.shape[1:])}, but the other images are {_shown(common)}. "
            "Pass --size to bring all to one size."
        )
    if has_orientation:
        done = "turned upright" if settings.exif_orientation else "ignored without --exif-orientation"
        yield Note(f"images with an EXIF orientation, {done}")
    if has_more_frames:
        yield Note("files with several frames, of which the first was kept")
    yield {"key": source.key, "image": pixels, **({"label": np.int64(label)} if has_labels else {}), "subset": subset}


def _subsets(trees: Sequence[Tree]) -> tuple[list[_Subset], list[str]]:
    """Return the subsets, train first, and the keys of the files that are passed over."""
    subsets: dict[str, _Subset] = {}
    passed_over: list[str] = []
    for tree in trees:
        own_name = os.path.basename(os.path.abspath(tree.root))
        # Several folders may hold the same paths, so their own names join the keys.
        prefix = f"{own_name}/" if len(trees) > 1 and tree.root.is_dir() else ""
        passed_over += [prefix + key for key, _ in tree.others]
        folders: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for file in tree.images:
            folders[file[0].rpartition("/")[0]].append((prefix + file[0], file[1]) if prefix else file)
        has_subsets = _has_subsets(tree.root, list(folders))
        for folder, files in folders.items():
            if has_subsets and not folder:
                passed_over += [key for key, _ in files]
                continue
            if has_subsets:
                name, _, below = folder.partition("/")
                home = os.path.join(tree.root, name)
            else:
                name, below, home = own_name if prefix else "train", folder, str(tree.root)
            subsets.setdefault(home, _Subset(name, home)).files[below.partition("/")[0]][below] = files
    return sorted(subsets.values(), key=lambda one: (PARTS.index(subset_part(one.name)), one.name)), passed_over


def _has_subsets(root: Path, folders: Sequence[str]) -> bool:
    """Tell train/cat/1.png from cat/1.png. CIFAR-100 has a class named train, so one name does not decide."""
    tops = {folder.partition("/")[0] for folder in folders} - {""}
    named = {top for top in tops if top.lower() in _SUBSET_NAMES}
    nested = named - set(folders)
    if nested and named != tops:
        raise DataError(
            f"{root}: has {some(sorted(nested))} with folders inside, like a subset, beside "
            f"{some(sorted(tops - named))}. Give each subset's folder as a SRC of its own, or rename the class."
        )
    return bool(named) and named == tops


def _depth_warning(subset: _Subset) -> str | None:
    """Notice a SRC that is one folder too high, whose "classes" are a download's own folder, or its subsets."""
    names = sorted(subset.files)
    if any(name in subset.files[name] for name in names):
        return None
    if len(names) == 1 or sum(bool(_SUBSET_LIKE.search(name)) for name in names) > len(names) / 2:
        return (
            f"{subset.folder}: took {some(names)} as classes, though the images are in folders further down. "
            f"If those are the classes, give {some(os.path.join(subset.folder, name) for name in names)} as SRC."
        )
    return None


def _classes(subsets: Sequence[_Subset], given: list[str] | None) -> tuple[list[str], list[str]]:
    """Return the one class list of all subsets, and warnings."""
    if not subsets:
        return given or [], []
    first_part = subset_part(subsets[0].name)
    naming = [subset for subset in subsets if subset_part(subset.name) == first_part]
    classes = given or sorted({name for subset in naming for name in (*folders_in(subset.folder), *subset.files)})
    for subset in subsets:
        if unknown := sorted(subset.files.keys() - set(classes)):
            listed = "the given class list" if given else subsets[0].folder
            raise DataError(
                f"{subset.folder}: has the class {some(unknown)}, which is not in {listed}. "
                f"{suggestion(unknown[0], classes[:1000])} Rename or remove it, or name all classes with --classes."
            )
    warnings = []
    filled = {name for subset in naming for name in subset.files}
    if empty := [name for name in classes if name not in filled]:
        warnings.append(f"{subsets[0].folder} has no images of the class {some(empty)}, which keeps its label.")
    if given is None and all(name.isascii() and name.isdigit() for name in classes):
        moved = [(label, name) for label, name in enumerate(classes) if name.lstrip("0") != str(label).lstrip("0")]
        outcome = f"{moved[0][1]} has the label {moved[0][0]}" if moved else "here each is its own label"
        warnings.append(
            f"All class names are numbers, and names are sorted as text: {outcome}. Pass --classes to choose the order."
        )
    return classes, warnings


def _common_sides(paths: Sequence[str], settings: ImageSettings) -> tuple[int, int]:
    """Return the height and width that all must have. A mixed set is refused here, not file by file."""
    found: dict[str, tuple[int, int]] = {}
    step = -(-len(paths) // _PROBES)
    for start in range(step):
        for path in paths[start::step]:
            # The build names every bad file.
            with suppress(DataError):
                found[path] = sides(path, settings)
        if found:
            break
    else:
        return 0, 0
    common, count = Counter(found.values()).most_common(1)[0]
    if count < 0.75 * len(found):
        usual = next(path for path, own in found.items() if own == common)
        other = next(path for path, own in found.items() if own != common)
        raise DataError(
            f"The images differ in size: {usual} is {_shown(common)}, and {other} is {_shown(found[other])}. "
            "Pass --size, such as --size 224, to bring all to one size."
        )
    return common


def _shown(height_and_width: Sequence[int]) -> str:
    return f"{height_and_width[1]} x {height_and_width[0]}"
