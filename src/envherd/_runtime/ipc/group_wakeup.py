"""Wakes all the workers of a group with one system call, on Linux.

With many workers to a core, each runs with cold caches, and a turn spent on polling costs about as much as a cheap
step. So they sleep between lockstep signals. They share one eventfd, which each watches edge-triggered and nobody
reads: one write wakes them all, and a worker that was not yet asleep finds the event when it next waits.

A worker is handed the eventfd through its wakeup socket. Until it has taken it, it is woken through that as usual.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from typing import Any

from envherd._runtime import system
from envherd._runtime.ipc.channel import OFFERED, READER_ASLEEP, WEAK_ORDER, Channel, fence
from envherd._runtime.system.interface import NO_SIGPIPE

AVAILABLE: bool = system.machine.HAS_EVENTFD
# With up to so many workers to a core, their caches stay warm, and polling is faster.
MOST_POLLING_PER_CORE = 4
# As READER_ASLEEP: it may be asleep, and the eventfd wakes it too.
LISTENING = 2

# Type checkers for other systems do not know these modules' Linux parts.
_os: Any = os
_select: Any = select
_socket: Any = socket


class GroupWakeup:
    """The caller's side."""

    def __init__(self) -> None:
        self.descriptor: int = _os.eventfd(0, _os.EFD_CLOEXEC | _os.EFD_NONBLOCK)

    def offer(self, end: Channel) -> None:
        with contextlib.suppress(OSError):  # it has gone, or too many descriptors are on their way
            _socket.send_fds(end.wakeup, [b"!"], [self.descriptor], NO_SIGPIPE)
            end.outward[OFFERED] = 1  # for a worker that polls, and so does not look at its socket

    def wake_all(self) -> None:
        _os.eventfd_write(self.descriptor, 1)

    def close(self) -> None:
        os.close(self.descriptor)


def sleeper(end: Channel) -> Callable[[float], object]:
    """A function that blocks, for so many milliseconds at most, until `end` is woken. It is false if it was not."""
    poll = _select.poll()
    poll.register(end.wakeup, _select.POLLIN)
    return poll.poll  # type: ignore[no-any-return]


class Listener:
    """A worker's side.

    Attributes:
        sleep: None until the eventfd has come. Then it blocks until a signal or a message may have arrived, and
            returns False once the caller has hung up.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.sleep: Callable[[], bool] | None = None
        self._barrier = threading.Lock()

    def clear_wakeup(self) -> bool:
        """As `Channel.clear_wakeup`, but it takes the eventfd if that has come."""
        self._channel.inward[OFFERED] = 0
        if not AVAILABLE or self.sleep is not None:
            return self._channel.clear_wakeup()
        try:
            data, descriptors, _, _ = _socket.recv_fds(self._channel.wakeup, 4096, 1)
        except BlockingIOError:
            return True
        except OSError:
            return False
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            with contextlib.suppress(OSError):  # no descriptor is left for an epoll
                self._listen(descriptor)
        return bool(data)

    def _listen(self, descriptor: int) -> None:
        epoll = _select.epoll()
        epoll.register(descriptor, _select.EPOLLIN | _select.EPOLLET)
        epoll.register(self._channel.wakeup, _select.EPOLLIN)
        self._wait = epoll.poll
        self._only_the_eventfd = [(descriptor, _select.EPOLLIN)]
        self.sleep = self._sleep

    def _sleep(self) -> bool:
        channel = self._channel
        if channel.inward[READER_ASLEEP] != LISTENING:
            # It stays set, so that the usual step has nothing to announce. The caller may just have missed it.
            channel.inward[READER_ASLEEP] = LISTENING
            fence()
            channel.move()
            return True
        # The answer must be seen before this looks for a caller that sleeps. On x86 one locked instruction does that.
        with self._barrier:
            pass
        if WEAK_ORDER:
            fence()
        if channel.outward[READER_ASLEEP]:
            channel.wake()
        if self._wait(None, 2) == self._only_the_eventfd:
            return True
        is_open = channel.clear_wakeup()
        channel.move()
        return is_open
