"""Each episode's return and length so far, for the report of one that a restart cuts."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envherd._vector.buffers.rewards import RewardReader
from envherd._vector.engine.listeners import Envs, Listeners
from envherd._vector.engine.transports import Transport
from envherd._vector.replay.log import Progress


class Totals:
    def __init__(self, transport: Transport, listeners: Listeners) -> None:
        count = transport.layout.num_envs
        self._transport = transport
        self._next_step = transport.layout.autoreset is AutoresetMode.NEXT_STEP
        self._rewards = RewardReader()
        self._returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self._ended = np.zeros(count, bool)
        listeners.committed.append(self._committed)
        listeners.advanced.append(self._advanced)

    def _committed(self, envs: Envs, resetting: bool) -> None:
        buffer = self._transport.current
        rows = slice(None) if envs is None else envs
        rewards = self._rewards.read(buffer, rows)
        if rewards.ndim != self._returns.ndim:  # the first reward shows whether they are vectors
            self._returns = np.zeros((len(self._returns), *rewards.shape[1:]))
        ended = (buffer.terminations | buffer.truncations)[rows]
        going_on = ~(ended | (self._ended[rows] & self._next_step) | resetting)
        self._returns[rows] = ((self._returns[rows] + rewards).T * going_on).T
        self._lengths[rows] = (self._lengths[rows] + 1) * going_on
        self._ended[rows] = ended

    def _advanced(self, progress: Progress) -> None:
        if progress.totals is not None:
            for env, total, length in zip(progress.envs, *progress.totals, strict=True):
                self.set(env, total, length, ended=False)

    def of(self, env: int) -> tuple[Any, int]:
        total = self._returns[env]
        return total.copy() if total.ndim else float(total), int(self._lengths[env])

    def set(self, env: int, total: Any, length: int, ended: bool) -> None:
        """An env has been brought back to the middle of an episode."""
        if np.ndim(total) >= self._returns.ndim:  # the rewards are vectors
            self._returns = np.zeros((len(self._returns), *np.shape(total)))
        self._returns[env] = total
        self._lengths[env] = length
        self._ended[env] = ended
