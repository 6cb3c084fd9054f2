"""Runs code in workers, so that whatever the user's env does, the command lives to report it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from envherd._cli.target import TargetError
from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.exceptions import RemoteTraceback, is_ours
from envherd._runtime.group import Group, recipe
from envherd._runtime.options import Options
from envherd._runtime.serving import current_status
from envherd._runtime.status import BEAT
from envherd.errors import WorkerCrashed, WorkerTimeout

T = TypeVar("T")

# What a worker's own start may take on a busy machine, which is no fault of the env.
_OWN_START = 300
_MOST_FRAMES = 4


class Mishap(Exception):
    """Code in a sandbox raised, crashed or hung.

    Attributes:
        kind: "raised", "crashed" or "hung".
        what: one line that follows a subject: "raised ValueError: no such level".
        evidence: indented lines that say where it was, and what it last printed.
    """

    def __init__(self, error: BaseException) -> None:
        text, cause = str(error), error.__cause__
        if isinstance(error, WorkerCrashed | WorkerTimeout):
            headline, *rest = text.splitlines()
            self.kind = "hung" if isinstance(error, WorkerTimeout) else "crashed"
            what = re.sub(r"^worker \d+( \(.*?\))? ", "", headline)
            self.what = re.sub(r"was killed after \w+=(\S+) seconds without an answer", r"hung for \1 s", what)
            # The advice in these reports is about keyword options, which a command does not take.
            lines = [line for line in rest if line.startswith("    ") or line.endswith(":")]
        else:
            remote = str(cause) if isinstance(cause, RemoteTraceback) else ""
            stage = re.search(r" during (.*)\.", remote)
            name = "SystemExit" if isinstance(error, SystemExit) else type(error).__name__
            text = text.partition("\nRaised in worker")[0].removeprefix(f"{name}: ")
            self.kind = "raised"
            self.what = f"raised {name}{f' during {stage[1]}' if stage else ''}{': ' * bool(text)}{text[:600]}"
            frames = re.findall(r'^  (File "(.*)", line \d+, in .*)', remote, re.MULTILINE)
            lines = [f"    {line}" for line, file in frames[::-1] if not is_ours(file) and "<frozen" not in file]
            lines = ["  It was in:", *lines[:_MOST_FRAMES]] if lines else []
        self.evidence = "\n".join(lines)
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
    """Workers that all do the same. Each method raises Mishap if one of them fails, and lets TargetError through."""

    def __init__(self, timeout: float | None, workers: int = 1) -> None:
        self._group = Group(Options(start_timeout=_OWN_START, timeout=timeout, warn_after=None), [])
        self._group.start([recipe(_Service)] * workers)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        group = self._group
        try:
            tag = group.send_calls(group.workers, method, [arguments] * len(group.workers))
            return [pickling.loads(answer) for answer in group.gather(group.workers, tag) or ()]
        except BaseException as error:
            remote = isinstance(error.__cause__, RemoteTraceback)
            if isinstance(error, TargetError) or not (remote or isinstance(error, Exception)):
                raise
            raise Mishap(error) from error

    def keep(self, build: Callable[..., object], *arguments: object) -> None:
        """Have each worker build an object, and hold it until it calls its `close`."""
        self._call("keep", build, *arguments)

    def use(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of each worker's object, all at the same time."""
        return self._call("use", method, *arguments)

    def close(self) -> None:
        self._group.close()


def isolated(timeout: float, function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a new worker, which ends with the call."""
    sandbox = Sandbox(timeout)
    try:
        result: T = sandbox._call("run", function, *arguments)[0]
        return result
    finally:
        sandbox.close()
