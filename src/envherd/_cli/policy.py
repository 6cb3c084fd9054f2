"""Measures env steps a second while a torch policy chooses the actions. The networks have CleanRL's shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from envherd._cli.rates import steps_a_second
from envherd._cli.sandbox import doing
from envherd._cli.target import TargetError


def make_policy(observed: spaces.Space[Any], actions: spaces.Space[Any]) -> Callable[[Any], Any]:
    """Two layers of 64, or the Nature CNN for images, with a sampled action."""
    if not isinstance(observed, spaces.Box) or not isinstance(actions, spaces.Box | spaces.Discrete):
        raise TargetError(f"--policy needs Box observations and Box or Discrete actions, got {observed} and {actions}")
    torch.manual_seed(0)
    shape = observed.shape
    outputs = spaces.flatdim(actions)
    image = len(shape) == 3 and sorted(shape)[1] >= 36
    channels_last = shape[-1] < shape[0]
    if image:
        layers = [
            nn.Conv2d(min(shape), 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
        ]
        network = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(512), nn.ReLU(), nn.Linear(512, outputs))
    else:
        layers = [nn.Flatten(), nn.Linear(spaces.flatdim(observed), 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        network = nn.Sequential(*layers, nn.Linear(64, outputs))

    def act(observations: Any) -> Any:
        with torch.no_grad():
            inputs = torch.as_tensor(observations, dtype=torch.float32)
            output = network((inputs.permute(0, 3, 1, 2) if channels_last else inputs) / 255 if image else inputs)
            if isinstance(actions, spaces.Discrete):
                return torch.distributions.Categorical(logits=output).sample().numpy() + actions.start  # type: ignore[no-untyped-call]
            sample = torch.distributions.Normal(output, torch.ones_like(output)).sample()  # type: ignore[no-untyped-call]
            return np.clip(sample.numpy().reshape(-1, *actions.shape), actions.low, actions.high)

    return act


class PolicyMeter:
    """Steps a vector env, Gymnasium's kind or SB3's, with that policy. It resets the env, and closes it."""

    def __init__(self, envs: Any, threads: int) -> None:
        self._envs = envs
        self.threads = threads
        if hasattr(envs, "single_action_space"):
            self._act = make_policy(envs.single_observation_space, envs.single_action_space)
            self._observations = envs.reset(seed=0)[0]
        else:
            self._act = make_policy(envs.observation_space, envs.action_space)
            self._observations = envs.reset()

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self._observations = self._envs.step(self._act(self._observations))[0]

    def rate(self, seconds: float, threads: int | None = None) -> float:
        """Env steps a second, over about `seconds`."""
        torch.set_num_threads(threads or self.threads)
        return steps_a_second(self._run, seconds) * int(self._envs.num_envs)

    def tune(self, seconds: float, most: int) -> int:
        """From now on use one thread or `most`, whichever is faster."""
        rates = [[self.rate(seconds, threads) for threads in (1, most)] for _ in range(3)]
        self.threads = (1, most)[int(np.median(rates, axis=0).argmax())]
        return self.threads

    def close(self) -> None:
        self._envs.close()


class PlainLoop(PolicyMeter):
    """In a sandbox: one core's share of the limit, which is a plain loop with a policy of its own."""

    def __init__(self, env_fn: Callable[[], gymnasium.Env[Any, Any]], count: int) -> None:
        doing("the building of the env")
        super().__init__(gymnasium.vector.SyncVectorEnv([env_fn] * count), threads=1)
