"""`envherd.pettingzoo.Simultaneous`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envherd._pettingzoo.agents import AgentsEnv
from envherd._pettingzoo.codec import REWARD, TERMINATED
from envherd._vector.buffers.rewards import AgentRewards
from envherd._vector.buffers.step_buffer import Array

_FLAGS = ("terminations", "truncations")


class Simultaneous(AgentsEnv):
    """A parallel PettingZoo env as one Gymnasium env. In each step, all agents that are present act at once.

    An observation is `{"observation": {agent: ...}, "agent_mask": ...}`, and an action is `{agent: ...}`. The mask,
    the reward and the infos `"terminations"` and `"truncations"` are arrays, with an entry for each possible agent.
    An absent agent observes zeros, and its action is dropped. An episode ends when no agent is left.

    Args:
        parallel_env: a `pettingzoo.ParallelEnv`.
        state: each observation also has the env's `state()`, under `"state"`.

    Attributes:
        env: that parallel env.
        possible_agents: the agents, in the order in which the mask, the reward and the flags count them.
        reward_space: a `Box` of shape `(agents,)`.
    """

    def __init__(self, parallel_env: Any, state: bool = False) -> None:
        super().__init__(parallel_env, "Simultaneous takes")
        if not isinstance(state, bool | np.bool_):
            raise TypeError(f"state must be True or False, got {state!r}")
        self.possible_agents: list[Any] = list(self._agents)
        count = len(self._agents)
        # Pairs, because Gymnasium would sort the keys of a dict.
        observed = [(agent, parallel_env.observation_space(agent)) for agent in self.possible_agents]
        parts = [("observation", spaces.Dict(observed)), ("agent_mask", spaces.Box(0, 1, (count,), np.bool_))]  # type: ignore[arg-type]
        self.observation_space = spaces.Dict([*parts, ("state", self._state_space())] if state else parts)
        self.action_space = spaces.Dict([(agent, parallel_env.action_space(agent)) for agent in self.possible_agents])
        self.reward_space = AgentRewards(-np.inf, np.inf, (count,), np.float64)
        self._with_state = state

    def _state_space(self) -> spaces.Space[Any]:
        space = getattr(self.env, "state_space", None)
        if not isinstance(space, spaces.Space):
            raise TypeError(
                f"state=True needs the env's `state_space`, but {self.env} has {space!r}. Give it the Gymnasium space "
                "of what its `state()` returns."
            )
        return space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Start an episode. The info has each agent's own, under its name."""
        super().reset(seed=seed)
        return self._present(*self._reset_agents(seed, options))

    def step(self, action: Any) -> tuple[dict[str, Any], Array, bool, bool, dict[Any, Any]]:
        """Step with the actions of the agents that the last mask showed. Those of the others may be left out."""
        if not self._acting:
            raise ResetNeeded("Cannot call step() before reset(), or when no agent is left")
        if not isinstance(action, Mapping):
            raise TypeError(f"an action must be a dict with an entry for each agent, got {action!r:.200}")
        if missing := [agent for agent in self._acting if agent not in action]:
            raise ValueError(f"the action lacks {missing}: every agent that `agent_mask` shows needs one")
        actions = {agent: action[agent] for agent in self._acting}
        observations, table, infos = self._step_agents(actions, self._new_full_table())
        observation, info = self._present(observations, table, infos)
        if self._acting:
            return observation, table[REWARD], False, False, info
        is_cut = bool((info["truncations"] & ~info["terminations"]).any())
        return observation, table[REWARD], not is_cut, is_cut, info

    def _present(self, observations: dict[Any, Any], table: Array, infos: Any) -> tuple[dict[str, Any], dict[Any, Any]]:
        """The observation and the info."""
        if not isinstance(infos, Mapping):
            raise TypeError(f"{self.env}'s infos must be a dict with an entry for each agent, got {infos!r:.200}")
        if taken := [name for name in _FLAGS if name in infos]:
            raise ValueError(f"{self.env}'s infos have the key {taken[0]!r}, where Simultaneous puts the agents' flags")
        for agent, blank in self._blanks.items():
            if observations[agent] is blank:
                observations[agent] = copy.deepcopy(blank)  # a wrapper or a policy may write to it
        terminations, truncations, mask = table[TERMINATED:].astype(bool)
        observation = {"observation": observations, "agent_mask": mask}
        if self._with_state:
            observation["state"] = self.env.state()
        # PettingZoo's envs give each agent the same dict on every step.
        own = {agent: copy.copy(info) for agent, info in infos.items()}
        return observation, {**own, "terminations": terminations, "truncations": truncations}
