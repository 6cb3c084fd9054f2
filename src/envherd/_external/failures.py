"""Turns what went wrong on the far side into exceptions, in the words that a worker's failure has."""

from __future__ import annotations

import builtins
import contextlib
import functools
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

from envherd._runtime import system
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Death, Failure, Kind
from envherd._runtime.serialization.exceptions import Frame, Place, is_ours
from envherd._runtime.system.interface import StackDump
from envherd._runtime.system.signals import describe_signal
from envherd.errors import RemoteError

T = TypeVar("T")

_MAX_FRAMES = 40
_BOOT_FRAME = 'File "<string>", line 1 in <module>'
_FATAL = re.compile("Fatal Python error|Windows fatal exception")


def exception(described: dict[str, Any], where: str) -> Exception:
    """A built-in exception keeps its type. No other class is looked for, since the far side chooses the name."""
    name = str(described["type"])
    text = str(described["text"])
    kind = vars(builtins).get(name) if described["is_builtin"] else None
    copies = []
    if isinstance(kind, type) and issubclass(kind, Exception):
        for arguments in (described["arguments"], [text]):
            with contextlib.suppress(Exception):
                copies.append(kind(*arguments))
    error = next((copy for copy in copies if str(copy) == text and type(copy) is kind), None)
    if error is None:
        error = RemoteError(f"{name}: {text}\n{where}" if text else f"{name}\n{where}")
    else:
        messages.add_note(error, where)
    error.__cause__ = cause = messages.RemoteTraceback(f"{where}\n{described['traceback']}")
    cause.remote_frames = [Frame(str(file), int(line), str(function)) for file, line, function in described["frames"]]
    return error


def describe_ending(ending: str) -> tuple[str, str]:
    """What happened, and the likely cause, for an exit code or the name of a signal."""
    return system.describe_exit(int(ending)) if re.fullmatch(r"-?\d+", ending) else describe_signal(ending)


def fatal_part(stacks: str) -> str:
    """What `faulthandler` wrote as the server died, without the stacks that it was asked for earlier."""
    found = _FATAL.search(stacks)
    return stacks[found.start() :].replace(_BOOT_FRAME, "") if found else ""


def report(headline: str, stack: str, output: str, advice: str) -> str:
    failure = Failure(Kind.CRASHED, 0, None, "", Place(""), False, death=Death(dump=StackDump(stack, output)))
    return "\n".join([headline, *messages.evidence(failure), *([f"  {advice}"] if advice else [])])


def frames_in(stacks: str) -> list[Frame]:
    """The env's frames in the last of these stacks, innermost first."""
    frames = messages.frames_of(stacks)
    return [frame for frame in frames if not is_ours(frame.file) and not frame.file.startswith("<")][:_MAX_FRAMES]


def within(frames: list[Frame], function: Callable[[], T]) -> T:
    """Call `function` below frames that have the files, lines and names of the far side's.

    Whatever shows this thread's stack then shows where the env is: the report of a hang, `envherd top`, and the
    traceback of Ctrl-C.
    """
    template = (lambda inner: inner()).__code__
    for file, line, name in frames:
        number = int(str(line)) if re.fullmatch(r"[0-9]{1,9}", str(line)) else 1
        code = template.replace(co_filename=file, co_name=name, co_firstlineno=number)
        function = functools.partial(types.FunctionType(code, {}), function)
    return function()
