"""What a worker knows about itself."""

from __future__ import annotations

import dataclasses
import os
import socket
from typing import NamedTuple

from envherd._runtime.ipc.status import Status
from envherd.errors import ResourceLimitError

# Below the range from which systems hand out ports for outgoing connections.
_PORTS = range(10_000, 32_768)


@dataclasses.dataclass
class WorkerInfo:
    """The answer of `worker_info()`.

    Attributes:
        index: the worker's number, from 0.
        restarts: how often this worker has been restarted.
        env_index: the env that is being built, stepped or called; None outside a vector env.
    """

    index: int
    restarts: int
    env_index: int | None = None

    def free_port(self) -> int:
        """A free TCP port that no other envherd worker on this machine is given while this one lives."""
        for port in _PORTS:
            # The UDP port of the same number is the reservation: it ends with this process.
            claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                claim.bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("", port))
            except OSError:
                claim.close()
            else:
                _claims.append(claim)
                return port
        raise ResourceLimitError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free")


class Identity(NamedTuple):
    info: WorkerInfo
    status: Status


_claims: list[socket.socket] = []
_me: Identity | None = None
# Whether this is a worker under `max_worker_memory`, which counts it and its descendants.
memory_is_limited = False


def claimed_ports() -> list[int]:
    """The descriptors that reserve the ports from `free_port`."""
    return [claim.fileno() for claim in _claims]


def swap(me: Identity | None) -> Identity | None:
    """Mark this process as a worker, or as none. Returns what it was."""
    global _me
    before = _me
    _me = me
    return before


def worker_info() -> WorkerInfo | None:
    """In a worker, its `index`, `env_index`, `restarts` and `free_port()`. None anywhere else."""
    if _me is None:
        return None
    info, now = _me
    return dataclasses.replace(info, env_index=now.item if now.noun == "env" else None)


def set_title(label: str) -> None:
    """Name this worker for `ps` and `top`."""
    if _me is not None:
        os.environ["SPT_NOENV"] = "1"  # or it would overwrite the variables by which the reaper knows its descendants
        import setproctitle

        title = f"envherd worker {_me.info.index}"
        setproctitle.setproctitle(f"{title}: {label}" if label else title)
        del os.environ["SPT_NOENV"]


def status() -> Status:
    assert _me is not None
    return _me.status
