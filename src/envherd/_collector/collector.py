"""`envherd.Collector`."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envherd._actors.codec import Encoder, decode
from envherd._collector.batch import Batch, GroupState
from envherd._collector.drivers import CallerDriver, Pending, WorkerDriver
from envherd._collector.policy import structure
from envherd._collector.worker import GroupStart, Plan
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import MAX_ENVS, MAX_LAG, MAX_STEPS, Options, VectorArgs, at_most, check_count
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.front_end import FrontEnd, single_threaded
from envherd._runtime.system import limits
from envherd._runtime.worker.seeding import derive_seed
from envherd._vector import checks
from envherd._vector.buffers.infos import as_dicts
from envherd._vector.buffers.leaves import is_array, leaves
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.placement import split

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a transition takes at the least, whatever its spaces: its reward, its flags, and a byte each of the rest.
_LEAST_BYTES = 13


@single_threaded
class Collector(FrontEnd):
    """Runs a policy beside the envs, and hands over whole rollouts.

    Args:
        env_fns: functions that each make one env. They are called in the workers.
        policy_fn: is given each version of the weights, where the policy runs, and returns `act`. That takes a batch
            of one group's observations, and returns their actions, or the actions and a dict of extras, as arrays or
            tensors. If `act` has a `reset`, it is called with a mask of the envs whose episodes have just ended.
        weights: version 0 of the weights.
        steps: how many each env takes in a batch.
        seed: env `i` is first reset with `seed + i`. The groups' generators are derived from it too.
        lag: `collect` returns the batch that it started so many calls ago. With 1, learning and collecting overlap.
        groups: the policy sees the envs in so many groups, each with its own generators and `act`; by default one for
            each worker. If it is given, batches are the same to the byte for any worker count or back end.
        policy_in: "caller" runs the policy in your process, as one on a GPU needs. `lag` must then be 0.
        num_workers: as for `VectorEnv`.
        **options: the common options, and `recover`, `record` and `max_worker_memory`.

    Attributes:
        num_envs: how many envs there are.
        num_workers: how many processes hold them.
        groups: how many groups they make.
        single_observation_space: that of one env.
        single_action_space: that of one env.
    """

    __module__ = "envherd"

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        policy_fn: Callable[[Any], Callable[[Any], Any]],
        weights: Any = None,
        steps: int = 128,
        seed: int | None = 0,
        lag: int = 0,
        groups: int | None = None,
        policy_in: Literal["workers", "caller"] = "workers",
        num_workers: int | Literal["auto"] = "auto",
        **options: Unpack[VectorArgs],
    ) -> None:
        checked = Options.parse(options, VectorArgs)
        self.steps, self.lag = (
            check_count("steps", steps, most=MAX_STEPS),
            check_count("lag", lag, least=0, most=MAX_LAG),
        )
        seed = secrets.randbits(31) if seed is None else check_count("seed", seed, least=0)
        if not callable(policy_fn):
            raise TypeError(f"policy_fn must be a function that takes weights and returns a policy, got {policy_fn!r}")
        if policy_in not in ("workers", "caller"):
            raise ValueError(f"policy_in must be 'workers' or 'caller', got {policy_in!r}")
        if policy_in == "caller" and lag:
            raise ValueError("lag must be 0 with policy_in='caller', for the caller cannot collect while it learns")
        if isinstance(env_fns, Iterable) and not isinstance(env_fns, str):
            env_fns = at_most("env_fns", env_fns, MAX_ENVS)
            groups = None if groups is None else check_count("groups", groups, most=max(1, len(env_fns)))
            self._check_room(len(env_fns), self.steps * len(env_fns) * _LEAST_BYTES)
        self._encoder, self._structure = Encoder("the weights", classes_change=True), dict(structure(weights))
        self._weights, self.weights_version = b"".join(self._encoder.encode(weights, 0)), 0
        code = inheritance.pack(policy_fn, "policy_fn", checked) if policy_in == "workers" else None
        if code is not None and self._encoder.saw_torch:
            code.code.append(sys.modules["torch"])
        copy_of_policy: Callable[[], Any] = functools.partial(copy.copy, policy_fn)
        if code is not None:
            code.always_copied = True  # each group has a policy of its own
            copy_of_policy = lambda: pickle.loads(code.for_worker())  # noqa: E731
        self._engine = engine = Engine(env_fns, num_workers, checked, groups=groups, policy=[code] if code else [])
        self._adopt(engine.group)
        self._policy_fn, self._pending, self._error = policy_fn, list[Pending](), ""
        with engine.group.closed_on_error():
            plan = self._attach()
            shards = [shard.envs for shard in engine.placement.shards]
            self._groups = [
                self._new_group(*each, seed) for each in enumerate(split(self.num_envs, groups) if groups else shards)
            ]
            self.groups, self.num_workers = len(self._groups), engine.num_workers
            engine.submit_reset(range(self.num_envs), [{"seed": seed + env} for env in range(self.num_envs)])
            engine.collect()
            together = all(len(engine.placement.by_worker(group.envs)) == 1 for group in self._groups)
            self._driver: WorkerDriver | CallerDriver
            if code is not None and together and self.num_workers:
                self._driver = WorkerDriver(engine, plan, self._groups, code, self.lag)
                engine.recovery.describe_failure = functools.partial(Collector._describe_failure, weakref.proxy(self))
            elif code is not None:  # the envs of a group need a process each, or there is none
                self._driver = CallerDriver(engine, plan, self._groups, copy_of_policy, checked.threads_per_worker)
            else:
                self._driver = CallerDriver(engine, plan, self._groups, lambda: policy_fn, None)
            self._begin()

    def _check_room(self, num_envs: int, size: int) -> None:
        limits.check_memory(
            (self.lag + 2) * size, f"batches of steps={self.steps:,} for {num_envs:,} envs need", "fewer steps or envs"
        )

    def _attach(self) -> Plan:
        engine = self._engine
        self.num_envs = engine.num_envs
        self.single_observation_space = checks.single_observation_space(engine.descriptions, "same")
        checks.check_action_spaces(engine.descriptions)
        self.single_action_space = engine.descriptions[0].action_space
        plan = Plan(self.steps, self.num_envs, self.single_observation_space, self.single_action_space)
        for leaf in (*leaves(plan.observed), *leaves(plan.acted)):
            if not is_array(leaf.space):
                raise TypeError(f"a Collector needs spaces of arrays, or dicts and tuples of them, got {leaf.space}")
        self._check_room(self.num_envs, plan.size)
        engine.attach(plan.observed, AutoresetMode.SAME_STEP)
        return plan

    def _new_group(self, index: int, envs: range, seed: int) -> GroupStart:
        state = GroupState(None, np.zeros(len(envs)), np.zeros(len(envs), np.int64))
        return GroupStart(index, envs, derive_seed(seed, spawn_key=(index,)), state, [])

    def _begin(self) -> None:
        for group in self._groups:
            rows = slice(group.envs.start, group.envs.stop)
            group.observations = [each[rows].copy() for each in self._engine.transport.current.observed]
        self._driver.begin()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._engine.check_open()
        if self._error:
            raise RuntimeError(
                f"this Collector cannot go on after {self._error}: its batch is half done. Make a new one."
            )
        try:
            yield
        except Exception as error:
            self._error = type(error).__name__
            raise

    def _finish_all(self) -> None:
        with self._working():
            for pending in self._pending:
                self._driver.finish(pending)

    def collect(self) -> Batch:
        """Start a batch with the newest weights, and return the one that was started `lag` calls ago.

        The first call starts `lag + 1`. After Ctrl-C, call it again for the same batch.
        """
        with self._working():
            while len(self._pending) <= self.lag:
                pending = Pending(self.weights_version, self._weights)
                try:
                    self._driver.start(pending, list(self._pending))
                finally:
                    self._pending += [pending] * (bool(pending.requests) or isinstance(self._driver, CallerDriver))
            batch = self._driver.finish(self._pending[0])
        del self._pending[0]
        return batch

    def publish(self, weights: Any) -> int:
        """Make a copy of `weights` the newest version, for the batches that start from now on. Returns its number."""
        self._engine.check_open()
        found = dict(structure(weights))
        for path in (path for path in {**self._structure, **found} if self._structure.get(path) != found.get(path)):
            before, now = (f"of shape {each[path]}" if path in each else "missing" for each in (self._structure, found))
            raise ValueError(f"the structure of the weights has changed: {path} was {before}, and is {now}")
        self._weights, self.weights_version = b"".join(self._encoder.encode(weights, 0)), self.weights_version + 1
        return self.weights_version

    def configure(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, after the batches that have been started, and again after a restart."""
        checks.check_callable_name(name)
        self._finish_all()
        return tuple(self._engine.set("configure", name, range(self.num_envs), [(args, kwargs)] * self.num_envs))

    def _state(self, groups: list[GroupStart], envs: dict[str, Any], batches: list[dict[str, Any]]) -> dict[str, Any]:
        rows = [{"size": len(group.envs), "seed": group.seed, **vars(group.state)} for group in groups]
        facts = {
            "format": states.FORMAT,
            "kind": "collector",
            "steps": self.steps,
            "weights_version": self.weights_version,
        }
        return copy.deepcopy({**facts, "envs": envs, "groups": rows, "batches": batches})

    def state_dict(self) -> dict[str, Any]:
        """The envs' episodes, the groups' generators and any batch in flight, as plain data and arrays.

        It needs `recover="replay"`. It holds neither the weights nor a recurrent policy's memory.
        """
        self._finish_all()
        return self._state(self._groups, states.state_dict(self._engine), [vars(each.batch) for each in self._pending])

    def load_state_dict(self, state: dict[str, Any]) -> Array:
        """Go back to a `state_dict`, with the present weights. Returns a mask of the envs that are as they were."""
        states.check_format(state, "collector")
        self._finish_all()
        sizes, theirs = [len(group.envs) for group in self._groups], [row["size"] for row in state["groups"]]
        if sum(sizes) == sum(theirs) and sizes != theirs:
            raise ValueError(
                f"the state has {len(theirs)} groups, and there are {self.groups} here. Pass groups={len(theirs)}."
            )
        if state["batches"] and (state["steps"], len(state["batches"])) != (
            self.steps,
            min(len(state["batches"]), self.lag + 1),
        ):
            raise ValueError(
                f"the state has batches in flight. Pass steps={state['steps']} and lag={len(state['batches'])}."
            )
        report = states.load_state_dict(self._engine, state["envs"])
        infos = dict(as_dicts(report.infos)) if report else {}
        restored = np.array([infos[env]["restored"] for env in range(self.num_envs)])
        state = copy.deepcopy(state)
        for group, row in zip(self._groups, state["groups"], strict=True):
            kept = restored[group.envs.start : group.envs.stop]
            group.seed, group.state = (
                row["seed"],
                GroupState(row["generators"], row["returns"] * kept, row["lengths"] * kept),
            )
        self._pending = [Pending(each["weights_version"], b"", batch=Batch(**each)) for each in state["batches"]]
        self.weights_version = state["weights_version"]
        with self._working():
            self._begin()
        return restored

    def _describe_failure(self, failure: Failure, env: int) -> tuple[str, dict[str, Any]]:
        group = next(group for group in self._groups if env in group.envs)
        pending = next((each for each in self._pending if each.batch is None and group.index not in each.parts), None)
        if pending is None:
            raise ValueError("it was in no rollout")
        return "collector", {
            "env_fns": [self._engine.placement.factory(each) for each in group.envs],
            "policy_fn": self._policy_fn,
            "weights": decode(bytearray(pending.weights))[0],
            "state": self._state([group], states.save(self._engine, group.envs), []),
        }

    def close(self) -> None:
        """Close the envs and end their workers. Batches in flight are dropped. May be called twice."""
        self._engine.close()
        self._pending = []
        vars(self).pop("_driver", None)
