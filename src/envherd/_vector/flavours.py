"""How one library's envs are taken, and how settings are made in them."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium

from envherd._vector.buffers.layout import Adapt, Setters
from envherd._vector.worker.building import require_gymnasium


class Flavour(NamedTuple):
    """`name` is stored in states and records."""

    name: str
    adapt: Adapt
    setters: Setters


def call(env: gymnasium.Env[Any, Any], name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments[0], **arguments[1]) if callable(found) else found


def configure(env: gymnasium.Env[Any, Any], name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return env.get_wrapper_attr(name)(*arguments[0], **arguments[1])


def set_attr(env: gymnasium.Env[Any, Any], name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


GYMNASIUM = Flavour("gymnasium", require_gymnasium, {"set_attr": set_attr, "configure": configure})
