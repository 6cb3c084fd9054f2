"""The OpenMP runtimes that this process has loaded, and the cores to which they bind its threads."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

# With one of these set, a runtime confines the thread that loads or first uses it to one place, often a single core.
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def thread_pools() -> Any:
    """threadpoolctl's controller. Its import sets a variable that silences a safety check, which is taken back."""
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ or "threadpoolctl" in sys.modules
    import threadpoolctl

    if not was_set:
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    return threadpoolctl.ThreadpoolController()


def loaded() -> dict[str, ctypes.CDLL]:
    """By path. The search is slow, so it is repeated only after an import."""
    return _search(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _search(modules: int) -> dict[str, ctypes.CDLL]:
    found = thread_pools().select(user_api="openmp").info()
    return {each["filepath"]: ctypes.CDLL(each["filepath"]) for each in found}


def cores_before_binding(cores: set[int]) -> set[int]:
    """This thread's `cores`, or all of a runtime's places if it has bound the thread to one of them."""
    if any(name in os.environ for name in BINDING_VARIABLES):
        for library in loaded().values():
            places = list(_places(library))
            if cores in places:
                return cores.union(*places)
    return cores


def _places(library: ctypes.CDLL) -> Iterator[set[int]]:
    for place in range(library.omp_get_num_places()) if hasattr(library, "omp_get_num_places") else ():
        cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cores)
        yield set(cores)
