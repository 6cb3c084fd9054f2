"""The wording of failures: the same for every front end, and once for workers that fail alike."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence

from envherd._runtime.exceptions import Raised, is_ours
from envherd._runtime.system.interface import Snapshot
from envherd.errors import WorkerCrashed, WorkerError

_FRAME = re.compile(r'\s*File "(.*)", line (\S+) in (.*)')
_MOST_FRAMES, _MOST_LINES = 12, 8


@dataclasses.dataclass(frozen=True)
class Failure:
    """One thing that went wrong with one worker.

    Attributes:
        subject: the env or task in hand, or else the worker's label.
        what: "was killed by SIGSEGV"; for an exception, its type and text.
        starting: it happened before the worker was ready.
        raised: the exception, if it is one. The worker lives on, unless it was starting.
    """

    index: int
    pid: int | None
    subject: str
    what: str
    stage: str
    starting: bool
    kind: type[WorkerError] = WorkerCrashed
    snapshot: Snapshot = dataclasses.field(default_factory=Snapshot)
    advice: str = ""
    out_of_memory: bool = False
    raised: Raised | None = None

    @property
    def who(self) -> str:
        details = ", ".join(filter(None, (self.subject, f"pid {self.pid}" if self.pid else "")))
        return f"worker {self.index} ({details})" if details else f"worker {self.index}"

    @property
    def headline(self) -> str:
        return f"{self.who} {'raised ' if self.raised else ''}{self.what} during {self.stage}"

    def is_like(self, other: Failure) -> bool:
        """Whether two failures differ in nothing but their numbers."""
        ours, theirs = (re.sub(r"0x[0-9a-f]+|\d+", "", f"{each.what} {each.stage}") for each in (self, other))
        return ours == theirs

    def describe(self, others: Sequence[Failure] = ()) -> str:
        """The report in full. `others` are the other workers' failures at the same time."""
        if self.raised is not None:
            return f"{self.headline}{self._remarks(others)}\n{self.raised.traceback}"
        lines = [self.headline]
        if self.snapshot.stopped:
            lines.append("  It is suspended, by SIGSTOP or a debugger.")
        if frames := _frames(self.snapshot.stack):
            lines += ["  It was in:", *(f"    {frame}" for frame in frames)]
        if output := self.snapshot.output.strip().splitlines()[-_MOST_LINES:]:
            lines += ["  Its last output:", *(f"    {line[:300]}" for line in output)]
        if self.advice:
            lines.append(f"  {self.advice.strip()}")
        return "\n".join(lines) + self._remarks(others)

    def _remarks(self, others: Sequence[Failure]) -> str:
        alike = [self, *(other for other in others if self.is_like(other))]
        unlike = [other for other in others if not self.is_like(other)]
        remarks = ""
        if len(alike) > 1:
            remarks = f"\n  The same happened to {len(alike)} workers in all: {spans(each.index for each in alike)}."
        while unlike:
            same = [other for other in unlike if unlike[0].is_like(other)]
            remarks += f"\n  Also, {same[0].headline}{f', as did {len(same) - 1} more' * (len(same) > 1)}."
            unlike = [other for other in unlike if not same[0].is_like(other)]
        return remarks

    def error(self, others: Sequence[Failure] = (), remark: str = "") -> BaseException:
        """The exception for the caller."""
        remark = f"\n  {remark}" if remark else ""
        if self.raised is not None:
            return self.raised.rebuild(self.who, self._remarks(others) + remark)
        return self.kind(self.describe(others) + remark)


def spans(numbers: Iterable[int]) -> str:
    """Numbers as ranges: "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _frames(dump: str) -> list[str]:
    """The user's frames in a `faulthandler` dump, innermost first."""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", dump, flags=re.MULTILINE)
    # The thread that crashed, if it runs Python; otherwise the main thread, which is listed last.
    crashed = [text for text in threads if text.startswith("Current") and "Fatal" in dump and _FRAME.search(text)]
    chosen = crashed or [text for text in threads if _FRAME.search(text)] or [""]
    frames = [
        (re.sub(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}", lambda code: chr(int(code[0][2:], 16)), file), line, name)
        for file, line, name in _FRAME.findall(chosen[-1])
        if not file.startswith("<frozen")
    ]
    return [f'File "{file}", line {line}, in {name}' for file, line, name in frames if not is_ours(file)][:_MOST_FRAMES]
