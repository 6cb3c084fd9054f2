"""The wording of failures: the same for every front end, and once for workers that fail alike."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

from envherd._runtime import system
from envherd._runtime.diagnostics.failure import Death, Failure, Kind
from envherd._runtime.serialization.exceptions import Frame, Place, is_ours
from envherd._runtime.system.interface import StackDump
from envherd.errors import RemoteError, WorkerCrashed, WorkerTimeout

_FRAME = re.compile(r'\s*File "(.*)", line (\S+) in (.*)')
_MAX_FRAMES = 12
_MAX_LINES = 8
_MAX_LABELS = 10


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""

    __module__ = "envherd"
    # Those that it tells of, innermost first, if they lie in an `ExternalEnv`'s process.
    remote_frames: Sequence[Frame] = ()


class RemoteExit(RemoteError, SystemExit):
    """`sys.exit` in a worker. Left uncaught it prints its report and fails, where SystemExit is silent."""

    __module__ = "envherd"

    def __init__(self, message: str, report: str) -> None:
        super().__init__(message)
        self.code = report

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteExit, (self.args[0], self.code), vars(self)


def who(failure: Failure) -> str:
    pid = f"pid {failure.pid}" if failure.pid else ""
    details = ", ".join(filter(None, (failure.place.subject or failure.label, pid)))
    return f"worker {failure.worker} ({details})" if details else f"worker {failure.worker}"


def _option(failure: Failure) -> str:
    return "start_timeout" if failure.building else "timeout"


def what(failure: Failure) -> str:
    """What happened ("was killed by SIGSEGV"); for an exception, its type and text."""
    if raised := failure.raised:
        return f"{raised.types[0]}: {raised.text}" if raised.text else raised.types[0]
    if failure.kind is Kind.TIMED_OUT:
        return f"was killed after {_option(failure)}={failure.limit:g} seconds without an answer"
    if failure.kind is Kind.SLOW:
        return f"has not answered for {failure.warn_after:g} seconds"
    if failure.kind is Kind.CLOSING:
        return f"has not ended after {failure.warn_after:g} seconds"
    return failure.death.problem if failure.death.code is None else system.describe_exit(failure.death.code)[0]


def _advice(failure: Failure) -> str:
    death = failure.death
    option = _option(failure)
    if failure.kind is Kind.TIMED_OUT:
        return f"If it is only slow, raise {option}=."
    if failure.kind is Kind.SLOW:
        end = f"It is killed at {option}={failure.limit:g}." if failure.limit else "To have it killed, pass timeout=."
        return f"Still waiting. {end} warn_after= sets when this is said."
    if failure.kind is Kind.CLOSING:
        return (
            f"Still waiting, so that what it writes is not lost. It is cut at {failure.limit:g} seconds, or by Ctrl-C."
        )
    cause = death.cause if death.code is None else system.describe_exit(death.code)[1]
    if death.out_of_memory:
        cause = "The kernel killed it because memory ran out. `stats()` shows each worker's memory as it grows."
    return f"It ran on Ray node {death.node}. {cause}" if death.node else cause


def headline(failure: Failure) -> str:
    return f"{who(failure)} {'raised ' if failure.raised else ''}{what(failure)} during {failure.place.stage}"


def read_alike(one: Failure, other: Failure) -> bool:
    """Whether the headlines of two failures differ in nothing but their numbers, so that one can stand for both."""
    return len({re.sub(r"0x[0-9a-f]+|\d+", "", f"{what(each)} {each.place.stage}") for each in (one, other)}) == 1


def _is_snapshots_start(frame: Frame) -> bool:
    return is_ours(frame.file) and frame.function == "_become_reaper"


def evidence(failure: Failure, max_frames: int = _MAX_FRAMES) -> list[str]:
    """Indented lines that say where the worker was, and what it last printed."""
    lines = []
    dump = failure.death.dump
    stack = failure.raised.frames if failure.raised else frames_of(dump.stack)
    # Below the worker's own first frame, a snapshot has those of the program that it was forked from.
    stack = list(itertools.takewhile(lambda frame: not _is_snapshots_start(frame), stack))
    theirs = [frame for frame in stack if not is_ours(frame.file) and not frame.file.startswith("<frozen")]
    if theirs:
        lines.append("  It was in:")
        lines += (f'    File "{file}", line {line}, in {name}' for file, line, name in theirs[:max_frames])
    if output := dump.output.strip().splitlines()[-_MAX_LINES:]:
        lines += ["  Its last output:", *(f"    {line[:300]}" for line in output)]
    return lines


def describe(failure: Failure, others: Sequence[Failure] = ()) -> str:
    """The report in full. `others` are the other workers' failures at the same time."""
    if failure.raised is not None:
        return f"{headline(failure)}{_remarks(failure, others)}{_note(failure)}\n{failure.raised.traceback}"
    stopped = ["  It is suspended, by SIGSTOP or a debugger."] if failure.death.dump.stopped else []
    advice = [f"  {text.strip()}" for text in (_advice(failure), failure.note) if text]
    return "\n".join([headline(failure), *stopped, *evidence(failure), *advice]) + _remarks(failure, others)


