"""The right to change a dataset: its lock, its scratch folder, and the order of a commit."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import DataError, DatasetBusyError, some
from shardmill.store.atomic import replace_file, sync_folder, write_error
from shardmill.store.manifest import MANIFEST, SHARD_FILE, Manifest, NewerFormatError, read_manifest

WORK = ".work"
# What systems and version control leave in a folder that is empty to its user.
_CLUTTER = {".DS_Store", ".gitignore", ".gitkeep", "Thumbs.db", "lost+found"}


@dataclass(frozen=True)
class Workspace:
    """A dataset's folder. Only `claimed` gives the right to write to it."""

    root: Path
    waited: bool = False

    @property
    def work(self) -> Path:
        return self.root / WORK

    @property
    def scratch(self) -> Path:
        return self.work / "scratch"

    def replace(self, path: Path, content: bytes) -> bool:
        """Write a small file atomically, unless it has this content already."""
        if not path.parent.is_dir():
            path.parent.mkdir(exist_ok=True)
            sync_folder(path.parent.parent)
        return replace_file(path, content, self.scratch)

    def commit(self, manifest: Manifest) -> bool:
        """Make the shards that are in place the dataset, and return whether it changed."""
        sync_folder(self.root / "shards")
        return self.replace(self.root / MANIFEST, manifest.encode())

    def sweep_shards(self, kept: Iterable[str]) -> None:
        """Delete the shards that are not `kept`. Files under other names are not ours."""
        for file in {f"shards/{name}" for name in os.listdir(self.root / "shards")}.difference(kept):
            if SHARD_FILE.fullmatch(file):
                (self.root / file).unlink(missing_ok=True)


def existing_manifest(root: Path) -> Manifest | None:
    """Return OUT's manifest if it has a sound one. Raise DataError if OUT is not ours to write to."""
    if not os.path.lexists(root):
        return None
    if not root.is_dir():
        raise DataError(f"{root}: is not a folder. Give a new or empty folder as OUT.")
    try:
        return read_manifest(root)
    except NewerFormatError:
        raise
    except DataError:
        foreign = sorted(set(os.listdir(root)) - _CLUTTER)
        if foreign and WORK not in foreign:
            raise DataError(
                f"{root}: holds files that shardmill did not write ({some(foreign, 3)}). "
                "Give a new or empty folder as OUT."
            ) from None
    return None


@contextmanager
def claimed(root: Path, *, wait: bool = False) -> Iterator[Workspace]:
    """Hold a dataset's lock. The system releases it if the process dies, so it is never stale."""
    workspace = Workspace(root)
    try:
        for folder in (workspace.work, workspace.scratch, root / "shards"):
            folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(workspace.work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise write_error(root, error) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise DatasetBusyError(
                    f"{root}: another command is writing to it. Try again later, or pass --wait."
                ) from None
            fcntl.flock(lock, fcntl.LOCK_EX)
            workspace = Workspace(root, waited=True)
        _empty(workspace.scratch)
        try:
            yield workspace
        finally:
            _empty(workspace.scratch)
    finally:
        os.close(lock)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
