"""A thread that supervises a group, for a front end whose caller does not wait: `Pool` and `AsyncEnvs`."""

from __future__ import annotations

import abc
import logging
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING

# An event loop imports this module, and so it must not bring in NumPy.
if TYPE_CHECKING:
    from envherd._runtime.supervision.group import WorkerGroup

log = logging.getLogger("envherd")

# After Ctrl-C, the seconds for which workers that are being killed are still waited for.
_WAIT_AFTER_INTERRUPT = 10.0


class SupervisingThread(abc.ABC):
    """It alone touches its group. Other threads leave work where a subclass will find it, and then call `nudge`.

    No work is overlooked, because each turn calls `listen` before it looks. Work that comes earlier is seen in
    that turn. Work that comes later finds `_listening` set, and ends the wait.

    It must not refer to its front end, so that the front end can be collected.

    Attributes:
        stopping: no more work is taken.
        aborting: the work in hand is given up too.
    """

    group: WorkerGroup

    def __init__(self, name: str) -> None:
        self.stopping = False
        self.aborting = False
        self._listening = False
        self._owner = os.getpid()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)
        self._finalizer: weakref.finalize[[], SupervisingThread] | None = None

    def adopt(self, group: WorkerGroup) -> None:
        """Call it once, before `launch` or from `prepare`."""
        self.group = group
        # At exit finalizers run newest first, so this one comes before the group's.
        self._finalizer = weakref.finalize(self, self._at_exit)

    def launch(self) -> None:
        self._thread.start()

    # For other threads

    @property
    def is_forked_copy(self) -> bool:
        """Whether this is a child of the process that has the thread. Any lock may have been held at the fork."""
        return self._owner != os.getpid()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def nudge(self) -> None:
        """Have the thread take a turn soon. Of many nudges in one turn, only the first costs a system call."""
        if self._listening:
            self._listening = False
            self.group.wake()

    def stop(self, abort: bool = False) -> None:
        if not self.is_forked_copy:
            self.aborting |= abort
            self.stopping = True
            self.nudge()

    def join(self) -> None:
        """Wait for the end that `stop` asked for. Ctrl-C hastens it."""
        if self.is_forked_copy or self.is_current:
            return
        try:
            while not self._ended.wait(0.1):  # Windows does not interrupt a wait
                pass
        except KeyboardInterrupt:
            self.stop(abort=True)
            self._ended.wait(_WAIT_AFTER_INTERRUPT)
            raise
        self._thread.join()

    def _at_exit(self) -> None:
        """As with any executor, the program waits for the work in hand; but not if it is ending in an error."""
        self.stop(abort=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
        self.join()

    # The thread

    def listen(self) -> None:
        """Begin each turn with this."""
        self._listening = True

    def prepare(self) -> None:  # noqa: B027 - most have nothing to prepare
        """Called once, before `run`."""

    @abc.abstractmethod
    def run(self) -> None:
        """Take turns in `WorkerGroup.wait_until` until it is time to end. It may be called again after a warning."""

    @abc.abstractmethod
    def end(self, error: BaseException | None) -> None:
        """Close the group, and answer all who still wait. `error` is what `prepare` or `run` raised, if anything."""

    def _main(self) -> None:
        error = None
        try:
            self.prepare()
            self._run_to_end()
        except BaseException as raised:
            error = raised
        try:
            self.end(error)
        finally:
            if self._finalizer is not None:
                self._finalizer.detach()
            self._ended.set()

    def _run_to_end(self) -> None:
        while True:
            try:
                return self.run()
            except Warning as warning:  # a filter made it an error, and there is nobody here to raise it to
                log.warning("%s: %s", type(warning).__name__, warning)
