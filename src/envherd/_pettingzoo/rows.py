"""Turns the engine's results, which have a row for each env, into `AgentVecEnv`'s, with a row for each agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envherd._pettingzoo.codec import (
    ACTS_NEXT,
    REWARD,
    TABLE,
    TERMINATED,
    TRUNCATED,
    ActionCodec,
    Agent,
    infos_by_place,
    last_table,
)
from envherd._pettingzoo.joint_env import AgentSpaces
from envherd._pettingzoo.layer import one_space
from envherd._runtime.serialization.arrays import with_numpy
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import StepInfos, Tables
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.buffers.step_buffer import Array, StepBuffer

Infos = list[dict[Any, Any]]


class AgentRows:
    """Row `env * len(agents) + place` belongs to `agents[place]` of that env.

    All rows of an env end together, when no agent is left. Until then, an absent agent's row observes zeros.
    """

    def __init__(self, agent_spaces: AgentSpaces, num_envs: int) -> None:
        self.observation_space = one_space("AgentVecEnv", "observation", agent_spaces.observation_spaces)
        self.action_space = one_space("AgentVecEnv", "action", agent_spaces.action_spaces)
        self.agents = list(agent_spaces.action_spaces)
        self.count = num_envs * len(self.agents)
        self._num_envs = num_envs
        self._codec = ActionCodec(agent_spaces.action_spaces)
        self._leaves = leaves(self.observation_space)
        if others := [leaf.space for leaf in self._leaves if not is_array(leaf.space)]:
            raise ValueError(f"SB3 takes only observations that are made of arrays, but the agents observe {others[0]}")

    def env_of(self, row: int) -> int:
        return row // len(self.agents)

    def _rows_of(self, env: int) -> slice:
        return slice(env * len(self.agents), (env + 1) * len(self.agents))

    def check_options(self, options: Sequence[dict[str, Any]]) -> None:
        if len(options) != self.count:
            raise ValueError(f"a list of options must have one for each of {self.count} rows, got {len(options)}")
        for env in range(self._num_envs):
            first, *others = options[self._rows_of(env)]
            if not all(data_equivalence(first, other, exact=True) for other in others if other is not first):
                raise ValueError(f"env {env} has one reset, so its rows must all have the same options")

    def encode(self, actions: Any) -> Any:
        """A row of bytes for each env. Where actions have no such form, a dict for each env."""
        actions = with_numpy(actions)
        if type(actions) is not np.ndarray or actions.shape[:1] != (self.count,):
            return self._split(actions)
        width = len(self.agents)
        encoded = self._codec.encode([actions[place::width] for place in range(width)], self._num_envs)
        return self._split(actions) if encoded is None else encoded

    def _split(self, actions: Any) -> list[Mapping[Agent, Any]]:
        try:
            each = checks.split_actions(None, actions, self.count)
        except ValueError as error:
            raise ValueError(f"{error}. AgentVecEnv counts each agent of each env as an env.") from None
        return [dict(zip(self.agents, each[self._rows_of(env)], strict=True)) for env in range(self._num_envs)]

    def observations(self, buffer: StepBuffer) -> Any:
        by_agent = buffer.observations(copy=False)
        batches = []
        for leaf in self._leaves:
            stacked = np.stack([leaf.pick(by_agent[agent], 0) for agent in self.agents], axis=1)
            batches.append(stacked.reshape(self.count, *stacked.shape[2:]))
        return nest(self.observation_space, iter(batches))

    def mask(self, buffer: StepBuffer) -> Array:
        return buffer.observed[0][:, ACTS_NEXT].astype(bool).ravel()

    def infos(self, tables: Tables) -> Infos:
        rows: Infos = [{} for _ in range(self.count)]
        for env, flat in infos.as_dicts(tables):
            rows[self._rows_of(env)] = infos_by_place(flat, len(self.agents))
        return rows

    def step(self, buffer: StepBuffer, report: StepInfos, reset_infos: Infos) -> tuple[Any, Array, Array, Infos]:
        """What SB3's `step` returns. The rows that have begun a new episode get their `reset_infos`."""
        rewards = buffer.observed[0][:, REWARD].astype(np.float32)
        step_infos = self.infos(report.infos)
        for info in step_infos:
            info["TimeLimit.truncated"] = False
        final_infos = self.infos(report.final_infos) if report.final_observations else []
        for env, holder in infos.as_dicts(report.final_observations):
            final = holder["obs"]
            table = last_table(final[TABLE], lost=buffer.truncations[env])
            rewards[env] = table[REWARD]
            for place, agent in enumerate(self.agents):
                row = self._rows_of(env).start + place
                reset_infos[row] = step_infos[row]
                del reset_infos[row]["TimeLimit.truncated"]
                step_infos[row] = info = final_infos[row]
                info["TimeLimit.truncated"] = bool(table[TRUNCATED, place] and not table[TERMINATED, place])
                info["terminal_observation"] = final[agent]
        dones = np.repeat(buffer.terminations | buffer.truncations, len(self.agents))
        return self.observations(buffer), rewards.ravel(), dones, step_infos
