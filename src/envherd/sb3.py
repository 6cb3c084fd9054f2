"""Stable-Baselines3's vector interface on envherd's workers."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode

from envherd._extras import requires
from envherd._pettingzoo import joint_env
from envherd._pettingzoo.registry import RegisteringAdapter
from envherd._pettingzoo.rows import AgentRows
from envherd._runtime.options import VectorArgs
from envherd._runtime.supervision.front_end import single_threaded
from envherd._sb3 import operations
from envherd._sb3.masks import METHOD, Masks
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.front_end import EngineFrontEnd, trainers_options

with requires("stable_baselines3", "sb3", "envherd.sb3"):
    from stable_baselines3.common.vec_env import base_vec_env as _base

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["AgentVecEnv", "VecEnv"]


@single_threaded
class _EngineVecEnv(EngineFrontEnd, _base.VecEnv):
    """What does not depend on whether a row is an env or an agent."""

    waiting = False

    @property
    def num_workers(self) -> int:
        """How many processes hold the envs."""
        return self._engine.num_workers

    @property
    def closed(self) -> bool:
        return self._engine.closed

    def _reset_envs(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]) -> StepInfos | None:
        """`seeds` and `options` have an entry for each env."""
        count = self._engine.num_envs
        arguments = [
            {"seed": seed, "options": own} if own else {"seed": seed}
            for seed, own in zip(checks.seeds(seeds, count), options, strict=True)
        ]
        self.waiting = False
        self._engine.submit_reset(range(count), arguments)
        return self._engine.collect()

    def step(self, actions: Any) -> _base.VecEnvStepReturn:
        return super().step(actions)  # here, so that no other thread comes between its halves

    def _collect_step(self) -> StepInfos | None:
        self._engine.check_open()
        if not self.waiting:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        self.waiting = False
        return self._engine.collect()

    def _rows(self, indices: _base.VecEnvIndices) -> list[int]:
        """The rows that `indices` names, ready for a call."""
        if self.waiting:
            raise RuntimeError("a step is pending: call `step_wait` first")
        chosen: Any = range(self.num_envs) if indices is None else indices
        chosen = [chosen] if isinstance(chosen, numbers.Integral) else list(chosen)
        if not all(-self.num_envs <= row < self.num_envs for row in chosen):
            raise IndexError(f"indices must be from {-self.num_envs} to {self.num_envs - 1}, got {chosen}")
        return [range(self.num_envs)[row] for row in chosen]

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._rows(None)

    def _results_of_calls(self, results: list[Any]) -> Sequence[Any]:
        return results

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`."""
        self._rows(None)
        return states.state_dict(self._engine)

    def get_images(self) -> Sequence[Any]:
        """A frame for each env."""
        envs = range(self._engine.num_envs)
        if self.render_mode != "rgb_array":
            warnings.warn(f"get_images needs render_mode='rgb_array', but it is {self.render_mode!r}", stacklevel=2)
            return [None] * len(envs)
        self._before_call("render", envs)
        return self._engine.call_method("render", envs, [((), {})] * len(envs))

    def close(self) -> None:
        """Close the envs and end their workers. May be called twice."""
        self._engine.close()


