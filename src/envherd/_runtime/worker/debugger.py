"""`breakpoint()` in a worker: pdb runs here, and talks through the caller's terminal or notebook."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from envherd._runtime.ipc.status import NO_RESTART
from envherd._runtime.worker import identity, imports

# The id under which the caller's answer comes. It is a line, or None for the end of input. To a notice of None,
# which asks for the terminal, it is whether there is one.
ANSWER = -1
Ask = Callable[[bytes, bool], Any]


class Notice(NamedTuple):
    """What pdb has written so far, and its prompt. That is None once pdb lets the env go on."""

    text: str
    prompt: str | None


class _Console:
    """pdb's input and output."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._text = ""

    def write(self, text: str) -> None:
        self._text += text

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        text, newline, prompt = self._text.rpartition("\n")
        self._text = ""
        sys.stdout.flush()
        line = self._ask(pickle.dumps(Notice(text + newline, prompt)), True)
        return "" if line is None else f"{line}\n"

    def release(self) -> None:
        text = self._text
        self._text = ""
        self._ask(pickle.dumps(Notice(text, None)), False)


@functools.cache
def _debugger(ask: Ask) -> Any:
    import pdb

    console: Any = _Console(ask)

    class Debugger(pdb.Pdb):
        def preloop(self) -> None:
            me = identity.worker_info()
            assert me is not None
            self.prompt = f"(Pdb worker {me.index}{'' if me.env_index is None else f', env {me.env_index}'}) "
            super().preloop()

        def set_continue(self) -> None:
            super().set_continue()
            console.release()

        def set_quit(self) -> None:
            super().set_quit()
            _forbid_restart()
            console.release()

    debugger = Debugger(stdin=console, stdout=console, nosigint=True, skip=["envherd.*"])
    debugger.use_rawinput = False
    return debugger


def _forbid_restart() -> None:
    identity.status().words[NO_RESTART] = 1


def install(ask: Ask) -> None:
    """It replaces `pdb.set_trace`, which `breakpoint()` calls unless the user's `PYTHONBREAKPOINT` names another."""

    def set_trace(*_: object, **__: object) -> None:
        frame: FrameType = sys._getframe(1)
        if ask(pickle.dumps(None), True) is False:
            _forbid_restart()
            raise RuntimeError(
                "breakpoint() was reached in a worker, but your program has no terminal or notebook to open pdb on. "
                "Run it in one, or pass num_workers=0 to run the envs in your own process."
            )
        _debugger(ask).set_trace(frame)

    imports.when_imported("pdb", lambda: setattr(sys.modules["pdb"], "set_trace", set_trace))
