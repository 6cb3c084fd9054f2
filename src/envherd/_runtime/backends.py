"""Turns the `backend` option into a `Host`."""

from __future__ import annotations

from envherd._extras import requires
from envherd._runtime.host import Host
from envherd._runtime.local import LocalHost
from envherd._runtime.options import Options


def open_host(options: Options, preload: list[str], ring_size: int) -> Host:
    """A host with no workers yet."""
    if options.backend == "ray":
        with requires("ray", "ray", "backend='ray'"):
            from envherd._runtime.cluster.host import RayHost

        return RayHost(options, preload, ring_size)
    return LocalHost(options, preload, ring_size)
