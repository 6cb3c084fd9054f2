"""Runs code in workers, so that whatever the user's env does, the command lives to report it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from envherd._cli.target import TargetError
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Kind
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import BEAT
from envherd._runtime.options import Options
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.worker.serving import current_status

T = TypeVar("T")

# What a worker's own start may take on a busy machine, which is no fault of the env.
_OWN_START = 300
_MAX_FRAMES = 4


def _with_text(what: str, text: str) -> str:
    return f"{what}: {text[:600]}" if text else what


class SandboxError(Exception):
    """Code in a sandbox raised, crashed or hung.

    Attributes:
        kind: "raised", "crashed" or "hung".
        what: one line that follows a subject: "raised ValueError: no such level".
        evidence: indented lines that say where it was, and what it last printed.
    """

    def __init__(self, error: BaseException) -> None:
        self.failure = failure = messages.failure_of(error)
        self.kind = "raised"
        self.evidence = ""
        self.what = _with_text(f"raised {type(error).__name__}", str(error))
        if failure is not None:
            raised = failure.raised
            during = f"during {failure.place.stage}"
            self.kind = failure.kind.value
            self.evidence = "\n".join(messages.evidence(failure, _MAX_FRAMES if raised else 3 * _MAX_FRAMES))
            if raised is not None:
                self.what = _with_text(f"raised {raised.types[0]} {during}", raised.text)
            elif failure.kind is Kind.TIMED_OUT:
                self.what = f"hung for {failure.limit:g} s {during}"
            else:
                self.what = f"{messages.what(failure)} {during}"
        super().__init__(self.what)


def doing(stage: str) -> None:
    """In a sandbox: name what comes next, worded to follow "during". The time limit starts again."""
    status = current_status()
    status.stage = stage
    status.words[BEAT] += 1


class _Service:
    """The service of a sandbox's worker."""

    handle: Callable[[Payload], Payload]
    kept: Any = None

    def keep(self, build: Callable[..., object], *arguments: object) -> None:
        self.kept = build(*arguments)

    def use(self, method: str, *arguments: object) -> object:
        return getattr(self.kept, method)(*arguments)

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        return function(*arguments)

    def closers(self) -> list[Callable[[], object]]:
        return [] if self.kept is None else [self.kept.close]


class Sandbox:
    """Workers that all do the same. If one fails, a method raises SandboxError, but lets TargetError through."""

    def __init__(self, timeout: float | None, workers: int = 1) -> None:
        self.group = WorkerGroup(
            Options(start_timeout=_OWN_START, timeout=timeout, warn_after=None, inherit="none"), []
        )
        self.group.start([service_spec(_Service)] * workers)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        try:
            return self.group.call(self.group.workers, method, *arguments)
        except BaseException as error:
            remote = messages.failure_of(error) is not None
            if isinstance(error, TargetError) or not (remote or isinstance(error, Exception)):
                raise
            raise SandboxError(error) from error

    def keep(self, build: Callable[..., object], *arguments: object) -> None:
        """Have each worker build an object, and hold it until it calls its `close`."""
        self._call("keep", build, *arguments)

    def use(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of each worker's object, all at the same time."""
        return self._call("use", method, *arguments)

    def close(self) -> None:
        self.group.close()


def isolated(timeout: float | None, function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a new worker, which ends with the call."""
    sandbox = Sandbox(timeout)
    try:
        result: T = sandbox._call("run", function, *arguments)[0]
        return result
    finally:
        sandbox.close()
