"""Stable-Baselines3's vector interface on envherd's workers."""

from __future__ import annotations

import abc
import functools
import numbers
import operator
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

# Takes some envs and a value for each, and returns a result for each.
_EngineCall = Callable[[list[int], list[Any]], list[Any]]


@single_threaded
class _EngineVecEnv(EngineFrontEnd, _base.VecEnv):
    """What does not depend on whether a row, which SB3 takes for an env, is an env or an agent."""

    waiting = False

    @property
    def num_workers(self) -> int:
        """How many processes hold the envs."""
        return self._engine.num_workers

    @property
    def closed(self) -> bool:
        return self._engine.closed

    def reset(self) -> Any:
        self._envs_may_change()
        count = self._engine.num_envs
        width = self.num_envs // count  # an env's rows all have the same seed and options
        arguments = [
            {"seed": seed, "options": own} if own else {"seed": seed}
            for seed, own in zip(checks.seeds(self._seeds[::width], count), self._options[::width], strict=True)
        ]
        self.waiting = False
        self._engine.submit_reset(range(count), arguments)
        return self._after_reset(self._engine.collect())

    @abc.abstractmethod
    def _after_reset(self, report: StepInfos | None) -> Any:
        """Set `reset_infos`, forget the seeds and options that were used, and return the observations."""

    def step(self, actions: Any) -> _base.VecEnvStepReturn:
        return super().step(actions)  # here, so that no other thread comes between its halves

    def _collect_step(self) -> StepInfos | None:
        self._engine.check_open()
        if not self.waiting:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        self.waiting = False
        return self._engine.collect()

    def _check_no_step_is_pending(self) -> None:
        if self.waiting:
            raise RuntimeError("a step is pending: call `step_wait` first")

    def _rows(self, indices: _base.VecEnvIndices) -> list[int]:
        """The rows that `indices` names, ready for a call."""
        self._check_no_step_is_pending()
        chosen: Any = range(self.num_envs) if indices is None else indices
        chosen = [chosen] if isinstance(chosen, numbers.Integral) else list(chosen)
        if not all(-self.num_envs <= row < self.num_envs for row in chosen):
            raise IndexError(f"indices must be from {-self.num_envs} to {self.num_envs - 1}, got {chosen}")
        return [range(self.num_envs)[row] for row in chosen]

    def _by_row(self, indices: _base.VecEnvIndices, call: _EngineCall, value: Any) -> list[Any]:
        """Make `call` with `value` for the envs of some rows. Returns a result for each row."""
        envs = self._rows(indices)
        return call(envs, [value] * len(envs))

    def _apply(self, stage: str, indices: _base.VecEnvIndices, *operation: Any) -> list[Any]:
        """`operation` is a function that is given the env, and its further arguments."""
        return self._by_row(indices, functools.partial(self._engine.apply, stage), operation)

    def _set(self, kind: str, name: str, indices: _base.VecEnvIndices, value: Any) -> list[Any]:
        self._envs_may_change()
        return self._by_row(indices, functools.partial(self._engine.set, kind, name), value)

    def _envs_may_change(self) -> None:
        """A subclass that remembers something about the envs forgets it here."""

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._check_no_step_is_pending()
        self._envs_may_change()

    def _results_of_calls(self, results: list[Any]) -> Sequence[Any]:
        return results

    def get_attr(self, attr_name: str, indices: _base.VecEnvIndices = None) -> list[Any]:
        return self._apply(f"get_attr({attr_name!r})", indices, operator.methodcaller("get_wrapper_attr", attr_name))

    def has_attr(self, attr_name: str) -> bool:
        has = operator.methodcaller("has_wrapper_attr", attr_name)
        return all(self._apply(f"has_attr({attr_name!r})", None, has))

    def env_method(
        self, method_name: str, *method_args: Any, indices: _base.VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        self._envs_may_change()
        call = functools.partial(self._engine.call_method, method_name)
        return self._by_row(indices, call, (method_args, method_kwargs))

    def configure(self, name: str, /, *args: Any, indices: _base.VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """As `env_method`, and done again after a restart, unless a later call replaces it."""
        return self._set("configure", name, indices, (args, kwargs))

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`."""
        self._check_no_step_is_pending()
        return states.state_dict(self._engine)

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
        """Go back to a `state_dict`, in place of a reset. Each info says whether its env was `"restored"`."""
        self._check_no_step_is_pending()
        self._envs_may_change()
        return self._after_reset(states.load_state_dict(self._engine, state)), list(self.reset_infos)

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

    def _envs_may_change(self) -> None:
        self._masks.drop()

    def set_attr(self, attr_name: str, value: Any, indices: _base.VecEnvIndices = None) -> None:
        hides = any(self._set("set_attr", attr_name, indices, value))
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
        results = super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        if for_masks:
            self._masks.start()
        return results

    def env_is_wrapped(self, wrapper_class: type[Any], indices: _base.VecEnvIndices = None) -> list[bool]:
        return self._apply("env_is_wrapped", indices, operations.is_wrapped, wrapper_class)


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

    def _by_row(self, indices: _base.VecEnvIndices, call: _EngineCall, value: Any) -> list[Any]:
        """An env is called once, however many of its rows are named."""
        env_of_row = list(map(self._agent_rows.env_of, self._rows(indices)))
        envs = list(dict.fromkeys(env_of_row))
        results = dict(zip(envs, call(envs, [value] * len(envs)), strict=True))
        return [results[env] for env in env_of_row]

    def get_attr(self, attr_name: str, indices: _base.VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":
            return self._apply("get_attr('render_mode')", indices, joint_env.render_mode)
        return super().get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: _base.VecEnvIndices = None) -> None:
        self._set("set_attr", attr_name, indices, value)

    def env_is_wrapped(self, wrapper_class: type[Any], indices: _base.VecEnvIndices = None) -> list[bool]:
        return self._apply("env_is_wrapped", indices, joint_env.is_wrapped, wrapper_class)
