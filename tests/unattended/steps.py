"""Watching, from outside the product, each step by which a command and its workers touch the disk."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple


class Step(NamedTuple):
    """`action` is read, create, mkdir, sync, rename, delete or lock. A rename goes from `path` to `target`."""

    action: str
    path: str
    target: str = ""

    @property
    def takes_room(self):
        return self.action in ("create", "mkdir", "sync", "rename")


def read_steps(log):
    return [Step(*json.loads(line)) for line in Path(log).read_text().splitlines()]


def watch(log, before=None):
    """Log each step under the current folder, and call `before(steps so far, this step)` ahead of it.

    This cannot be undone, so it is for a process that only runs the command.
    """
    here, is_inside = os.getcwd(), False

    def step(action, *paths):
        nonlocal is_inside
        if is_inside:
            return
        paths = [os.path.relpath(os.fsdecode(path), here) for path in paths]
        if paths[0].startswith(".."):
            return
        is_inside = True
        try:
            # Appending is atomic, so the log also numbers the steps of all processes.
            with open(log, "ab+", buffering=0) as file:
                file.write(json.dumps([action, *paths]).encode() + b"\n")
                number = os.pread(file.fileno(), file.tell(), 0).count(b"\n") - 1
            if before:
                before(number, Step(action, *paths))
        finally:
            is_inside = False

    def audit(event, arguments):
        if event == "open" and not isinstance(arguments[0], int):
            step("create" if arguments[2] & os.O_CREAT else "read", arguments[0])
        elif event == "os.rename":
            step("rename", *arguments[:2])
        elif event in ("os.mkdir", "os.remove"):
            step("mkdir" if event == "os.mkdir" else "delete", arguments[0])
        elif event == "fcntl.flock":
            step("lock", _path_of(arguments[0]))

    # Python has no audit event for it.
    def fsync(descriptor, real=os.fsync):
        step("sync", _path_of(descriptor))
        real(descriptor)

    os.fsync = fsync
    sys.addaudithook(audit)


def _path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")
