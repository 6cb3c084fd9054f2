"""Presents a PettingZoo parallel env to the engine, for `ParallelVectorEnv` and `AgentVecEnv`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envherd._pettingzoo.agents import AgentsEnv
from envherd._pettingzoo.codec import FINAL_STATE, REWARD, TABLE, ActionCodec, Agent, flatten_infos
from envherd._pettingzoo.layer import owner_of
from envherd._vector import flavours
from envherd._vector.buffers.layout import EnvDescription
from envherd._vector.worker.layers import layers

AGENT_SPACES = "envherd_roster"


@dataclasses.dataclass(frozen=True)
class AgentSpaces:
    """An env's possible agents, in order, and their spaces. It reaches the caller as `metadata[AGENT_SPACES]`."""

    observation_spaces: dict[Agent, spaces.Space[Any]]
    action_spaces: dict[Agent, spaces.Space[Any]]
    state_space: spaces.Space[Any] | None
    metadata: dict[str, Any]


def common_spaces(descriptions: Sequence[EnvDescription]) -> AgentSpaces:
    """In the caller. Raises unless all envs have the same."""
    per_env: list[AgentSpaces] = [each.metadata[AGENT_SPACES] for each in descriptions]
    first, *others = per_env
    for env, other in enumerate(others, 1):
        agents = list(first.action_spaces)
        theirs = list(other.action_spaces)
        if agents != theirs:
            raise RuntimeError(f"the envs' possible_agents must be equal: env 0 has {agents}, env {env} has {theirs}")
        for kind in ("observation", "action"):
            for agent in agents:
                space, another = (getattr(agent_spaces, f"{kind}_spaces")[agent] for agent_spaces in (first, other))
                if space != another:
                    raise RuntimeError(
                        f"the {kind} space of {agent!r} must be the same in every env: "
                        f"env 0 has {space}, env {env} has {another}"
                    )
    return first


class JointEnv(AgentsEnv):
    """Its observation holds each agent's, and under TABLE their rewards, flags and mask.

    It terminates when no agent is left, and never truncates: so a truncation is always a restart.
    With `final_state`, an episode's last observation also has FINAL_STATE, which only a same-step autoreset passes on.
    """

    def __init__(self, env: Any, final_state: bool = False) -> None:
        super().__init__(env, "an env factory must return")
        agent_spaces = AgentSpaces(
            {agent: env.observation_space(agent) for agent in self._agents},
            {agent: env.action_space(agent) for agent in self._agents},
            getattr(env, "state_space", None),
            self.metadata,
        )
        self._full_table = self._new_full_table()
        table = spaces.Box(-np.inf, np.inf, self._full_table.shape, np.float64)
        parts: list[tuple[Any, spaces.Space[Any]]] = [(TABLE, table), *agent_spaces.observation_spaces.items()]
        self.observation_space = spaces.Dict(parts)
        self._codec = ActionCodec(agent_spaces.action_spaces)
        self.action_space = self._codec.space
        self.metadata = {"envherd_pack": agent_spaces.metadata.get("envherd_pack"), AGENT_SPACES: agent_spaces}
        self._gives_final_state = final_state

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def _owner(self, name: str) -> Any:
        """Never this layer, which the user does not know of."""
        return owner_of(self.env, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._full_table[REWARD] = 0  # or a replay, which lacks the last episode's, would not count as restored
        observation, table, infos = self._reset_agents(seed, options)
        observation[TABLE] = table
        return observation, flatten_infos(infos, self._places)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        acting = self._acting
        places = self._places
        if acting is None:
            raise ResetNeeded("Cannot call step() before reset()")
        if type(action) is dict:
            actions = {agent: action[agent] for agent in acting}
        else:
            record = self._codec.decode(action)
            actions = {agent: record[places[agent]] for agent in acting}
        observation, table, infos = self._step_agents(actions, self._full_table)
        observation[TABLE] = table
        is_over = not self._acting
        if is_over and self._gives_final_state:
            self._add_final_state(observation)
        return observation, 0.0, is_over, False, flatten_infos(infos, places)

    def _add_final_state(self, observation: dict[Any, Any]) -> None:
        """Nobody may want it, so an env that has none must still run."""
        try:
            observation[FINAL_STATE] = self.env.state()
        except NotImplementedError:
            pass
        except Exception as error:
            text = f"envherd: there is no `final_state`, for the env's state() raised {error!r} once no agent was left."
            warnings.warn(text, RuntimeWarning, stacklevel=1)


def render_mode(joint: JointEnv) -> Any:
    """SB3 asks every env for it, and PettingZoo's need not have one."""
    return getattr(owner_of(joint.env, "render_mode"), "render_mode", None)


def is_wrapped(joint: JointEnv, wrapper: type) -> bool:
    *wrappers, _ = layers(joint.env)
    return any(isinstance(layer, wrapper) for layer in wrappers)


PETTINGZOO = flavours.Flavour(
    "pettingzoo", JointEnv, {"set_attr": flavours.set_attr, "configure": flavours.call}, flavours.call
)
