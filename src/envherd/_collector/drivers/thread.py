"""The thread that collects while the program learns."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

# The seconds of one wait. Windows does not let Ctrl-C end a wait.
_LOOK_EVERY = 0.1


class Stopped(Exception):
    """A job raises it once it sees `stopping`."""


def _torch_settings() -> list[Any]:
    """Contexts that give another thread what torch keeps for this one.

    On the same stream, the policy's kernels come after the copying of its weights, and before the use of its outputs.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    settings = [torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()]
    if torch.cuda.is_initialized():
        settings += [torch.cuda.device(torch.cuda.current_device()), torch.cuda.stream(torch.cuda.current_stream())]
    return settings


class Job:
    """Make it on the thread whose settings it is to have. `ended` is set once it has returned or raised."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function: Callable[[], None] | None = function
        self._settings = _torch_settings()
        self._error: BaseException | None = None
        self.ended = threading.Event()

    def run(self) -> bool:
        """Returns whether it succeeded."""
        assert self._function is not None
        try:
            with contextlib.ExitStack() as stack:
                for setting in self._settings:
                    stack.enter_context(setting)
                self._function()
        except BaseException as error:
            self._error = error
        self._function = None  # it refers to its batch, which refers to this
        self.ended.set()
        return self._error is None

    def wait(self) -> None:
        while not self.ended.wait(_LOOK_EVERY):
            pass
        if self._error is not None:
            raise self._error


class CollectingThread:
    """Runs jobs in order. After one has raised, the rest never run, so wait for them in order too.

    One thread serves all batches, because compiled policies keep their graphs by thread.
    """

    def __init__(self) -> None:
        self.stopping = False
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._main, name="envherd-collector", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def stop(self) -> bool:
        """Wait for the job in hand to notice. Returns False in the thread itself, where a finalizer may call this."""
        self.stopping = True
        self._jobs.put(None)
        if self._thread is threading.current_thread():
            return False
        while self._thread.is_alive():
            self._thread.join(_LOOK_EVERY)
        return True

    def _main(self) -> None:
        while (job := self._jobs.get()) is not None and not self.stopping and job.run():
            pass
