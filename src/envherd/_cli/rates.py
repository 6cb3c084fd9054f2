"""Measures env steps a second: of a vector env, and of the limit that none can pass by computing.

with closing(Meter(envs)) as meter, closing(Limit(env_fn)) as limit:
    share = meter.rate(1.0) / limit.rate(1.0)
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np

from envherd._cli.sandbox import Sandbox, doing
from envherd._runtime import system

# Actions are drawn beforehand, and taken in a cycle of this length.
_ACTIONS = 61
# The clock is read after about this many seconds of steps.
_STRIDE = 0.002


def _draw(space: gymnasium.Space[Any], count: int = _ACTIONS) -> list[Any]:
    space = copy.deepcopy(space)
    space.seed(0)
    return [space.sample() for _ in range(count)]


def steps_a_second(run: Callable[[int], None], seconds: float) -> float:
    """Steps a second, where `run(n)` takes n steps. One step that is not timed wakes whatever has gone to sleep."""
    run(1)
    steps = 0
    stride = 1
    began = perf_counter()
    while True:
        run(stride)
        steps += stride
        elapsed = max(perf_counter() - began, 1e-9)
        if elapsed >= seconds:
            return steps / elapsed
        stride = max(1, min(2 * stride, int(_STRIDE * steps / elapsed)))


class Meter:
    """Steps a vector env, Gymnasium's kind or SB3's, with random actions. It resets the env, and closes it."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs
        if hasattr(envs, "single_action_space") or isinstance(envs, gymnasium.vector.VectorEnv):
            batches = _draw(envs.action_space)
            envs.reset(seed=0)
        else:
            actions = np.array(_draw(envs.action_space, _ACTIONS * envs.num_envs))
            batches = np.split(actions, _ACTIONS)
            envs.reset()
        self._batches = itertools.cycle(batches)

    def _run(self, steps: int) -> None:
        step = self._envs.step
        for batch in itertools.islice(self._batches, steps):
            step(batch)

    def rate(self, seconds: float) -> float:
        """Env steps a second, over about `seconds`."""
        return steps_a_second(self._run, seconds) * int(self._envs.num_envs)

    def close(self) -> None:
        self._envs.close()


class BareLoop:
    """In a sandbox: envs, and nothing around them. As in Gymnasium's vector envs, a reset counts as a step."""

    def __init__(self, env_fn: Callable[[], gymnasium.Env[Any, Any]], count: int = 1) -> None:
        doing("the building of the env")
        self.envs = [env_fn() for _ in range(count)]
        self._actions = itertools.cycle(_draw(self.envs[0].action_space))
        doing("reset")
        for seed, env in enumerate(self.envs):
            env.reset(seed=seed)
        self._done: set[int] = set()
        self._turns = itertools.cycle(self.envs)

    def _run(self, steps: int) -> None:
        done = self._done
        for env, action in zip(itertools.islice(self._turns, steps), self._actions, strict=False):
            if done and id(env) in done:
                env.reset()
                done.remove(id(env))
            else:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    done.add(id(env))

    def rate(self, seconds: float) -> float:
        doing("stepping")
        return steps_a_second(self._run, seconds)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class MachineLimit:
    """One process for each usable core, or `workers` of them, each stepping its share of envs, talking to none."""

    def __init__(
        self,
        env_fn: Callable[[], gymnasium.Env[Any, Any]],
        workers: int | None = None,
        timeout: float | None = None,
        num_envs: int = 1,
        loop: Callable[..., object] = BareLoop,
    ) -> None:
        workers = workers or system.machine.usable_cores()
        self._sandbox = Sandbox(timeout, workers)
        with self._sandbox.group.closed_on_error():
            self._sandbox.keep(loop, env_fn, max(1, num_envs // workers))

    def rates(self, seconds: float) -> list[float]:
        """Env steps a second in each process, over about `seconds`."""
        return self._sandbox.use("rate", seconds)

    def rate(self, seconds: float) -> float:
        """The same, in all the processes together."""
        return sum(self.rates(seconds))

    def close(self) -> None:
        self._sandbox.close()
