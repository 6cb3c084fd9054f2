"""What the adapters of PettingZoo's two kinds of env have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium

from envherd._env.kinds import refusal
from envherd._program import walk
from envherd._vector.worker.layers import Adapter, layers


def one_space(user: str, kind: str, by_agent: Mapping[Any, gymnasium.Space[Any]]) -> gymnasium.Space[Any]:
    """The "observation" or "action" space that all agents have. `user` is the class that needs them to be equal."""
    (first, space), *others = by_agent.items()
    for other, another in others:
        if another != space:
            padding = "pad_action_space_v0" if kind == "action" else "pad_observations_v0"
            raise ValueError(
                f"{user} needs one {kind} space for all agents, but {first!r} has {space} and {other!r} has {another}. "
                f"Wrap the env so that they are equal, as SuperSuit's {padding} does."
            )
    return space


def require_kind(env: Any, kind: str, wanted: str, needs: str) -> None:
    """Refuse an env that is not of PettingZoo's class `kind`, or that does not list its agents.

    `wanted` begins the first error, as in "TurnBased takes". `needs` says in the second why the list is needed.
    """
    import pettingzoo

    if not isinstance(env, getattr(pettingzoo, kind)):
        raise refusal(f"{wanted} a pettingzoo.{kind}", env)
    if not len(getattr(env, "possible_agents", ())):
        raise TypeError(f"{env} has no `possible_agents`. {needs} to be listed there.")


def owner_of(env: Any, name: str) -> Any:
    """The outermost wrapper, or the env itself, that has an attribute."""
    for layer in layers(env):
        if name in walk.namespace(layer) or hasattr(type(layer), name):
            return layer
    return env.unwrapped if hasattr(env.unwrapped, name) else env


class GymnasiumLayer(Adapter, gymnasium.Env[dict[Any, Any], Any]):
    """Passes on to `env` all but resets and steps."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env.unwrapped, "render_mode", None)

    def render(self) -> Any:
        """The frame of the env inside."""
        return self.env.render()

    def close(self) -> None:
        """Close the env inside."""
        self.env.close()

    # Through these, a vector env's `call`, `get_attr` and `set_attr` reach the env inside and its wrappers.

    def _owner(self, name: str) -> Any:
        if not hasattr(self, name) and hasattr(inner := owner_of(self.env, name), name):
            return inner
        return self

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._owner(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        is_set = force or self.has_wrapper_attr(name)
        if is_set:
            setattr(self._owner(name), name, value)
        return is_set
