"""One group's policy: its weights, its generators, and the checks on what it returns."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from envherd._actors.codec import decode
from envherd._runtime.diagnostics.messages import spans
from envherd._vector.buffers.leaves import leaves
from envherd._vector.buffers.step_buffer import Array


def _as_array(value: Any) -> Array:
    if type(value) is ndarray:
        return value
    return value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)


def structure(weights: Any, path: str = "weights") -> Iterator[tuple[str, Any]]:
    """Each leaf of some weights, with its shape if it has one."""
    if isinstance(weights, Mapping | list | tuple):
        for key, part in weights.items() if isinstance(weights, Mapping) else enumerate(weights):
            yield from structure(part, f"{path}[{key!r}]")
    else:
        yield path, tuple(getattr(weights, "shape", ()))


class Policy:
    """`failed` says that the last exception came from here, and not from an env."""

    def __init__(
        self, policy_fn: Callable[[Any], Any], group: int, envs: range, action_space: spaces.Space[Any]
    ) -> None:
        self._policy_fn, self._envs = policy_fn, envs
        self._name = f"the policy of group {group} (env{'s' * (len(envs) > 1)} {spans(envs)})"
        self._space, self._leaves = action_space, leaves(action_space)
        self._shapes = [(len(envs), *(leaf.space.shape or ())) for leaf in self._leaves]
        self._extras: dict[str, tuple[int, ...]] | None = None
        self._version = -1
        self.failed = False

    @contextlib.contextmanager
    def named(self) -> Iterator[None]:
        """Around a rollout: says in an exception whose policy raised it."""
        try:
            yield
        except Exception as error:
            if self.failed:
                vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"This came from {self._name}."]
            raise

    def load(self, version: int, read: Callable[[], bytearray]) -> None:
        if version != self._version:
            self.failed = True
            self._act = self._policy_fn(decode(read())[0])
            if not callable(self._act):
                raise TypeError(f"policy_fn must return a function from observations to actions, got {self._act!r}")
            self._version, self._reset, self.failed = version, getattr(self._act, "reset", None), False

    def reset(self, done: Array) -> None:
        if self._reset is not None:
            self.failed = True
            self._reset(done)
            self.failed = False

    def act(self, observations: Any) -> tuple[list[Array], dict[str, Array]]:
        """The actions, as an array for each leaf of their space, and the extras."""
        self.failed = True
        output, extras = self._act(observations), {}
        if (
            type(output) is tuple
            and len(output) == 2
            and isinstance(output[1], Mapping)
            and not self._is_action(output)
        ):
            output, extras = output[0], {name: _as_array(value) for name, value in output[1].items()}
        try:
            actions = [_as_array(functools.reduce(operator.getitem, leaf.path, output)) for leaf in self._leaves]
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(
                f"{self._name} returned {repr(output)[:100]}, which does not fit {self._space}: {error!r}"
            ) from None
        for leaf, array, shape in zip(self._leaves, actions, self._shapes, strict=True):
            if array.shape != shape or array.dtype.kind not in "biuf":
                hint = " Does it lack a `return`?" * (output is None)
                raise ValueError(
                    f"{self._name} returned actions{''.join(f'[{key!r}]' for key in leaf.path)} "
                    f"of shape {array.shape} and "
                    f"dtype {array.dtype}. They must be numbers of shape {shape}: a row for each env.{hint}"
                )
        shapes = {name: array.shape for name, array in extras.items()}
        if shapes != self._extras:
            self._check_extras(shapes)
        self.failed = False
        return actions, extras

    def _is_action(self, pair: tuple[Any, Any]) -> bool:
        """Whether a pair that ends in a dict is an action of such a Tuple space, and not actions with extras."""
        last = self._space[1] if isinstance(self._space, spaces.Tuple) and len(self._space) == 2 else None
        return isinstance(last, spaces.Dict) and set(last.spaces) == set(pair[1])

    def _check_extras(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if self._extras is not None:
            raise ValueError(
                f"{self._name} changed its extras from {self._extras} to {shapes}. They must stay the same."
            )
        for name, shape in shapes.items():
            if shape[:1] != (len(self._envs),):
                raise ValueError(
                    f"{self._name} returned the extra {name!r} of shape {shape}. It needs a row for each env."
                )
        self._extras = shapes
