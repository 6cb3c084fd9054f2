"""Follows a parallel env's agents as they join and leave. `JointEnv` and `Simultaneous` present the result."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._pettingzoo.codec import ACTS_NEXT, REWARD, TERMINATED, TRUNCATED, Agent
from envherd._pettingzoo.layer import GymnasiumLayer, require_kind
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.buffers.step_buffer import Array


def _fixed_sample(space: spaces.Space[Any]) -> Any:
    """The same in every process."""
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def _blank(space: spaces.Space[Any]) -> Any:
    """What an absent agent observes: zeros, or a sample where the space has no such thing."""
    parts = [leaf.space for leaf in leaves(space)]
    blanks = (np.zeros(part.shape or (), part.dtype) if is_array(part) else _fixed_sample(part) for part in parts)
    return nest(space, blanks)


def _number(name: str, values: Mapping[Agent, Any], agent: Agent) -> Any:
    value = np.asarray(values.get(agent, 0))
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise TypeError(f"the {name} of agent {agent!r} must be one number, got {values[agent]!r}")
    return value.item()


class AgentsEnv(GymnasiumLayer):
    """Gives every possible agent an observation, and a column in a table with the rows that `codec.py` names.

    Saved states hold checksums of these attributes by name, and would not be restored after a change of name.
    """

    def __init__(self, env: Any, wanted: str) -> None:
        """`wanted` begins the error for another kind of env."""
        require_kind(env, "ParallelEnv", wanted, "Batches need every agent that can join")
        super().__init__(env)
        self._agents = list(env.possible_agents)
        self._places = {agent: place for place, agent in enumerate(self._agents)}
        self._blanks = {agent: _blank(env.observation_space(agent)) for agent in self._agents}
        self._acting: list[Agent] | None = None  # None until a reset

    def _reset_agents(self, seed: int | None, options: dict[str, Any] | None) -> tuple[dict[Any, Any], Array, Any]:
        """The observations, the table and the infos."""
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.env}'s reset must return (observations, infos), got {repr(result)[:200]}")
        self._acting = []
        observations, infos = result
        return *self._observe(observations, {}, {}, {}), infos

    def _step_agents(self, actions: dict[Agent, Any], full_table: Array) -> tuple[dict[Any, Any], Array, Any]:
        """As `_reset_agents`. If every agent goes on, the table is `full_table`, with this step's rewards in it."""
        env = self.env
        result = env.step(actions)
        try:
            observations, rewards, terminations, truncations, infos = result
        except (TypeError, ValueError):
            raise TypeError(
                f"{env}'s step must return (observations, rewards, terminations, truncations, infos), "
                f"got {repr(result)[:200]}"
            ) from None
        agents = self._agents
        try:
            if self._acting == agents == env.agents and not (any(terminations.values()) or any(truncations.values())):
                cells = full_table.data  # unlike the array, it refuses None and text
                for agent, place in self._places.items():
                    cells[REWARD, place] = rewards[agent]
                return {agent: observations[agent] for agent in agents}, full_table, infos
        except (KeyError, TypeError, ValueError):
            pass  # the general way copes, or says what is wrong
        return *self._observe(observations, rewards, terminations, truncations), infos

    def _new_full_table(self) -> Array:
        table = np.zeros((4, len(self._agents)))
        table[ACTS_NEXT] = 1
        return table

    def _observe(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> tuple[dict[Any, Any], Array]:
        """The observations and the table when agents may have come or gone. Also notes which agents act next."""
        result = dict(self._blanks)
        table = np.zeros((4, len(self._agents)))
        table[REWARD] = [_number("reward", rewards, agent) for agent in self._agents]  # an absent one may be paid too
        alive = dict.fromkeys(self.env.agents)
        present = dict.fromkeys(self._acting or ()) | alive
        acting: dict[Any, Any] = {}
        for agent in present:
            if agent not in self._places:
                raise ValueError(f"{self.env} has the agent {agent!r}, which is not among its `possible_agents`")
            column = table[:, self._places[agent]]
            column[TERMINATED] = _number("termination", terminations, agent)
            column[TRUNCATED] = _number("truncation", truncations, agent)
            if agent in alive and not (column[TERMINATED] or column[TRUNCATED]):
                column[ACTS_NEXT] = 1
                acting[agent] = None
            elif not column[TRUNCATED]:
                column[TERMINATED] = 1  # also one that left without a word: its episode is over
            if agent in observations:
                result[agent] = observations[agent]
            elif column[ACTS_NEXT]:
                raise ValueError(f"{self.env} returned no observation for {agent!r}, which is among its `agents`")
        self._acting = [agent for agent in alive if agent in acting]
        return result, table
