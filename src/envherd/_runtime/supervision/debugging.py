"""The caller's end of a worker's debugger. One worker has the terminal at a time."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection
from typing import Any

from envherd._runtime.backends.interface import Backend, Process
from envherd._runtime.ipc.channel import RAW
from envherd._runtime.ipc.status import DONE
from envherd._runtime.system import keyboard
from envherd._runtime.worker.debugger import ANSWER


def _has_terminal() -> bool:
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return bool(getattr(shell.kernel, "_allow_stdin", True))
    return keyboard.is_attached()


class DebugConsole:
    """`waiting` has the workers' notices that have not been served: see `debugger`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.waiting: list[tuple[Process, Any]] = []
        self._owner: tuple[Process, int] | None = None

    def is_held(self, live: Collection[Process]) -> bool:
        """A worker keeps the terminal until it continues, finishes its request or is lost."""
        return (
            self._owner is not None and self._owner[0] in live and self._owner[0].status.words[DONE] == self._owner[1]
        )

    def serve(self, live: Collection[Process]) -> None:
        self.waiting = [each for each in self.waiting if each[0] in live]
        while self.waiting:
            own = [each for each in self.waiting if self._owner and each[0] is self._owner[0]]
            if not own and self.is_held(live):
                return
            process, notice = (own or self.waiting)[0]
            self.waiting.remove((process, notice))
            self._owner = process, process.status.words[DONE]
            self._serve(process, pickle.loads(notice))

    def _serve(self, process: Process, notice: tuple[str, str | None] | None) -> None:
        if notice is None:
            self._owner = self._owner if _has_terminal() else None
            process.send(RAW, ANSWER, pickle.dumps(self._owner is not None))
            return
        self._backend.flush_output()
        print(notice[0], end="", flush=True)
        if notice[1] is None:
            self._owner = None
            return
        line = None
        try:
            line = input(notice[1])
        except EOFError:
            pass
        finally:  # after Ctrl-C too, for the worker must not wait for ever
            process.send(RAW, ANSWER, pickle.dumps(line))