@single_threaded
class VecEnv(_EngineVecEnv):
    """Runs envs in supervised worker processes. Takes the place of `SubprocVecEnv`, also as `vec_env_cls=`.

    Args:
        env_fns: functions that each make one env. They are called in the workers.
        start_method: accepted, and changes nothing.
        num_workers: as for `envherd.VectorEnv`.
        **options: `timeout`, `max_restarts` and the other options in docs/reference.md.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: str | None = None,
        *,
        num_workers: int | Literal["auto"] = "auto",
        **options: Unpack[VectorArgs],
    ) -> None:
        engine = Engine(env_fns, num_workers, trainers_options(options), operations.SB3)
        self._hidden: set[str] = set()  # the attributes that `set_attr` has warned of
        with self._starting(engine):
            first = engine.descriptions[0]
            engine.attach(first.observation_space, AutoresetMode.SAME_STEP)
            self._masks = Masks(engine)
            super().__init__(engine.num_envs, first.observation_space, first.action_space)
        self.metadata = {**first.metadata, **self.metadata}

    def reset(self) -> Any:
        self._masks.drop()
        return self._after_reset(self._reset_envs(self._seeds, self._options))

    def _after_reset(self, report: StepInfos | None) -> Any:
        found = dict(infos.as_dicts(report.infos)) if report else {}
        self.reset_infos = [found.get(env, {}) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._engine.results.observations()

    def _split(self, actions: Any) -> list[Any]:
        return checks.split_actions(None, actions, self.num_envs)

    def step_async(self, actions: Any) -> None:
        self._masks.before_step()
        self._engine.submit(None, actions, self._split)
        self.waiting = True

    def step_wait(self) -> _base.VecEnvStepReturn:
        report = self._collect_step()
        buffer = self._engine.results
        step_infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        if report is not None:
            found = dict(infos.as_dicts(report.infos))
            finals = dict(infos.as_dicts(report.final_infos))
            for env, holder in infos.as_dicts(report.final_observations):
                self.reset_infos[env] = found.pop(env, {})
                step_infos[env] = info = finals.get(env, {})
                info["TimeLimit.truncated"] = not buffer.terminations[env]
                info["terminal_observation"] = holder["obs"]
            for env, info in found.items():
                info["TimeLimit.truncated"] = False
                step_infos[env] = info
        dones = buffer.terminations | buffer.truncations
        return buffer.observations(), buffer.rewards.astype(np.float32), dones, step_infos

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._rows(None)
        self._masks.drop()

    def _apply(self, stage: str, indices: _base.VecEnvIndices, operation: tuple[Any, ...]) -> list[Any]:
        envs = self._rows(indices)
        return self._engine.apply(stage, envs, [operation] * len(envs))

    def get_attr(self, attr_name: str, indices: _base.VecEnvIndices = None) -> list[Any]:
        return self._apply(f"get_attr({attr_name!r})", indices, (operations.get, attr_name))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(f"has_attr({attr_name!r})", None, (operations.has, attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: _base.VecEnvIndices = None) -> None:
        envs = self._rows(indices)
        self._masks.drop()
        hides = any(self._engine.set("set_attr", attr_name, envs, [value] * len(envs)))
        if hides and attr_name not in self._hidden:
            self._hidden.add(attr_name)
            warnings.warn(
                f"envherd: as in SB3, set_attr({attr_name!r}, value) has set that on the outermost wrapper. A layer "
                f"inside has its own {attr_name!r}, which keeps its old value. To reach it, call "
                f"configure('set_wrapper_attr', {attr_name!r}, value) in place of set_attr.",
                RuntimeWarning,
                stacklevel=3,  # past `single_threaded`
            )

    def env_method(
        self, method_name: str, *method_args: Any, indices: _base.VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        for_masks = method_name == METHOD and indices is None and not (method_args or method_kwargs or self.waiting)
        if for_masks and (masks := self._masks.take()) is not None:
            return masks
        self._masks.drop()
        envs = self._rows(indices)
        results = self._engine.call_method(method_name, envs, [(method_args, method_kwargs)] * len(envs))
        if for_masks:
            self._masks.start()
        return results

    def configure(self, name: str, /, *args: Any, indices: _base.VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """As `env_method`, and done again after a restart, unless a later call replaces it."""
        envs = self._rows(indices)
        self._masks.drop()
        return self._engine.set("configure", name, envs, [(args, kwargs)] * len(envs))

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
        """Go back to a `state_dict`, in place of a reset. Each env's info says whether it was `"restored"`."""
        self._rows(None)
        self._masks.drop()
        return self._after_reset(states.load_state_dict(self._engine, state)), list(self.reset_infos)

    def env_is_wrapped(self, wrapper_class: type[Any], indices: _base.VecEnvIndices = None) -> list[bool]:
        return self._apply("env_is_wrapped", indices, (operations.is_wrapped, wrapper_class))


