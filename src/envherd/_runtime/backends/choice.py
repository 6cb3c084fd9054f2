"""Turns the `backend` option into a `Backend`."""

from __future__ import annotations

from envherd._extras import requires
from envherd._runtime.backends.in_process import InProcessBackend
from envherd._runtime.backends.interface import Backend
from envherd._runtime.backends.local.backend import LocalBackend
from envherd._runtime.options import Options
from envherd._runtime.system.interface import Startup


def open_backend(options: Options, startup: Startup, is_quiet: bool = False) -> Backend:
    """A back end with no workers yet. If it is local and `is_quiet`, what they print and log is dropped."""
    if options.in_process:
        return InProcessBackend()
    if options.backend == "ray":
        with requires("ray", "ray", "backend='ray'"):
            from envherd._runtime.backends.ray.backend import RayBackend

        return RayBackend(options, startup)
    return LocalBackend(options, startup, (lambda *_: None) if is_quiet else None)
