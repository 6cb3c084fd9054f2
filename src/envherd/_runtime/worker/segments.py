"""Keeps a worker from removing named shared memory that it only attached to.

`SharedMemory(name)` tells the process's resource tracker of the segment, and a tracker unlinks all that it was told of
when its processes end. Children of `multiprocessing` share their parent's tracker, but a worker would start its own.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

_KIND = "shared_memory"
_attaching = threading.local()


def track_only_own() -> None:
    """Call in a worker once `multiprocessing.shared_memory` is imported."""
    segment_type = sys.modules["multiprocessing.shared_memory"].SharedMemory
    tracker: Any = sys.modules.get("multiprocessing.resource_tracker")
    if tracker is None:  # Windows has none
        return
    initialize = segment_type.__init__
    register = tracker.register
    unregister = tracker.unregister
    untracked: set[str] = set()
    tracked: set[str] = set()

    @functools.wraps(initialize)
    def attach_or_create(self: Any, name: str | None = None, create: bool = False, *rest: Any, **options: Any) -> None:
        _attaching.now = not create
        try:
            initialize(self, name, create, *rest, **options)
        finally:
            _attaching.now = False

    def register_own(name: str, kind: str) -> None:
        if kind == _KIND and getattr(_attaching, "now", False):
            untracked.add(name)
        else:
            tracked.add(name)
            register(name, kind)

    def unregister_own(name: str, kind: str) -> None:
        if name in tracked or name not in untracked:  # the tracker complains of a name that it does not know
            tracked.discard(name)
            unregister(name, kind)

    segment_type.__init__ = attach_or_create
    tracker.register = register_own
    tracker.unregister = unregister_own
