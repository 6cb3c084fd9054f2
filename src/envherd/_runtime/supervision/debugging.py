"""The caller's end of a worker's debugger. One worker has the terminal at a time."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from envherd._runtime.backends.interface import Backend, Process
from envherd._runtime.ipc.channel import RAW
from envherd._runtime.ipc.status import DONE
from envherd._runtime.system import keyboard
from envherd._runtime.worker.debugger import ANSWER, Notice


def _has_terminal() -> bool:
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return bool(getattr(shell.kernel, "_allow_stdin", True))
    return keyboard.is_attached()


class Waiting(NamedTuple):
    """A worker's pickled `Notice`, or its request for the terminal."""

    process: Process
    notice: Any


class _Owner(NamedTuple):
    """Who has the terminal, and its DONE at that time."""

    process: Process
    done: int


class DebugConsole:
    """`waiting` has the workers' notices that have not been served: see `debugger`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.waiting: list[Waiting] = []
        self._owner: _Owner | None = None

    def add(self, process: Process, notice: Any) -> None:
        self.waiting.append(Waiting(process, notice))

    def is_held(self, live: Collection[Process]) -> bool:
        """A worker keeps the terminal until it continues, finishes its request or is lost."""
        owner = self._owner
        return owner is not None and owner.process in live and owner.process.status.words[DONE] == owner.done

    def serve(self, live: Collection[Process]) -> None:
        self.waiting = [each for each in self.waiting if each.process in live]
        while self.waiting:
            own = [each for each in self.waiting if self._owner and each.process is self._owner.process]
            if not own and self.is_held(live):
                return
            first = (own or self.waiting)[0]
            self.waiting.remove(first)
            self._owner = _Owner(first.process, first.process.status.words[DONE])
            self._serve(first.process, pickle.loads(first.notice))

    def _serve(self, process: Process, notice: Notice | None) -> None:
        if notice is None:
            self._owner = self._owner if _has_terminal() else None
            process.send(RAW, ANSWER, pickle.dumps(self._owner is not None))
            return
        self._backend.flush_output()
        print(notice.text, end="", flush=True)
        if notice.prompt is None:
            self._owner = None
            return
        line = None
        try:
            line = input(notice.prompt)
        except EOFError:
            pass
        finally:  # after Ctrl-C too, for the worker must not wait for ever
            process.send(RAW, ANSWER, pickle.dumps(line))
