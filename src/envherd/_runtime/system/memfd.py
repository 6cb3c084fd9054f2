"""Linux's files that have no name and live in memory."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

_MFD_CLOEXEC = 1


@functools.cache
def _function() -> Callable[[str], int] | None:
    """A Python that was built for old systems, as conda's is, lacks `os.memfd_create` although the C library has it."""
    if sys.platform != "linux" or "ENVHERD_PORTABLE" in os.environ:
        return None
    own: Callable[[str], int] | None = getattr(os, "memfd_create", None)
    if own is not None:
        return own
    try:
        import ctypes

        native = ctypes.CDLL(None, use_errno=True).memfd_create
    except (ImportError, AttributeError):
        return None

    def call(name: str) -> int:
        if (descriptor := int(native(name.encode(), _MFD_CLOEXEC))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor

    return call


def available() -> bool:
    return _function() is not None


def create(name: str) -> int:
    """A descriptor for a new, empty file. `name` shows only in `/proc`."""
    if (function := _function()) is None:
        raise OSError("this system has no memfd_create")
    return function(name)
