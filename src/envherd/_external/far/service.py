"""What the owner can ask of the env. It speaks Gymnasium's interface, or that of any `gym`, as the env declares."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

from envherd._external.far.checksums import FarChecksums
from envherd._external.far.generators import generator_states, seed_each, set_generator_states
from envherd._external.far.making import PYTHON, layers_of, make_env, takes
from envherd._external.far.values import with_notes

_ABSENT = object()


def _passes(layers: list[Any], method: str, name: str) -> bool | None:
    """As `takes`, for a method that each wrapper passes its keywords on to."""
    answers = (takes(getattr(layer, method, None), name) for layer in layers)
    return next((answer for answer in answers if answer is not None), None)


def _refuses_seeds(layers: list[Any]) -> bool:
    """Whether its `seed` takes no argument, as procgen's, and its `reset` no seed."""
    try:
        inspect.signature(layers[-1].seed).bind(0)
    except (AttributeError, ValueError):
        return False
    except TypeError:
        return callable(layers[-1].seed) and not _passes(layers, "reset", "seed")
    return False


class FarService:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._env: Any = None
        self._render_mode: str | None = None
        self._render_arguments: dict[str, Any] = {}
        self._draws_each_step = False
        self._checksums = FarChecksums()

    def build(self, recipe: tuple[Any, ...], folder: str | None, seeds: tuple[Any, ...]) -> dict[str, Any]:
        if folder is not None:
            try:
                os.chdir(os.path.expanduser(folder))
            except OSError as error:
                raise type(error)(f"cwd={folder!r} cannot be entered where {PYTHON} runs: {error.strerror}") from None
        sys.path.insert(0, os.getcwd())
        seed_each(*seeds)
        try:
            self._env = env = make_env(*recipe)
        except ModuleNotFoundError as error:
            error.msg = f"{error} in {PYTHON}. Install it there. It was looked for in: {', '.join(sys.path)}"
            error.args = (error.msg,)
            raise
        own_mode = getattr(env, "render_mode", None)
        self._render_mode = own_mode or recipe[-1].get("render_mode")
        if not own_mode and self._render_mode and _passes(layers_of(env), "render", "mode") is not False:
            self._render_arguments = {"mode": self._render_mode}
            self._draws_each_step = self._render_mode == "human"  # as Gymnasium's envs do by themselves
        spec = getattr(env, "spec", None)
        facts = ("id", "max_episode_steps", "reward_threshold", "nondeterministic")
        described = {
            "metadata": getattr(env, "metadata", None),
            "render_mode": self._render_mode,
            "reward_space": getattr(self._holder("reward_space"), "reward_space", None),
            "ignores_seeds": _refuses_seeds(layers_of(env)),
            "spec": {name: getattr(spec, name, None) for name in facts},
        }
        return dict(with_notes(described))

    def reset(self, seed: int | None, seeds: tuple[Any, ...] | None, options: Any) -> Any:
        env = self._env
        arguments = {}
        if options is not None:
            if _passes(layers_of(env), "reset", "options") is not False:
                arguments["options"] = options
            elif options:
                raise TypeError(f"the reset of {env} takes no options, got {options!r:.200}")
        if seeds is not None:
            seed_each(*seeds)
            passes = _passes(layers_of(env), "reset", "seed")
            if not passes and callable(getattr(env, "seed", None)):
                if not _refuses_seeds(layers_of(env)):
                    env.seed(seed)
            elif passes is not False:
                arguments["seed"] = seed
        result = env.reset(**arguments)
        if self._draws_each_step:
            self.render()
        return result

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if self._draws_each_step:
            self.render()
        return result

    def render(self) -> Any:
        drawn = self._env.render(**self._render_arguments)
        return None if self._render_mode == "human" else drawn

    def close(self) -> None:
        env, self._env = self._env, None
        if callable(getattr(env, "close", None)):
            env.close()

    # Attributes

    def _holder(self, name: str) -> Any:
        """The outermost layer that has it, or None. A wrapper of `gym` also shows the attributes of those inside."""
        layers = layers_of(self._env)
        owners = (layer for layer in layers if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT)
        showing = (layer for layer in reversed(layers) if hasattr(layer, name))
        owner = next(owners, None)
        return next(showing, None) if owner is None else owner

    def _value(self, name: str) -> Any:
        holder = self._holder(name)
        if holder is None:
            raise AttributeError(f"{self._env} has no attribute {name!r}")
        return getattr(holder, name)

    def has(self, name: str) -> bool:
        return self._holder(name) is not None

    def get(self, name: str) -> list[Any]:
        """The value in a list, or an empty list for a method."""
        value = self._value(name)
        return [] if callable(value) else [value]

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._value(name)(*args, **kwargs)

    def set(self, name: str, value: Any, force: bool) -> bool:
        """A new attribute goes on the env itself, where its own code finds it."""
        holder = self._holder(name)
        if holder is not None or force:
            setattr(layers_of(self._env)[-1] if holder is None else holder, name, value)
        return holder is not None or force

    def _parent(self, path: str) -> Any:
        """What has the last name of a path, or None."""
        names = path.split(".")
        return functools.reduce(lambda found, name: getattr(found, name, None), names[:-1], self._holder(names[0]))

    def read(self, path: str) -> list[Any]:
        """The value in a list, or an empty list."""
        value = getattr(self._parent(path), path.rpartition(".")[2], _ABSENT)
        return [] if value is _ABSENT else [value]

    def write(self, path: str, value: Any) -> None:
        if "." not in path:
            self.set(path, value, force=True)
        elif (parent := self._parent(path)) is None:
            raise ValueError(f"keep names {path!r}, but a new {self._env} has nowhere to put it back yet")
        else:
            setattr(parent, path.rpartition(".")[2], value)

    def is_read_only(self, path: str) -> bool:
        found = inspect.getattr_static(type(self._parent(path)), path.rpartition(".")[2], None)
        return isinstance(found, property) and found.fset is None

    def checksums(self, limit: float) -> dict[str, int | None]:
        return self._checksums.take(layers_of(self._env), limit)

    def generator_states(self) -> dict[str, Any]:
        return generator_states(layers_of(self._env))

    def set_generator_states(self, states: dict[str, Any]) -> None:
        set_generator_states(layers_of(self._env), states)
