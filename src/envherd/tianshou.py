"""Tianshou's vector interface on envherd's workers."""

from __future__ import annotations

import multiprocessing
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode

from envherd._extras import requires
from envherd._runtime.diagnostics.messages import failure_of
from envherd._runtime.options import check_count, check_seconds
from envherd._runtime.supervision.front_end import single_threaded
from envherd._tianshou import operations
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.leaves import is_array
from envherd._vector.buffers.rewards import RewardReader
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.front_end import EngineFrontEnd, trainers_options

with requires("tianshou", "tianshou", "envherd.tianshou"):
    from tianshou.env import BaseVectorEnv as _Base

__all__ = ["VectorEnv"]

Ids = int | Sequence[int] | Array | None


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def _infos(report: StepInfos | None, envs: Sequence[int]) -> list[dict[str, Any]]:
    found = dict(infos.as_dicts(report.infos)) if report else {}
    return [found.get(env, {}) for env in envs]


@single_threaded
class VectorEnv(EngineFrontEnd, _Base):  # type: ignore[misc, unused-ignore]
    """Runs envs in supervised worker processes. Takes the place of `SubprocVectorEnv` and `ShmemVectorEnv`.

    Unlike Tianshou's classes, it has no `workers` list: use `get_env_attr` and `set_env_attr`. A Gymnasium env's
    observations must fit its space, and take its dtype. The envs' spaces must agree in shape and dtype.

    Args:
        env_fns: functions that each make one Gymnasium env, or a `PettingZooEnv`. They are called in the workers.
        wait_num: `step` returns once this many envs are ready, and the others carry on. By default it waits for all.
        timeout: seconds after which `step` returns the envs that are ready, or else the first that becomes so.
        share_memory: accepted, and changes nothing: arrays come through shared memory.
        context: accepted, and changes nothing.
        num_workers: as for `envherd.VectorEnv`.
        worker_timeout: seconds after which a worker counts as hung. The other classes call this `timeout`.
        **options: `max_restarts` and the other options in docs/reference.md.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: str | None = None,
        *,
        num_workers: int | Literal["auto"] = "auto",
        worker_timeout: float | None = None,
        **options: Any,
    ) -> None:
        # The base class's constructor is not called: it would start workers of its own.
        self.timeout = check_seconds("timeout", timeout)
        options["timeout"] = check_seconds("worker_timeout", worker_timeout)
        engine = Engine(env_fns, num_workers, trainers_options(options), operations.TIANSHOU)
        with self._starting(engine):
            self.env_num = engine.num_envs
            self.wait_num = check_count("wait_num", wait_num or self.env_num, most=self.env_num)
            space = checks.single_observation_space(engine.descriptions, "different")
            if isinstance(space, gymnasium.spaces.Tuple):
                raise TypeError(f"Tianshou takes no Tuple observation space, got {space}. Use a Dict or a Box.")
            engine.attach(space, AutoresetMode.DISABLED, reward_space=checks.reward_space(engine.descriptions))
        self._rewards = RewardReader()
        self.is_async = self.wait_num != self.env_num or timeout is not None
        self._all = list(range(self.env_num))
        self._stacks = is_array(space)

    @property
    def num_workers(self) -> int:
        """How many processes hold the envs."""
        return self._engine.num_workers

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._engine.closed

    @property
    def waiting_id(self) -> list[int]:
        """The envs that have been given an action, and that `step` has not yet returned."""
        return sorted(self._engine.out)

    @property
    def ready_id(self) -> list[int]:
        """The envs that can take an action."""
        return [env for env in self._all if env not in self._engine.out]

    def _envs(self, ids: Ids) -> list[int]:
        self._engine.check_open()
        return list(checks.env_ids([ids] if isinstance(ids, numbers.Integral) else ids, self.env_num))

    def _check_ready(self, envs: Sequence[int], verb: str) -> None:
        if busy := sorted(self._engine.out.intersection(envs)):
            cure = "wait for them with `step(None)`, or reset all envs" if self.is_async else "reset all envs"
            raise AlreadyPendingCallError(f"Cannot {verb} envs {busy}, which are still stepping: {cure}.", "step")

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._engine.check_open()
        self._check_ready(envs, "change")

    def _results_of_calls(self, results: list[Any]) -> Sequence[Any]:
        return results

    def _observations(self, envs: Sequence[int]) -> Any:
        buffer = self._engine.results
        return buffer.observations(envs=envs) if self._stacks else _objects([buffer.observation(env) for env in envs])

    def reset(self, env_id: Ids = None, **kwargs: Any) -> tuple[Array, Array]:
        """Reset some envs, by default all, and return their observations and infos.

        Each env gets the same `kwargs`, as in Tianshou: use `seed()` to give each a seed of its own.
        A reset of all envs drops the steps that are under way.
        """
        envs = self._envs(env_id)
        if kwargs.get("seed") is not None:
            kwargs["seed"] = check_count("seed", kwargs["seed"], least=0)
        if len(envs) < self.env_num:
            self._check_ready(envs, "reset")
        report = self._reset(dict.fromkeys(envs, kwargs))
        return self._observations(envs), _objects(_infos(report, envs))

    def _reset(self, arguments: dict[int, dict[str, Any]]) -> StepInfos | None:
        envs = sorted(arguments)
        if not envs:
            return None
        self._engine.submit_reset(envs, [arguments[env] for env in envs])
        return self._engine.collect()

    def step(self, action: Any, id: Ids = None) -> tuple[Array, Array, Array, Array, Array]:
        """Step some envs, by default all. Returns observations, rewards, terminations, truncations and infos.

        With `wait_num` or `timeout`, the rows are those of the envs that are ready, and an `action` of None
        only waits. Each info's `"env_id"` says whose row it is. An env whose episode has ended needs a `reset`.
        """
        engine = self._engine
        envs = self._envs(id)
        if action is not None:
            self._check_ready(envs if self.is_async else self._all, "step")
            lockstep = not self.is_async and envs == self._all
            engine.submit(
                None if lockstep else envs, action, lambda batch: checks.split_actions(None, batch, len(envs))
            )
        elif not self.is_async:
            raise ValueError("action may be None only with `wait_num` or `timeout`")
        report: StepInfos | None
        if self.is_async:
            envs, report = self._first_ready()
        else:
            report = engine.collect() if lockstep else engine.collect_first_ready(len(envs), None)[1]
        buffer = engine.results
        return (
            self._observations(envs),
            self._rewards.read(buffer, envs),
            buffer.terminations[envs],
            buffer.truncations[envs],
            _objects([{**info, "env_id": env} for env, info in zip(envs, _infos(report, envs), strict=True)]),
        )

    def _first_ready(self) -> tuple[list[int], StepInfos]:
        engine = self._engine
        if not engine.out:
            raise NoAsyncCallError("`step` has nothing to wait for: no env has been given an action.", "step")
        try:
            return engine.collect_first_ready(min(self.wait_num, len(engine.out)), self.timeout)
        except multiprocessing.TimeoutError as error:
            if failure_of(error) is not None:  # an env raised it
                raise
        return engine.collect_first_ready(1, None)

    def seed(self, seed: int | Sequence[int | None] | None = None) -> list[Any]:
        """Seed every env and its action space. An integer gives env `i` `seed + i`.

        As in Tianshou, an env's own `seed` method is called if it has one, and its result is returned.
        Any other env is reset with the seed.
        """
        seeds = checks.seeds(seed, self.env_num)
        self._check_ready(self._envs(None), "seed")
        has_method = self._engine.apply(
            "the seeding", self._all, [(operations.seed_action_space, each) for each in seeds]
        )
        own = [env for env in self._all if has_method[env]]
        results = dict(
            zip(own, self._engine.call_method("seed", own, [((seeds[env],), {}) for env in own]), strict=True)
        )
        self._reset({env: {"seed": seeds[env]} for env in self._all if not has_method[env]})
        return [results.get(env) for env in self._all]

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """An attribute of some envs, by default all, looking through wrappers. None for an env that lacks it."""
        envs = self._envs(id)
        return self._engine.apply(f"get_env_attr({key!r})", envs, [(operations.get, key)] * len(envs))

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        """Set an attribute of some unwrapped envs, by default all, now and after every restart.

        For a game, that is the `PettingZooEnv`.
        """
        envs = self._envs(id)
        self._check_ready(envs, "change")
        self._engine.set("set_attr", key, envs, [value] * len(envs))

    def configure(self, name: str, /, *args: Any, id: Ids = None, **kwargs: Any) -> list[Any]:
        """Call a method of some envs, by default all, and again after a restart, unless a later call replaces it."""
        checks.check_callable_name(name)
        envs = self._envs(id)
        self._check_ready(envs, "change")
        return self._engine.set("configure", name, envs, [(args, kwargs)] * len(envs))

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`.

        No env may be stepping. Tianshou's collector, its buffer and `VectorEnvNormObs` are not in the state.
        """
        self._check_ready(self._envs(None), "save")
        return states.state_dict(self._engine)

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Array, Array]:
        """Go back to a `state_dict`, in place of a reset. Each env's info says whether it was `"restored"`."""
        self._check_ready(self._envs(None), "load")
        report = states.load_state_dict(self._engine, state)
        return self._observations(self._all), _objects(_infos(report, self._all))

    def render(self, **kwargs: Any) -> list[Any]:
        """Each env's frame."""
        self._check_ready(self._envs(None), "render")
        return self._engine.call_method("render", self._all, [((), kwargs)] * self.env_num)

    def close(self) -> None:
        """Close the envs and end their workers. May be called twice."""
        self._engine.close()
