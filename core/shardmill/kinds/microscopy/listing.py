"""Finding the stacks under SRC, and the files that make up each."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardmill.errors import DataError, counted, some
from shardmill.inputs.folders import files_under
from shardmill.kinds.microscopy.tiff import sibling_files
from shardmill.pipeline.job import Source

_READABLE = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".npy")
# Often previews that lie beside the stacks, so they are no error.
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
_FOREIGN = re.compile(r".*?\.(zarr|n5)(?=/|$)|.*\.(czi|nd2|lif|mrcs?|oib|oif|oir|vsi|ims|dv|zvi)$", re.IGNORECASE)


class _File(NamedTuple):
    """`label` is where a channel's mark is looked for."""

    name: str
    path: str
    label: str
    error: str | None = None
    is_picture: bool = False


def list_stacks(paths: Sequence[Path], marks: Sequence[str] | None) -> tuple[list[Source], list[str]]:
    """Return the sources in order of name, and warnings. A source's `place` lists the files to open."""
    files = sorted({file for path in paths for file in _candidates(path, with_folder=len(paths) > 1)})
    sources = [Source(file.name, error=file.error) for file in files if file.error]
    pictures = [file.name for file in files if file.is_picture]
    files = [file for file in files if not (file.error or file.is_picture)]
    passed = f"{counted(len(pictures), 'picture')} that must be saved as TIFF to be read: {some(pictures)}."
    if pictures and not (files or sources):
        raise DataError(f"{some(paths)}: holds only {passed}")
    siblings = {file.path: sibling_files(file.path) for file in files}
    files = _one_of_each_set(files, siblings)
    groups, warnings = ([[file] for file in files], []) if marks is None else _channel_groups(files, marks)
    for group in groups:
        opened = tuple(file.path for file in group)
        others = [other for path in opened for other in siblings.get(path, ()) if os.path.exists(other)]
        error = next((file.error for file in group if file.error), None)
        sources.append(Source(group[0].name, (*opened, *others), place=opened, error=error))
    return sorted(sources, key=lambda source: source.key), [*warnings, *([f"Passed over {passed}"] if pictures else [])]


def _candidates(source: Path, *, with_folder: bool) -> Iterator[_File]:
    is_folder = source.is_dir()
    own_name = os.path.basename(os.path.abspath(source))
    for name, path in [(own_name, str(source))] if _FOREIGN.match(own_name) else files_under(source):
        if foreign := _FOREIGN.match(name):
            # A Zarr folder is one source, however many files it has.
            path = path.removesuffix(name[foreign.end() :])
            error = (
                f"{path}: the {(foreign[1] or foreign[2]).upper()} format is not read. "
                "Convert it to OME-TIFF, for example with Bio-Formats' bfconvert."
            )
            yield _File(foreign[0], path, "", error)
        elif not is_folder or name.lower().endswith(_READABLE):
            folder = own_name if is_folder else os.path.basename(os.path.dirname(os.path.abspath(source)))
            yield _File(name, path, f"{folder}/{name}" if with_folder else name)
        elif name.lower().endswith(_PICTURES):
            yield _File(name, path, "", is_picture=True)


def _one_of_each_set(files: list[_File], siblings: dict[str, list[str]]) -> list[_File]:
    """Each file of a set may describe all of it, so only the first that does is opened."""
    covered: set[str] = set()
    kept = []
    for file in sorted(files, key=lambda file: not siblings[file.path]):
        if os.path.abspath(file.path) not in covered:
            kept.append(file)
            covered.update(map(os.path.abspath, [file.path, *siblings[file.path]]))
    return sorted(kept)


def _channel_groups(files: list[_File], marks: Sequence[str]) -> tuple[list[list[_File]], list[str]]:
    """Group the files whose names differ only in a channel's mark: the last one, if a name has several."""
    # ch1 is not the start of ch10.
    patterns = [
        re.compile(f"(.*)({re.escape(mark)}){'(?![0-9])' if mark[-1].isdigit() else ''}", re.IGNORECASE | re.DOTALL)
        for mark in marks
    ]
    found: dict[tuple[str, str], dict[int, _File]] = {}
    unmarked = []
    for file in files:
        matches = [(channel, match) for channel, pattern in enumerate(patterns) if (match := pattern.match(file.label))]
        if not matches:
            unmarked.append(file.name)
            continue
        channel, match = max(matches, key=lambda pair: (pair[1].end(), len(pair[1][2])))
        group = found.setdefault((match[1], file.label[match.end() :]), {})
        if group.setdefault(channel, file) is not file:
            raise DataError(f"{group[channel].path} and {file.path} are the same channel of one stack. Rename one.")
    if files and not found:
        raise DataError(f"No file's name holds any of {some(marks)}; one is {files[0].name}. Check --channel-files.")
    groups = []
    for (before, after), group in found.items():
        present = [group[channel] for channel in sorted(group)]
        if missing := [before + mark + after for channel, mark in enumerate(marks) if channel not in group]:
            error = f"{present[0].path}: its sibling {some(missing)} is missing. Add it, or leave the stack out."
            present = [present[0]._replace(error=error)]
        groups.append(present)
    left_out = f"Left out {counted(len(unmarked), 'file')} with no mark of --channel-files: {some(unmarked)}."
    return groups, [left_out] if unmarked else []
