"""The keyword options that every front end takes, and the checks on users' numbers."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypedDict

EnvVars = Mapping[str, object] | Callable[[int], Mapping[str, object]]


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
    backend: Literal["local", "ray"]
    ray_options: Mapping[str, Any] | None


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
    backend: Literal["local", "ray"] = "local"
    ray_options: Mapping[str, Any] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], **defaults: Any) -> Options:
        """Check a front end's `**options`; `defaults` are that front end's own."""
        check_names("keyword argument", given, OptionArgs.__annotations__)
        return cls(**{**defaults, **given})

    def __post_init__(self) -> None:
        for name in ("start_timeout", "timeout", "warn_after", "restart_window"):
            check_seconds(name, getattr(self, name))
        check_count("max_restarts", self.max_restarts, least=0)
        check_count("threads_per_worker", self.threads_per_worker)
        if self.initializer is not None and not callable(self.initializer):
            raise TypeError(f"initializer must be a function of no arguments, got {self.initializer!r}")
        if not (self.env_vars is None or callable(self.env_vars) or isinstance(self.env_vars, Mapping)):
            raise TypeError(f"env_vars must be a mapping or a function of the worker index, got {self.env_vars!r}")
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


def check_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or say why it is no count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_seconds(name: str, value: object) -> None:
    """Raise unless `value` is a positive number or None."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None, got {value}")
