"""A `sitecustomize` that takes away what only Linux has."""

import mmap
import os
import select
import sys

import psutil  # noqa: F401 - before the names that it needs are gone

for module, names in {
    os: "memfd_create pidfd_open posix_fallocate sched_getaffinity sched_setaffinity pipe2 eventfd fork",
    select: "epoll",
    mmap: "MADV_REMOVE",
}.items():
    for name in names.split():
        vars(module).pop(name, None)


def watch(event, arguments):
    reads = event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys"))
    if (reads and sys._getframe(1).f_globals["__name__"].startswith("envherd")) or (
        event == "ctypes.dlsym" and arguments[1] == "prctl"
    ):
        os.abort()


sys.addaudithook(watch)
