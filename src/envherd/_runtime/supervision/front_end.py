"""What the public classes have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Self


class FrontEnd:
    """A context manager around a group of workers."""

    _group: WorkerGroup

    def stats(self) -> Stats:
        """Each worker's pid, steps, share of time busy, step time, memory and restarts. Prints as a table."""
        return self._group.stats()

    def close(self) -> None:
        """Close what the workers hold, then end them and all that they started. May be called twice."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
