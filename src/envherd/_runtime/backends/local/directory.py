"""What `envherd top` needs to find a group's workers, and to read their status while the caller is blocked."""

from __future__ import annotations

import dataclasses
import json
import mmap
from typing import Any

from envherd._runtime import system
from envherd._runtime.ipc.channel import STATUS
from envherd._runtime.ipc.status import Status

_NAME = "envherd-directory"


class Directory:
    """A nameless file of JSON lines, each with new facts of one worker. Only the same user's processes can open it."""

    def __init__(self, memory: Any) -> None:
        self._file = system.inspection.create(_NAME)
        self._facts: dict[int, dict[str, object]] = {}
        self._first_line = json.dumps(getattr(memory, "descriptor", None))
        self._lines = 0

    def update(self, index: int, facts: dict[str, object]) -> None:
        self._facts.setdefault(index, {"index": index}).update(facts)
        if self._file is None or self._file.closed:
            return
        lines = [json.dumps(self._facts[index])]
        if not self._lines or self._lines > 8 * len(self._facts):  # begin again, so that restarts do not make it grow
            self._file.truncate(0)
            lines = [self._first_line, *map(json.dumps, self._facts.values())]
            self._lines = 0
        self._lines += len(lines)
        self._file.write("".join(f"{line}\n" for line in lines).encode())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclasses.dataclass
class ListedGroup:
    """Another process's group, as of now.

    Attributes:
        key: tells it from the same process's other groups.
        workers: the facts of each worker, and its status, which goes on changing.
    """

    pid: int
    key: int
    workers: list[tuple[dict[str, Any], Status]]


def find_groups(pid: int | None = None) -> list[ListedGroup]:
    """The open groups of one process, or of all that this user has."""
    groups = []
    for owner, descriptor in system.inspection.find(_NAME, pid):
        try:
            with system.inspection.open_descriptor(owner, descriptor) as file:
                first, *lines = map(json.loads, file.read().split(b"\n")[:-1])
            with system.inspection.open_descriptor(owner, first) as file:
                memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # it has just closed, or is being written anew
            continue
        latest = {
            facts["index"]: facts for facts in lines if facts.get("offset", len(memory)) + STATUS.stop <= len(memory)
        }
        workers = [(facts, Status(memory[facts["offset"] :][STATUS])) for _, facts in sorted(latest.items())]
        groups.append(ListedGroup(owner, descriptor, workers))
    return groups
