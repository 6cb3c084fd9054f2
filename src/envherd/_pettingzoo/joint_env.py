"""Presents a PettingZoo parallel env to the engine as one Gymnasium env. This is the worker's side."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envherd._env.kinds import refusal
from envherd._pettingzoo.codec import ACTS_NEXT, REWARD, TABLE, TERMINATED, TRUNCATED, ActionCodec, Agent, flatten_infos
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.flavours import Flavour

AGENT_SPACES = "envherd_roster"


@dataclasses.dataclass(frozen=True)
class AgentSpaces:
    """An env's possible agents, in order, and their spaces. It reaches the caller as `metadata[AGENT_SPACES]`."""

    observation_spaces: dict[Agent, spaces.Space[Any]]
    action_spaces: dict[Agent, spaces.Space[Any]]
    state_space: spaces.Space[Any] | None
    metadata: dict[str, Any]


def _require_parallel(env: Any) -> None:
    import pettingzoo

    if not isinstance(env, pettingzoo.ParallelEnv):
        raise refusal("an env factory must return a pettingzoo.ParallelEnv", env)
    if not len(getattr(env, "possible_agents", ())):
        raise TypeError(f"{env} has no `possible_agents`. Batches need every agent that can join to be listed there.")


def _blank(space: spaces.Space[Any]) -> Any:
    """What an absent agent observes: zeros, or a sample where the space has no such thing."""
    parts = [leaf.space for leaf in leaves(space)]
    return nest(space, (np.zeros(part.shape or (), part.dtype) if is_array(part) else part.sample() for part in parts))


class JointEnv(gymnasium.Env[dict[Any, Any], Any]):
    """Its observation holds each agent's, and under TABLE their rewards, flags and mask.

    It terminates when no agent is left, and never truncates: so a truncation is always a restart.
    """

    def __init__(self, env: Any) -> None:
        _require_parallel(env)
        self.env = env
        self._agents = agents = list(env.possible_agents)
        self._places = {agent: place for place, agent in enumerate(agents)}
        agent_spaces = AgentSpaces(
            {agent: env.observation_space(agent) for agent in agents},
            {agent: env.action_space(agent) for agent in agents},
            getattr(env, "state_space", None),
            dict(getattr(env, "metadata", {})),
        )
        table = spaces.Box(-np.inf, np.inf, (4, len(agents)), np.float64)
        parts: list[tuple[Any, spaces.Space[Any]]] = [(TABLE, table), *agent_spaces.observation_spaces.items()]
        self.observation_space = spaces.Dict(parts)
        self._codec = ActionCodec(agent_spaces.action_spaces)
        self.action_space = self._codec.space
        self.render_mode = getattr(env.unwrapped, "render_mode", None)
        self.metadata = {"envherd_pack": agent_spaces.metadata.get("envherd_pack"), AGENT_SPACES: agent_spaces}
        self._blanks = {agent: _blank(space) for agent, space in agent_spaces.observation_spaces.items()}
        self._acting: list[Agent] | None = None
        # The table of a step in which every agent goes on. Only its rewards change.
        self._full_table = np.zeros((4, len(agents)))
        self._full_table[ACTS_NEXT] = 1
        self._full_rewards = self._full_table[REWARD].data

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.env}'s reset must return (observations, infos), got {repr(result)[:200]}")
        self._acting = []
        observations, infos = result
        return self._observe(observations, {}, {}, {}), flatten_infos(infos, self._places)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        acting = self._acting
        places = self._places
        env = self.env
        if acting is None:
            raise ResetNeeded("Cannot call step() before reset()")
        if type(action) is dict:
            result = env.step({agent: action[agent] for agent in acting})
        else:
            record = self._codec.decode(action)
            result = env.step({agent: record[places[agent]] for agent in acting})
        try:
            observations, rewards, terminations, truncations, infos = result
        except (TypeError, ValueError):
            raise TypeError(
                f"{env}'s step must return (observations, rewards, terminations, truncations, infos), "
                f"got {repr(result)[:200]}"
            ) from None
        try:
            if acting == self._agents == env.agents and not (any(terminations.values()) or any(truncations.values())):
                for agent, place in places.items():
                    self._full_rewards[place] = rewards[agent]
                return {**observations, TABLE: self._full_table}, 0.0, False, False, flatten_infos(infos, places)
        except (KeyError, TypeError, ValueError):
            pass  # the general way copes, or says what is wrong
        observation = self._observe(observations, rewards, terminations, truncations)
        return observation, 0.0, not self._acting, False, flatten_infos(infos, places)

    def _observe(self, observations: Any, *scalars: Any) -> dict[Any, Any]:
        """The observation when agents may have come or gone. Also notes which agents act next."""
        result = dict(self._blanks)
        table = np.zeros((4, len(self._agents)))
        alive = dict.fromkeys(self.env.agents)
        present = dict.fromkeys(self._acting or ()) | alive
        acting: dict[Any, Any] = {}
        for agent in present:
            if agent not in self._places:
                raise ValueError(f"{self.env} has the agent {agent!r}, which is not among its `possible_agents`")
            column = table[:, self._places[agent]]
            for row, (name, values) in enumerate(zip(("reward", "termination", "truncation"), scalars, strict=True)):
                value = np.asarray(values.get(agent, 0))
                if value.size != 1 or value.dtype.kind not in "biuf":
                    raise TypeError(f"the {name} of agent {agent!r} must be one number, got {values[agent]!r}")
                column[row] = value.item()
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
        result[TABLE] = table
        return result

    def close(self) -> None:
        self.env.close()


def owner_of(env: Any, name: str) -> Any:
    """The outermost wrapper, or the env itself, that has an attribute."""
    layer = env
    while layer is not None:
        if name in vars(layer) or hasattr(type(layer), name):
            return layer
        layer = vars(layer).get("env", vars(layer).get("aec_env"))
    return env.unwrapped if hasattr(env.unwrapped, name) else env


def call(joint: JointEnv, name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    found = getattr(owner_of(joint.env, name), name)
    return found(*arguments[0], **arguments[1]) if callable(found) else found


def assign(joint: JointEnv, name: str, value: Any) -> None:
    setattr(owner_of(joint.env, name), name, value)


PETTINGZOO = Flavour("pettingzoo", JointEnv, {"set_attr": assign, "configure": call}, call)
