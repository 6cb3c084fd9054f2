"""Carries an exception from a worker to the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import traceback

from envherd._runtime import pickling
from envherd._runtime.status import Status
from envherd.errors import RemoteError

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""

    __module__ = "envherd"


class RemoteExit(RemoteError, SystemExit):
    """`sys.exit` in a worker. Left uncaught it prints its report and fails, where SystemExit is silent."""

    __module__ = "envherd"


def is_ours(file: str) -> bool:
    """Whether a stack frame is envherd's own, and so no help to a user."""
    return file.startswith(_PACKAGE)


def _without_init(kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class _ByState:
    """Pickles an exception whose constructor does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._parts = type(error), error.args, vars(error)

    def __reduce__(self) -> tuple[object, ...]:
        return _without_init, self._parts


@dataclasses.dataclass(frozen=True)
class Raised:
    """An exception in transit."""

    summary: str
    traceback: str
    stage: str
    subject: str
    pickles: list[bytes]
    text: str

    @classmethod
    def capture(cls, error: BaseException, status: Status) -> Raised:
        frames = error.__traceback__
        while frames is not None and frames.tb_next is not None and is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        pickles, text = [], "<no text>"
        with contextlib.suppress(Exception):
            text = str(error)
        for form in (error, _ByState(error)):
            with contextlib.suppress(Exception):
                pickles.append(pickling.dumps(form))
        return cls(
            summary=f"{type(error).__qualname__}: {text}" if text else type(error).__qualname__,
            traceback="".join(traceback.format_exception(type(error), error, frames)).rstrip(),
            stage=status.stage,
            subject=status.subject,
            pickles=pickles,
            text=text,
        )

    def _load(self) -> BaseException | None:
        """The copy that reads like the original; failing that, any copy."""
        copies = []
        for data in self.pickles:
            with contextlib.suppress(Exception):
                copy = pickle.loads(data)
                if isinstance(copy, BaseException):
                    copies.append(copy)
                    if str(copy) == self.text:
                        return copy
        return copies[-1] if copies else None

    def rebuild(self, origin: str, remarks: str = "") -> BaseException:
        """The exception to raise in the caller. `origin` names the worker."""
        where = f"Raised in {origin} during {self.stage}.{remarks}"
        error = self._load()
        if isinstance(error, SystemExit):
            error = RemoteExit(f"{self.summary}\n{where}")
            error.code = f"{self.traceback}\n{where}"
        elif error is None:
            error = RemoteError(f"{self.summary}\n{where}")
        else:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), where]
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"{where}\n{self.traceback}"))
        return error
