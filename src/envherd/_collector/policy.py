"""One group's policy: its weights, its kept attributes, and the checks on what it returns."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from envherd._actors.codec import decode
from envherd._collector import memory
from envherd._collector.plan import Group, Plan, PolicyState
from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.serialization.arrays import as_numpy
from envherd._runtime.worker.randomness.generators import (
    GeneratorState,
    ProgramGenerators,
    global_states,
    set_global_states,
)
from envherd._vector.buffers.leaves import Leaf, is_array, leaves
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.replay import kept

# Gives the encoded weights, in memory that the policy may keep.
ReadWeights = Callable[[], Any]


def _as_array(value: Any) -> Array:
    if type(value) is ndarray and value.dtype.isbuiltin == 1:
        return value
    return np.asarray(as_numpy(value))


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
        self, policy_fn: Callable[[Any], Any], group: Group, plan: Plan, memories: dict[int, Any] | None = None
    ) -> None:
        """The policies of one process share `memories`. By group, it has the object whose `reset` is called."""
        self._index = group.index
        self._memories = {} if memories is None else memories
        self._policy_fn = policy_fn
        self._plan = plan
        self._count = len(group.envs)
        self._name = f"the policy of group {group.index} (env{'s' * (self._count > 1)} {spans(group.envs)})"
        self._leaves = leaves(plan.acted)
        # For each leaf, the shape of its actions; None if they are no arrays.
        self._shapes = [
            (self._count, *(leaf.space.shape or ())) if is_array(leaf.space) else None for leaf in self._leaves
        ]
        self._extras: dict[str, tuple[int, ...]] | None = None
        # The state of the group's policy in an earlier process, until this one has taken it on.
        self._predecessor = group.state.policy
        self._version = -1
        self._made_with: dict[str, Any] = {}
        # What it has been seen to change outside `keep`, and the fingerprints from the start of a watched batch.
        self._unkept: dict[str, None] = {}
        self._before: dict[str, object] | None = None
        self._has_acted = False
        self.failed = False

    def name_in(self, error: Exception) -> None:
        """Say in an exception from a rollout whose policy raised it, if this one did."""
        if self.failed:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"This came from {self._name}."]

    # Making `act`

    def load(self, version: int, read: ReadWeights) -> None:
        """Have `act` be that of a version of the weights. The process must have the group's generators."""
        self.failed = True
        if self._predecessor is not None:
            self._take_over(self._predecessor, version, read)
            self._predecessor = None
        if version != self._version:
            self._made_with = global_states()
            if self._version < 0:
                self._make(read)
            else:
                self._remake(read)
            self._version = version
        # Unless it may have to be restored, all that matters is where its memory is, and one batch shows that.
        if self._plan.restorable or (self._reset is not None and not self._has_acted):
            self._before = memory.fingerprints(self._unkept_values())
        self.failed = False

    def _make(self, read: ReadWeights) -> None:
        self._weights = decode(read())[0]
        self._act = self._policy_fn(self._weights)
        if not callable(self._act):
            raise TypeError(f"policy_fn must return a function from observations to actions, got {self._act!r}")
        self._reset = getattr(self._act, "reset", None)
        self._claim_memory()

    def _claim_memory(self) -> None:
        """An `act` is not told which group it is called for, so one memory cannot serve two."""
        if self._reset is None:
            return
        # An `act` may be a new object that only passes calls on, so its `reset` shows where the memory is.
        owner = self._reset.__self__ if isinstance(self._reset, MethodType) else self._reset
        if any(other is owner for index, other in self._memories.items() if index != self._index):
            raise ValueError(
                "policy_fn gave several groups one `act` with a `reset`, so their envs' memories would be mixed. "
                "Pass groups=1, or have policy_fn return a new `act` each time and name its memory in keep=."
            )
        self._memories[self._index] = owner

    def _remake(self, read: ReadWeights) -> None:
        """Make the `act` of newer weights. A kept attribute moves to any new object that takes its object's place."""
        owners = {path: kept.parent(self._holder, path) for path in self._plan.keep}
        values = kept.pickled(self._kept_values(), {"act": self._holder})
        earlier = self._holder, self._weights
        self._make(read)
        if self._reset is not None and self._holder is not earlier[0]:
            self._check_nothing_is_lost(*earlier)
        for path, value in kept.unpickled(values, {"act": self._holder}).items():
            if kept.parent(self._holder, path) is not owners[path]:
                kept.write(self._holder, path, value)

    def _check_nothing_is_lost(self, earlier_holder: Any, earlier_weights: Any) -> None:
        """Its episodes go on, so a new `act` with a `reset` needs all that the earlier one remembered."""
        if not self._unkept:
            return
        before = memory.unkept_values(earlier_holder, self._plan.keep, earlier_weights)
        now = self._unkept_values()
        if lost := [path for path in self._unkept if path in before and now.get(path) is not before[path]]:
            raise ValueError(
                f"policy_fn made a new `act` for the new weights, so {self._name} would lose its memory in the middle "
                f"of episodes: {memory.advice(lost)}, or have policy_fn return the same object each time."
            )

    def _take_over(self, state: PolicyState, version: int, read: ReadWeights) -> None:
        """Make the `act` that the group had, in a call of `policy_fn` which an unbroken run does not make.

        So the call draws what the first one drew, and leaves the generators as they are. If the weights are newer,
        `policy_fn` is then called as usual, and finds the kept values wherever the unbroken run would have them.
        """
        if state.version != version and not state.kept:
            return
        generators = GeneratorState()
        try:
            set_global_states(state.generators)
            self._make(read)
        finally:
            generators.load()
        for path, value in kept.unpickled(state.kept, {"act": self._holder}).items():
            kept.write(self._holder, path, value)
        self._version = state.version
        self._made_with = state.generators

    def has_reset(self, read: ReadWeights) -> bool:
        """Finds out by a call of `policy_fn` that leaves the generators as they are."""
        generators = ProgramGenerators()
        try:
            return hasattr(self._policy_fn(decode(read())[0]), "reset")
        finally:
            generators.load()

    # Its memory

    @property
    def _holder(self) -> Any:
        """What has the attributes of `act`."""
        return self._act.__self__ if isinstance(self._act, MethodType) else self._act

    def _kept_values(self) -> dict[str, Any]:
        values = {}
        for path in self._plan.keep:
            with contextlib.suppress(AttributeError):
                values[path] = operator.attrgetter(path)(self._holder)
        return values

    def _unkept_values(self) -> dict[str, Any]:
        return memory.unkept_values(self._holder, self._plan.keep, self._weights)

    def _note_changes(self) -> None:
        """At the end of a batch."""
        if (before := self._before) is not None:
            now = memory.fingerprints(self._unkept_values())
            self._unkept.update({path: None for path in {**before, **now} if before.get(path) != now.get(path)})
        self._before = None
        self._has_acted = True

    def _check_keep(self) -> None:
        values = self._kept_values()
        if missing := [path for path in self._plan.keep_required if path not in values]:
            raise ValueError(
                f"keep names {', '.join(map(repr, missing))}, which no env or wrapper has after its first reset, and "
                "`act` has not after its first call. Check the spelling."
            )
        for path in values:
            if kept.is_read_only(self._holder, path):
                raise ValueError(f"keep names {path!r}, a property with no setter, so its value could not be put back")

    def state(self) -> PolicyState:
        self.failed = True
        values = kept.pickled(self._kept_values(), {"act": self._holder})
        self._note_changes()
        self.failed = False
        forgets = self._reset is not None and not values
        return PolicyState(self._version, self._made_with, values, forgets, tuple(self._unkept))

    def reset(self, done: Array) -> None:
        if self._reset is not None:
            self.failed = True
            self._reset(done)
            self.failed = False

    # Acting

    def act(self, observations: Any, infos: dict[str, Array] | None) -> tuple[list[Array], dict[str, Array]]:
        """The actions, as an array for each leaf of their space, and the extras."""
        self.failed = True
        output = self._act(observations) if infos is None else self._act(observations, infos)
        extras = {}
        if type(output) is tuple and self._has_extras(output):
            extras = {name: _as_array(value) for name, value in output[1].items()}
            output = output[0]
        actions = [self._actions(output, leaf, shape) for leaf, shape in zip(self._leaves, self._shapes, strict=False)]
        shapes = {name: array.shape for name, array in extras.items()}
        if shapes != self._extras:
            self._check_first_call(shapes)
        self.failed = False
        return actions, extras

    def _has_extras(self, output: tuple[Any, ...]) -> bool:
        """A pair that ends in a dict may also be an action of such a Tuple space."""
        if len(output) != 2 or not isinstance(output[1], Mapping):
            return False
        space = self._plan.acted
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last.spaces) == set(output[1]))

    def _actions(self, output: Any, leaf: Leaf, shape: tuple[int, ...] | None) -> Array:
        try:
            value = functools.reduce(operator.getitem, leaf.path, output)
            array = objects(value) if shape is None else _as_array(value)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(
                f"{self._name} returned {repr(output)[:100]}, which does not fit {self._plan.acted}: {error!r}"
            ) from None
        if array.shape == shape and array.dtype.kind in "biuf":
            return array
        if shape is None and len(array) == self._count and not isinstance(value, str):
            return array
        subscripts = "".join(f"[{key!r}]" for key in leaf.path)
        wanted = f"a list of {self._count}" if shape is None else f"numbers of shape {shape}"
        hint = " Does it lack a `return`?" if output is None else ""
        raise ValueError(
            f"{self._name} returned actions{subscripts} of shape {array.shape} and dtype {array.dtype}. "
            f"They must be {wanted}: a row for each env.{hint}"
        )

    def _check_first_call(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if self._extras is not None:
            raise ValueError(
                f"{self._name} changed its extras from {self._extras} to {shapes}. They must stay the same."
            )
        for name, shape in shapes.items():
            if shape[:1] != (self._count,):
                raise ValueError(
                    f"{self._name} returned the extra {name!r} of shape {shape}. It needs a row for each env."
                )
        self._check_keep()
        self._extras = shapes
