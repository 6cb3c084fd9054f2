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
from envherd._runtime.options import VectorArgs
from envherd._runtime.supervision.front_end import single_threaded
from envherd._sb3 import operations
from envherd._sb3.masks import METHOD, Masks
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import Report
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.front_end import EngineFrontEnd, trainers_options

with requires("stable_baselines3", "sb3", "envherd.sb3"):
    from stable_baselines3.common.vec_env import base_vec_env as _base

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["VecEnv"]


@single_threaded
class VecEnv(EngineFrontEnd, _base.VecEnv):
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
        self.waiting = False
        self._hidden: set[str] = set()  # the attributes that `set_attr` has warned of
        with self._starting(engine):
            first = engine.descriptions[0]
            engine.attach(first.observation_space, AutoresetMode.SAME_STEP)
            self._masks = Masks(engine)
            super().__init__(engine.num_envs, first.observation_space, first.action_space)
        self.metadata = {**first.metadata, **self.metadata}

    @property
    def num_workers(self) -> int:
        """How many processes hold the envs."""
        return self._engine.num_workers

    @property
    def closed(self) -> bool:
        return self._engine.closed

    def reset(self) -> Any:
        arguments = [
            {"seed": seed, "options": options} if options else {"seed": seed}
            for seed, options in zip(checks.seeds(self._seeds, self.num_envs), self._options, strict=True)
        ]
        self.waiting = False
        self._masks.drop()
        self._engine.submit_reset(range(self.num_envs), arguments)
        return self._after_reset(self._engine.collect())

    def _after_reset(self, report: Report | None) -> Any:
        found = dict(infos.as_dicts(report.infos)) if report else {}
        self.reset_infos = [found.get(env, {}) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._engine.results.observations()

    def _split(self, actions: Any) -> list[Any]:
        return checks.split_actions(None, actions, self.num_envs)

    def step(self, actions: Any) -> _base.VecEnvStepReturn:
        return super().step(actions)  # here, so that no other thread comes between its halves

    def step_async(self, actions: Any) -> None:
        self._masks.before_step()
        self._engine.submit(None, actions, self._split)
        self.waiting = True

    def step_wait(self) -> _base.VecEnvStepReturn:
        self._engine.check_open()
        if not self.waiting:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        self.waiting = False
        report = self._engine.collect()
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

    def _envs(self, indices: _base.VecEnvIndices) -> list[int]:
        """The envs that `indices` names, ready for a call."""
        if self.waiting:
            raise RuntimeError("a step is pending: call `step_wait` first")
        chosen: Any = range(self.num_envs) if indices is None else indices
        chosen = [chosen] if isinstance(chosen, numbers.Integral) else list(chosen)
        if not all(-self.num_envs <= env < self.num_envs for env in chosen):
            raise IndexError(f"indices must be from {-self.num_envs} to {self.num_envs - 1}, got {chosen}")
        return [range(self.num_envs)[env] for env in chosen]

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._envs(None)
        self._masks.drop()

    def _results_of_calls(self, results: list[Any]) -> Sequence[Any]:
        return results

    def _apply(self, stage: str, indices: _base.VecEnvIndices, operation: tuple[Any, ...]) -> list[Any]:
        envs = self._envs(indices)
        return self._engine.apply(stage, envs, [operation] * len(envs))

    def get_attr(self, attr_name: str, indices: _base.VecEnvIndices = None) -> list[Any]:
        return self._apply(f"get_attr({attr_name!r})", indices, (operations.get, attr_name))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(f"has_attr({attr_name!r})", None, (operations.has, attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: _base.VecEnvIndices = None) -> None:
        envs = self._envs(indices)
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
        envs = self._envs(indices)
        results = self._engine.call_method(method_name, envs, [(method_args, method_kwargs)] * len(envs))
        if for_masks:
            self._masks.start()
        return results

    def configure(self, name: str, /, *args: Any, indices: _base.VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """As `env_method`, and done again after a restart, unless a later call replaces it."""
        envs = self._envs(indices)
        self._masks.drop()
        return self._engine.set("configure", name, envs, [(args, kwargs)] * len(envs))

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`."""
        self._envs(None)
        return states.state_dict(self._engine)

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
        """Go back to a `state_dict`, in place of a reset. Each env's info says whether it was `"restored"`."""
        self._envs(None)
        self._masks.drop()
        return self._after_reset(states.load_state_dict(self._engine, state)), list(self.reset_infos)

    def env_is_wrapped(self, wrapper_class: type[Any], indices: _base.VecEnvIndices = None) -> list[bool]:
        return self._apply("env_is_wrapped", indices, (operations.is_wrapped, wrapper_class))

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"get_images needs render_mode='rgb_array', but it is {self.render_mode!r}", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def close(self) -> None:
        """Close the envs and end their workers. May be called twice."""
        self._engine.close()
