"""The keyword options that every front end takes, and the checks on users' numbers."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypedDict

EnvVars = Mapping[str, object] | Callable[[int], Mapping[str, object]]

# Well above real use, and low enough that a count with too many zeros is refused before it fills the memory.
MAX_ENVS = 100_000
MAX_WORKERS = 100_000
MAX_THREADS = 4096
MAX_EPISODES = 10_000_000
MAX_STEPS = 10_000_000
MAX_LAG = 64
_ENDLESS = 1e9  # seconds
_NEED_A_PROCESS = (
    *("start_timeout", "timeout", "warn_after", "max_restarts", "restart_window", "threads_per_worker"),
    *("env_vars", "inherit", "backend", "on_restart", "max_worker_memory", "record"),
)


class OptionArgs(TypedDict, total=False):
    """`Options` as the type of a front end's `**options`."""

    start_timeout: float | None
    timeout: float | None
    warn_after: float | None
    max_restarts: int
    restart_window: float | None
    threads_per_worker: int
    initializer: Callable[[], object] | None
    env_vars: EnvVars | None
    inherit: Literal["auto", "none", "all"]
    per_process: Iterable[str]
    backend: Literal["local", "ray"]
    ray_options: Mapping[str, Any] | None
    on_restart: Callable[[Any], object] | None


class PoolArgs(OptionArgs, total=False):
    max_worker_memory: int | None


class EvaluatorArgs(PoolArgs, total=False):
    record: str | os.PathLike[str] | None


class VectorArgs(EvaluatorArgs, total=False):
    recover: Literal["truncate", "replay"]
    keep: Iterable[str]


