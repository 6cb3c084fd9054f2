"""How one library's envs are taken, and how settings are made in them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from envherd._env.kinds import require_gymnasium
from envherd._vector.buffers.layout import Adapt, Setters


class Flavour(NamedTuple):
    """One library's way with envs.

    Attributes:
        name: is stored in states and records.
        call: calls an env's method, given the env, the name and the `(args, kwargs)`.
    """

    name: str
    adapt: Adapt
    setters: Setters
    call: Callable[[Any, str, Any], Any]


def call(env: gymnasium.Env[Any, Any], name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments[0], **arguments[1]) if callable(found) else found


def configure(env: gymnasium.Env[Any, Any], name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return env.get_wrapper_attr(name)(*arguments[0], **arguments[1])


def set_attr(env: gymnasium.Env[Any, Any], name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


GYMNASIUM = Flavour("gymnasium", require_gymnasium, {"set_attr": set_attr, "configure": configure}, call)
