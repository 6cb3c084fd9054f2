"""One group's policy: its weights, its kept attributes, and the checks on what it returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from types import MethodType
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from envherd._collector.batch import Choice, map_extras
from envherd._collector.infos import for_policy
from envherd._collector.plan import Group, Plan, PolicyState, Times
from envherd._collector.policy import memory
from envherd._collector.recording import Recording
from envherd._runtime.diagnostics.messages import add_note, spans
from envherd._runtime.serialization.arrays import as_numpy, is_on_device
from envherd._runtime.worker.randomness.generators import (
    GeneratorState,
    ProgramGenerators,
    global_states,
    set_global_states,
)
from envherd._vector.buffers.leaves import Leaf, is_array, leaves, nest
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.replay import kept

# Gives a copy of the weights, which the policy may keep.
ReadWeights = Callable[[], Any]


def _as_array(value: Any) -> Array:
    """A copy, for a policy may write its next output into the same memory."""
    if type(value) is ndarray and value.dtype.isbuiltin == 1:
        return value.copy()
    return np.array(as_numpy(value))


def _is_nested(extra: tuple[Any, ...]) -> bool:
    """Whether a tuple holds several extras, as `(h, c)` does. One such as `(0.1, 0.7)` is a single extra."""
    return all(isinstance(part, Mapping | tuple | list) or getattr(part, "ndim", 0) for part in extra)


def _shape(array: Any) -> list[int]:
    """As a list, because `map_extras` would go into a tuple."""
    return list(array.shape)


class Policy:
    """Makes a group's `act` from each version of the weights, and calls it.

    Attributes:
        failed: the last exception came from here, and not from an env. Each method that runs the user's code sets it
            first, and clears it on success.
    """

    def __init__(
        self, policy_fn: Callable[[Any], Any], group: Group, plan: Plan, memories: dict[int, Any] | None = None
    ) -> None:
        """`memories` is shared by the policies of one process. It maps each group to the owner of its `act.reset`."""
        self._index = group.index
        self._memories = {} if memories is None else memories
        self._policy_fn = policy_fn
        self._plan = plan
        self._name = f"the policy of group {group.index} (env{'s' * (len(group.envs) > 1)} {spans(group.envs)})"
        # Each leaf of the actions, and the shape of one env's; None if they are no arrays.
        self._leaves = [(leaf, leaf.space.shape or () if is_array(leaf.space) else None) for leaf in leaves(plan.acted)]
        self._observes_one_array = is_array(plan.observed)
        self._acts_one_array = is_array(plan.acted)
        # The shapes of the extras: of one row, and as they were seen in a call with each number of rows.
        self._row_shapes: dict[str, Any] | None = None
        self._shapes: dict[int, dict[str, Any]] = {}
        self._seconds = 0.0
        self._calls = 0
        self._rows = 0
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
            add_note(error, f"This came from {self._name}.")

    # Making `act`

    def load(self, version: int, read: ReadWeights) -> None:
        """Have `act` be that of a version of the weights. The process must have the group's generators."""
        self.failed = True
        began = perf_counter()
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
        self._seconds += perf_counter() - began
        # A policy that may have to be restored is watched in every batch. Any other is watched only in its first, which
        # is enough to find the attributes for `_check_nothing_is_lost`.
        if self._plan.restorable or (self._reset is not None and not self._has_acted):
            self._before = memory.fingerprints(self._holder, self._plan.keep, self._weights)
        self.failed = False

    def _make(self, read: ReadWeights) -> None:
        self._weights = read()
        self._act = self._policy_fn(self._weights)
        if not callable(self._act):
            raise TypeError(f"policy_fn must return a function from observations to actions, got {self._act!r}")
        self._reset = getattr(self._act, "reset", None)
        self._claim_memory()

    def _claim_memory(self) -> None:
        """An `act` is not told which group it is called for, so one memory cannot serve two."""
        if self._reset is None:
            return
        if self._plan.first_ready:
            raise ValueError(
                "`act` has a `reset`, but with first_ready=True its rows are other envs in each call. Remove `reset`, "
                "and pass policy_infos=['env_id', 'elapsed_step']. Index the memory by infos['env_id'], and clear it "
                "where infos['elapsed_step'] is 0."
            )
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
        now = memory.unkept_values(self._holder, self._plan.keep, self._weights)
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
        """Whether `act` has a `reset`. It calls `policy_fn` to see, and leaves the generators as they were."""
        generators = ProgramGenerators()
        try:
            return hasattr(self._policy_fn(read()), "reset")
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

    def _note_changes(self) -> None:
        """At the end of a watched batch, add what `act` has changed outside `keep` to `_unkept`."""
        if (before := self._before) is not None:
            now = memory.fingerprints(self._holder, self._plan.keep, self._weights)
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

    def choose(self, recordings: Sequence[Recording]) -> Choice:
        """Call `act` once, on where the envs of these recordings stand."""
        plan = self._plan
        if len(recordings) == 1:
            arrays = [array[recordings[0].step].copy() for array in recordings[0].observations]
        else:
            rows = ([array[each.step] for array in each.observations] for each in recordings)
            arrays = [np.concatenate(leaf) for leaf in zip(*rows, strict=True)]
        count = len(arrays[0]) if arrays else sum(len(each.envs) for each in recordings)
        observations = arrays[0] if self._observes_one_array else nest(plan.observed, iter(arrays))
        infos = self._infos(recordings) if plan.policy_infos else None
        self.failed = True
        began = perf_counter()
        output = self._act(observations) if infos is None else self._act(observations, infos)
        extras = {}
        if type(output) is tuple and self._has_extras(output):
            extras = {name: self._extra(value) for name, value in output[1].items()}
            output = output[0]
        actions = [self._actions(output, leaf, shape, count) for leaf, shape in self._leaves]
        self._seconds += perf_counter() - began  # after the copies, which is where a GPU is waited for
        self._calls += 1
        self._rows += count
        shapes = {name: map_extras(_shape, value) for name, value in extras.items()}
        if shapes != self._shapes.get(count):
            self._check_extras(extras, count)
            self._shapes[count] = shapes
        self.failed = False
        return Choice(actions, extras, self._version)

    def for_envs(self, choice: Choice) -> Any:
        """An array with a row for each env, or a list. They are copies, for an env may keep or change its action."""
        if self._acts_one_array:
            return choice.actions[0].copy()
        return [nest(self._plan.acted, map(copy.copy, row)) for row in zip(*choice.actions, strict=True)]

    def take_times(self) -> Times:
        times = Times(0.0, self._seconds, self._calls, self._rows)
        self._seconds = 0.0
        self._calls = 0
        self._rows = 0
        return times

    def _infos(self, recordings: Sequence[Recording]) -> dict[str, Array]:
        envs = [env for each in recordings for env in each.envs]
        infos = {}
        for key, blank in self._plan.policy_infos.items():
            row = [value for each in recordings for value in each.infos.row(key, each.step)]
            infos.update(for_policy(key, blank, row, envs))
        return infos

    def _extra(self, value: Any) -> Any:
        if type(value) is not ndarray:
            if isinstance(value, Mapping):
                return {key: self._extra(part) for key, part in value.items()}
            if isinstance(value, tuple) and _is_nested(value):
                return tuple(map(self._extra, value))
            if self._plan.first_ready and is_on_device(value):
                return value.detach().clone()
        return _as_array(value)

    def _has_extras(self, output: tuple[Any, ...]) -> bool:
        """Whether `output` is `(actions, extras)`. The actions of a `Tuple(x, Dict(...))` look like that too."""
        if len(output) != 2 or not isinstance(output[1], Mapping):
            return False
        space = self._plan.acted
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last.spaces) == set(output[1]))

    def _actions(self, output: Any, leaf: Leaf, shape: tuple[int, ...] | None, count: int) -> Array:
        try:
            value = functools.reduce(operator.getitem, leaf.path, output)
            array = objects(value) if shape is None else _as_array(value)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(
                f"{self._name} returned {repr(output)[:100]}, which does not fit {self._plan.acted}: {error!r}"
            ) from None
        if shape is not None:
            shape = count, *shape
        if array.shape == shape and array.dtype.kind in "biuf":
            return array
        if shape is None and len(array) == count and not isinstance(value, str):
            return array
        subscripts = "".join(f"[{key!r}]" for key in leaf.path)
        wanted = f"a list of {count}" if shape is None else f"numbers of shape {shape}"
        hint = " Does it lack a `return`?" if output is None else ""
        raise ValueError(
            f"{self._name} returned actions{subscripts} of shape {array.shape} and dtype {array.dtype}. "
            f"They must be {wanted}: a row for each env.{hint}"
        )

    def _check_extras(self, extras: dict[str, Any], count: int) -> None:
        """For the first call with so many rows, or one whose extras differ from that call's."""

        def row_shape(name: str, array: Any) -> list[int]:
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"{self._name} returned the extra {name!r} of shape {tuple(array.shape)}. It needs a row for each "
                    f"env, of which this call had {count}."
                )
            return _shape(array)[1:]

        shapes = {name: map_extras(functools.partial(row_shape, name), value) for name, value in extras.items()}
        if self._row_shapes is None:
            self._check_keep()
            self._row_shapes = shapes
        elif shapes != self._row_shapes:
            raise ValueError(
                f"{self._name} changed its extras, from rows of the shapes {self._row_shapes} to {shapes}. "
                "They must stay the same."
            )