def _note(failure: Failure) -> str:
    return f"\n  {failure.note}" if failure.note else ""


def _remarks(failure: Failure, others: Sequence[Failure]) -> str:
    alike = [failure, *(other for other in others if read_alike(failure, other))]
    unlike = [other for other in others if not read_alike(failure, other)]
    remarks = ""
    if len(alike) > 1:
        remarks = f"\n  The same happened to {len(alike)} workers in all: {spans(each.worker for each in alike)}."
    while unlike:
        same = [other for other in unlike if read_alike(unlike[0], other)]
        more = f", as did {len(same) - 1} more" if len(same) > 1 else ""
        remarks += f"\n  Also, {headline(same[0])}{more}."
        unlike = [other for other in unlike if not read_alike(same[0], other)]
    return remarks


def as_error(failure: Failure, others: Sequence[Failure] = (), remark: str = "") -> BaseException:
    """The exception for the caller. `failure_of` leads back from it."""
    remark = f"\n  {remark}" if remark else ""
    error: BaseException | None
    if failure.raised is None:
        error = (WorkerCrashed if failure.kind is Kind.CRASHED else WorkerTimeout)(describe(failure, others) + remark)
        vars(error)["_failure"] = failure
        return error
    where = f"Raised in {who(failure)} during {failure.place.stage}.{_remarks(failure, others)}{_note(failure)}{remark}"
    error = failure.raised.load()
    if isinstance(error, SystemExit) and error.__traceback__ is None:
        error = RemoteExit(f"{what(failure)}\n{where}", f"{failure.raised.traceback}\n{where}")
    elif error is None:
        error = RemoteError(f"{what(failure)}\n{where}")
    else:
        add_note(error, where)
    if error.__traceback__ is not None:  # it was raised in this process
        return error
    cause = RemoteTraceback(f"{where}\n{failure.raised.traceback}")
    vars(cause)["_failure"] = failure
    BaseException.__setattr__(error, "__cause__", cause)
    return error


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which Python 3.10 lacks, and which a frozen exception refuses."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def carried(labels: Sequence[str]) -> str:
    """For a start that has failed."""
    more = f" and {len(labels) - _MAX_LABELS:,} more" if len(labels) > _MAX_LABELS else ""
    return (
        f"These settings were carried from your program: {', '.join(labels[:_MAX_LABELS])}{more}. "
        'To rule them out, pass inherit="none".'
    )


def failure_of(error: BaseException) -> Failure | None:
    """The failure that `as_error` made an exception of."""
    holder = error.__cause__ if isinstance(error.__cause__, RemoteTraceback) else error
    return vars(holder).get("_failure")


def spans(numbers: Iterable[int]) -> str:
    """Numbers as ranges: "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def frames_of(dump: str) -> list[Frame]:
    """The frames in a `faulthandler` dump, innermost first."""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", dump, flags=re.MULTILINE)
    # The thread that crashed, if it runs Python; otherwise the main thread, which is listed last.
    crashed = [text for text in threads if text.startswith("Current") and "Fatal" in dump and _FRAME.search(text)]
    chosen = crashed or [text for text in threads if _FRAME.search(text)] or [""]
    return [Frame(_unescaped(file), line, name) for file, line, name in _FRAME.findall(chosen[-1])]


def _unescaped(file: str) -> str:
    """`faulthandler` writes only ASCII."""
    return re.sub(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}", lambda code: chr(int(code[0][2:], 16)), file)


def stack_lines(dump: str) -> list[str]:
    """The user's frames in a `faulthandler` dump, as in a report."""
    return evidence(Failure(Kind.SLOW, 0, None, "", Place(""), False, death=Death(dump=StackDump(dump))))[1:]