@dataclasses.dataclass(frozen=True)
class Options:
    """The options, checked. docs/reference.md says what each means."""

    start_timeout: float | None = 300
    timeout: float | None = None
    warn_after: float | None = 30
    max_restarts: int = 0
    restart_window: float | None = None
    threads_per_worker: int = 1
    initializer: Callable[[], object] | None = None
    initargs: tuple[Any, ...] = ()
    env_vars: EnvVars | None = None
    inherit: Literal["auto", "none", "all"] = "auto"
    per_process: tuple[str, ...] = ()
    backend: Literal["local", "ray"] = "local"
    ray_options: Mapping[str, Any] | None = None
    on_restart: Callable[[Any], object] | None = None
    max_worker_memory: int | None = None
    record: str | os.PathLike[str] | None = None
    recover: Literal["truncate", "replay"] = "truncate"
    keep: tuple[str, ...] = ()
    in_process: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], accepted: type = OptionArgs, **defaults: Any) -> Options:
        """Check a front end's `**options`, whose type is `accepted`. `defaults` are that front end's own."""
        check_names("keyword argument", given, accepted.__annotations__)
        return cls(**{**defaults, **given})

    def without_processes(self) -> Options:
        """For `num_workers=0`. Raises if an option that needs a process has been changed from its default."""
        for name in (each for each in _NEED_A_PROCESS if getattr(self, each) not in (getattr(Options, each), None)):
            raise ValueError(f"{name}={getattr(self, name)!r} needs worker processes: leave it out with num_workers=0")
        return dataclasses.replace(self, in_process=True, start_timeout=None, warn_after=None)

    def __post_init__(self) -> None:
        for name in ("start_timeout", "timeout", "warn_after", "restart_window"):
            object.__setattr__(self, name, check_seconds(name, getattr(self, name)))
        check_count("max_restarts", self.max_restarts, least=0)
        check_count("threads_per_worker", self.threads_per_worker, most=MAX_THREADS)
        if self.initializer is not None and not callable(self.initializer):
            raise TypeError(f"initializer must be a function of no arguments, got {self.initializer!r}")
        if not (self.env_vars is None or callable(self.env_vars) or isinstance(self.env_vars, Mapping)):
            raise TypeError(f"env_vars must be a mapping or a function of the worker index, got {self.env_vars!r}")
        if self.on_restart is not None and not callable(self.on_restart):
            raise TypeError(f"on_restart must be a function that takes the restart, got {self.on_restart!r}")
        if self.max_worker_memory is not None:
            whole = isinstance(self.max_worker_memory, float) and self.max_worker_memory % 1 == 0  # as in 2e9
            check_count(
                "max_worker_memory, in bytes,",
                int(self.max_worker_memory) if whole else self.max_worker_memory,
                least=1 << 20,
            )
        if self.recover not in ("truncate", "replay"):
            raise ValueError(f"recover must be 'truncate' or 'replay', got {self.recover!r}")
        object.__setattr__(self, "per_process", check_texts("per_process", self.per_process))
        object.__setattr__(self, "keep", check_texts("keep", self.keep))
        if not all(part.isidentifier() for name in self.keep for part in name.split(".")):
            raise ValueError(f"keep must be a list of attribute names, such as ['level'], got {list(self.keep)}")
        if self.record is not None:
            if not isinstance(self.record, str | os.PathLike):
                raise TypeError(f"record must be the path of a folder, got {self.record!r}")
            object.__setattr__(self, "record", os.path.abspath(self.record))
            os.makedirs(self.record, mode=0o700, exist_ok=True)
        if self.inherit not in ("auto", "none", "all"):
            raise ValueError(f"inherit must be 'auto', 'none' or 'all', got {self.inherit!r}")
        if self.backend not in ("local", "ray"):
            raise ValueError(f"backend must be 'local' or 'ray', got {self.backend!r}")
        if self.ray_options is not None and self.backend != "ray":
            raise ValueError("ray_options has no effect on this machine's own workers: pass backend='ray' too")

    def variables_for(self, index: int) -> dict[str, str]:
        """What `env_vars` gives one worker, as text."""
        given = self.env_vars(index) if callable(self.env_vars) else self.env_vars or {}
        if not isinstance(given, Mapping):
            raise TypeError(f"env_vars({index}) must return a mapping, got {given!r}")
        for name, value in given.items():
            if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
                raise ValueError(f"env_vars cannot set {name!r} to {value!r}: not a valid variable")
            if not isinstance(value, str | numbers.Real | os.PathLike):
                raise TypeError(f"env_vars[{name!r}] must be text, a number or a path, got {value!r}")
        return {name: str(value) for name, value in given.items()}


def check_names(what: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    """Raise unless each name in `given` is known."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise TypeError(f"unexpected {what} {name!r}. {hint}")


def check_texts(name: str, value: object) -> tuple[str, ...]:
    """Return a list of names without repeats. None stands for an empty one."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of names: write {name}=[{value!r}]")
    texts: list[Any] = list(value) if isinstance(value, Iterable) else [] if value is None else [value]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    return tuple(dict.fromkeys(texts))


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, or say why it is no count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {int(value):,}")
    return int(value)


def check_seconds(name: str, value: object) -> float | None:
    """Return a positive time limit, or None for none at all, which is what infinity means too."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, got {value!r}")
    if value != value or value <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None, got {value}")
    return float(value) if value < _ENDLESS else None


def check_wait(timeout: float | None) -> float | None:
    """Like `check_seconds`, for one call's `timeout`, which may be 0 or have passed already."""
    return 0.0 if isinstance(timeout, numbers.Real) and timeout <= 0 else check_seconds("timeout", timeout)


def has_entries(value: Any) -> bool:
    """Whether an argument is a list of values, in any form. Text and bytes can be iterated too, but are one value."""
    try:
        iter(value)
    except TypeError:  # also for an array or a tensor of no dimensions
        return False
    return not isinstance(value, str | bytes | bytearray)


def at_most(name: str, items: Iterable[Any], most: int) -> list[Any]:
    """`list(items)`, which also ends for an endless iterator."""
    found = list(itertools.islice(items, most + 1))
    if len(found) > most:
        raise ValueError(f"{name} must have at most {most:,} entries, and has more")
    return found