@single_threaded
class AgentVecEnv(_EngineVecEnv):
    """Runs PettingZoo parallel envs for one policy that all agents share. SB3 sees each agent as an env.

    Rows go env by env, and within an env in the order of `possible_agents`. An env's rows all end together, when no
    agent is left. Until then an absent agent observes zeros, and its action is dropped.
    Methods that take `indices` count rows. They act once on each env that is named, and give a result for each row.

    Args:
        env_fns: functions that each make one `pettingzoo.ParallelEnv`, whose agents all have the same spaces.
        num_workers: as for `envherd.pettingzoo.ParallelVectorEnv`.
        **options: `timeout`, `max_restarts` and the other options in docs/reference.md.

    Attributes:
        num_envs: the number of rows.
        possible_agents: those of each env.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        num_workers: int | Literal["auto"] = "auto",
        **options: Unpack[VectorArgs],
    ) -> None:
        with requires("pettingzoo", "pettingzoo", "envherd.sb3.AgentVecEnv"):
            flavour = joint_env.PETTINGZOO._replace(adapt=RegisteringAdapter())
        engine = Engine(env_fns, num_workers, trainers_options(options), flavour)
        with self._starting(engine):
            agent_spaces = joint_env.common_spaces(engine.descriptions)
            self._agent_rows = rows = AgentRows(agent_spaces, engine.num_envs)
            engine.attach(engine.descriptions[0].observation_space, AutoresetMode.SAME_STEP)
            super().__init__(rows.count, rows.observation_space, rows.action_space)
        self.possible_agents: list[Any] = list(rows.agents)
        self.metadata = {**agent_spaces.metadata, **self.metadata}

    @property
    def agent_mask(self) -> Array:
        """For each row, whether its agent acts on the next step."""
        self._engine.check_open()
        return self._agent_rows.mask(self._engine.results)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Env `i` gets `seed + i` at the next reset. Returns the seed of each row's env."""
        first = super().seed(seed)[0]
        assert first is not None
        self._seeds = [first + self._agent_rows.env_of(row) for row in range(self.num_envs)]
        return self._seeds

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        """Options for the next reset. In a list, which has them for each row, those of an env's rows must be equal."""
        if options is not None and not isinstance(options, dict):
            self._agent_rows.check_options(options)
        super().set_options(options)

    def reset(self) -> Any:
        width = len(self.possible_agents)
        return self._after_reset(self._reset_envs(self._seeds[::width], self._options[::width]))

    def _after_reset(self, report: StepInfos | None) -> Any:
        self.reset_infos = self._agent_rows.infos(report.infos if report else {})
        self._reset_seeds()
        self._reset_options()
        return self._agent_rows.observations(self._engine.results)

    def step_async(self, actions: Any) -> None:
        self._engine.submit(None, self._agent_rows.encode(actions), list)
        self.waiting = True

    def step_wait(self) -> _base.VecEnvStepReturn:
        report = self._collect_step() or StepInfos()
        return self._agent_rows.step(self._engine.results, report, self.reset_infos)

    def _by_row(self, indices: _base.VecEnvIndices, call: Callable[[list[int]], list[Any]]) -> list[Any]:
        """`call` is given each env once, and returns a result for each."""
        env_of_row = list(map(self._agent_rows.env_of, self._rows(indices)))
        envs = list(dict.fromkeys(env_of_row))
        results = dict(zip(envs, call(envs), strict=True))
        return [results[env] for env in env_of_row]

    def _apply(self, stage: str, indices: _base.VecEnvIndices, operation: tuple[Any, ...]) -> list[Any]:
        return self._by_row(indices, lambda envs: self._engine.apply(stage, envs, [operation] * len(envs)))

    def get_attr(self, attr_name: str, indices: _base.VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":  # SB3 asks every env for it, and PettingZoo's need not have one
            return self._by_row(indices, lambda envs: [self._engine.descriptions[env].render_mode for env in envs])
        return self._apply(f"get_attr({attr_name!r})", indices, (joint_env.get, attr_name))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(f"has_attr({attr_name!r})", None, (joint_env.has, attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: _base.VecEnvIndices = None) -> None:
        self._by_row(indices, lambda envs: self._engine.set("set_attr", attr_name, envs, [value] * len(envs)))

    def env_method(
        self, method_name: str, *method_args: Any, indices: _base.VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        arguments = method_args, method_kwargs
        return self._by_row(indices, lambda envs: self._engine.call_method(method_name, envs, [arguments] * len(envs)))

    def configure(self, name: str, /, *args: Any, indices: _base.VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """As `env_method`, and done again after a restart, unless a later call replaces it."""
        arguments = args, kwargs
        return self._by_row(indices, lambda envs: self._engine.set("configure", name, envs, [arguments] * len(envs)))

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
        """Go back to a `state_dict`, in place of a reset. Each row's info says whether its env was `"restored"`."""
        self._rows(None)
        return self._after_reset(states.load_state_dict(self._engine, state)), list(self.reset_infos)

    def env_is_wrapped(self, wrapper_class: type[Any], indices: _base.VecEnvIndices = None) -> list[bool]:
        return self._apply("env_is_wrapped", indices, (joint_env.is_wrapped, wrapper_class))
