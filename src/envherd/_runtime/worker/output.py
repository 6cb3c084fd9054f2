"""Carries what workers print and warn to the caller. Both ends of each are here."""

from __future__ import annotations

import codecs
import contextlib
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from envherd._program import program_thread
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.exceptions import is_ours
from envherd._runtime.system.interface import LOG, STDERR, STDOUT
from envherd._runtime.worker import imports, logs
from envherd._runtime.worker.inherit.inspection import LeftBehindWarning

# Compiled as `filterwarnings` does, so that a fork server's workers find it in the cache of `re`.
_FORK_WITH_THREADS = re.compile("This process .* is multi-threaded", re.IGNORECASE)
_importing: list[object] = []


class SharedStateWarning(RuntimeWarning):
    """Envs in one process share something that has changed. It is shown once, however many workers find it."""


def _lines(descriptor: int) -> TextIO:
    """A stream that writes whole lines, so that workers do not interleave."""
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)


def forward(send_warning: Callable[[bytes], bool]) -> None:
    """In a worker: send output and warnings to the caller, whose own filters then decide.

    `send_warning` returns False if it cannot send just now, and the warning is printed instead.
    """
    sys.stdout = _lines(1)
    sys.stderr = _lines(2)
    warnings.resetwarnings()
    warnings.simplefilter("default")
    warnings.simplefilter("ignore", ResourceWarning)  # they come from finalizers, at any moment
    # Python warns of a fork beside the thread that writes stacks, which holds no lock and so does no harm.
    warnings.filterwarnings("ignore", _FORK_WITH_THREADS.pattern, DeprecationWarning)
    send_warnings_to(send_warning)


def send_warnings_to(send_warning: Callable[[bytes], bool]) -> None:
    """It is given what `rewarn` takes."""

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = frame.f_globals.get("__name__") if frame else None
        kinds = []  # the category, then its bases in case the caller cannot load it
        for kind in category.__mro__[:-3]:
            with contextlib.suppress(pickle.PicklingError):
                kinds.append(pickling.dumps(kind))
        if not send_warning(pickle.dumps((str(message), kinds, filename, lineno, module))):
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))

    warnings.showwarning = show


class _ByName(type):
    """A warning's category, known by name so that its module need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return not _importing and any(_name(base) == cls.__name__ for base in other.__mro__)


def _name(category: Any) -> str:
    return f"{category.__module__}.{category.__qualname__}"


def error_filters() -> list[tuple[Any, ...]]:
    """In the caller: its filters, as far as the last that turns a warning into an error."""
    # With `-X context_aware_warnings`, the default of free-threaded 3.14, `catch_warnings` has filters of its own.
    in_force = program_thread.call(getattr(warnings, "_get_filters", lambda: warnings.filters))
    filters = [(action, text, _name(category), *rest) for action, text, category, *rest in in_force]
    return filters[: max((at + 1 for at, each in enumerate(filters) if each[0] == "error"), default=0)]


def raise_on(filters: list[tuple[Any, ...]]) -> None:
    """In a worker: raise where the caller's filters would. Imports are spared, for the caller's came before them."""

    @contextlib.contextmanager
    def spared(module: object) -> Iterator[None]:
        _importing.append(module)
        try:
            yield
        finally:
            _importing.pop()

    for action, text, name, module, line in reversed(filters):
        category: Any = _ByName(name, (Warning,), {})
        text, module = (each if isinstance(each, str) else getattr(each, "pattern", "") for each in (text, module))
        warnings.filterwarnings("error" if action == "error" else "default", text, category, module, line)
    warnings.simplefilter("ignore", ResourceWarning)
    imports.listeners.append(spared)


def rewarn(payload: bytes | bytearray, seen: dict[Any, Any], said: set[str]) -> None:
    """In the caller: issue a worker's warning. `seen` keeps 64 workers from repeating one 64 times."""
    text, kinds, filename, lineno, module = pickle.loads(payload)
    message: Warning = UserWarning(text)
    for kind in kinds:
        with contextlib.suppress(Exception):
            message = pickle.loads(kind)(text)
            break
    if isinstance(message, SharedStateWarning | LeftBehindWarning):
        # The warnings module empties `seen` when a filter changes, and passes it over for the filter "always".
        if text in said:
            return
        said.add(text)
    warnings.warn_explicit(message, type(message), filename, lineno, module or filename, seen)


def warn(text: str) -> None:
    """In the caller: issue a RuntimeWarning from the user's line that called envherd."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
        level = level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)


class Relay:
    """In the caller: writes workers' output to whatever `sys.stdout` and `sys.stderr` are at the time."""

    def __init__(self) -> None:
        self._decoders: dict[tuple[int, int], codecs.IncrementalDecoder] = {}
        self._unfinished: dict[int, bytes] = {}

    def __call__(self, source: int, stream: int, data: bytes) -> None:
        """Pass on a piece of one process's stream. An empty piece is its end."""
        if stream == LOG:
            *lines, rest = (self._unfinished.pop(source, b"") + data).split(b"\n")
            if data and rest:
                self._unfinished[source] = rest
            for line in lines:
                with contextlib.suppress(Exception):  # a broken handler must not end the relay
                    logs.deliver(line)
            return
        decoder = self._decoders.pop((source, stream), None) or codecs.getincrementaldecoder("utf-8")("replace")
        if data:
            self._decoders[source, stream] = decoder
        console = {STDOUT: sys.stdout, STDERR: sys.stderr}[stream]
        text = decoder.decode(data, final=not data)
        with contextlib.suppress(Exception):  # the console may be closed, or None under pythonw
            if text:
                try:
                    console.write(text)
                except UnicodeEncodeError:
                    console.write(text.encode("ascii", "backslashreplace").decode())
                console.flush()
