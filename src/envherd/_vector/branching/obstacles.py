"""Says why an env cannot be copied: a part of it lies outside its process, or in a thread that a fork leaves behind."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from envherd._program.reach import Reach
from envherd._runtime.snapshot import files, obstacles, runtimes
from envherd._runtime.system import omp_runtimes
from envherd._runtime.system.interface import Outside
from envherd._runtime.worker import identity, processes

# The threads that pygame starts as an env first renders, and that of pyarrow's allocator. A step needs none of them.
_HARMLESS_THREADS = ("SDL", "jemalloc_bg_thd")


def obstacle(env: Any, outside: list[Outside]) -> str | None:
    """What was observed, worded to follow "for". The look into the env is taken only where there is a doubt."""
    reach = functools.cache(lambda: Reach.whole([env]))
    ours = {*processes.tracker(), *(("connection", each) for each in identity.claimed_ports())}
    outside = [each for each in outside if (each.kind, each.number) not in ours]
    for each in outside:
        if each.kind != "native thread" and (not each.is_inherited or files.holds(reach(), each.number)):
            what = "a GPU context" if each.kind == "GPU" else f"a {each.kind}"
            return f"its process has {what} ({each.name})"
    for runtime in runtimes.started():
        if runtime.is_used(reach()):
            return f"it uses {runtime.name}, whose threads and devices a copy would lack"
    if obstacles.other_threads() and (shared := obstacles.shared_with_a_thread([env], reach())):
        return f"{shared}, which a copy would lack"
    names = [each.name for each in outside if each.kind == "native thread"]
    names = [name for name in names if not name.startswith(_HARMLESS_THREADS)]
    if names and len(names) > sum(size - 1 for size in _pool_sizes()):
        if obstacles.has_graphics_driver():
            return f"its process has a graphics context (with the thread {names[-1]!r})"
        return f"native code has started a thread in its process ({names[-1]!r}), which a copy would lack"
    return None


def _pool_sizes() -> Iterator[int]:
    """The threads of BLAS, OpenMP and OpenCV only share out work, and a copy does without them."""
    yield from (pool["num_threads"] for pool in omp_runtimes.thread_pools().info())
    if "cv2" in sys.modules:
        yield max(1, sys.modules["cv2"].getNumThreads())
