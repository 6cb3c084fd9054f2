"""What a player answers, and what its agents are told when it is lost."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from envherd._runtime.ipc.channel import Payload


class UnityStep(dict[str, tuple[DecisionSteps, TerminalSteps]]):
    """One env's step: what `UnityEnvironment.get_steps` returns, by behavior name.

    Attributes:
        env_id: the env's index.
        worker_restarted: the player was lost, and these decision steps are the first of a new one.
    """

    __module__ = "envherd.unity"
    env_id: int
    worker_restarted: bool


class ActiveAgents:
    """The agents of one env that are in the middle of an episode."""

    def __init__(self, env: int) -> None:
        self._env = env
        # The reply that holds each agent's last observation. Not every agent is in every reply.
        self._replies: dict[str, dict[int, Payload]] = {}
        self._deciding: dict[str, int] | None = None

    def clear(self) -> None:
        self._replies.clear()

    def note(self, step: UnityStep, reply: Payload) -> None:
        self._deciding = {}
        for behavior, (decisions, terminals) in step.items():
            replies = self._replies.setdefault(behavior, {})
            for agent in terminals.agent_id.tolist():
                replies.pop(agent, None)
            replies.update(dict.fromkeys(decisions.agent_id.tolist(), reply))
            self._deciding[behavior] = len(decisions.agent_id)

    def interrupt(self, step: UnityStep, specs: Mapping[str, Any]) -> None:
        """End every agent's episode in `step`: interrupted, with no reward and its last observation."""
        for behavior, replies in self._replies.items():
            if not replies:
                continue
            distinct = {id(reply): reply for reply in replies.values()}
            decisions = {key: pickle.loads(reply)[0][behavior][0] for key, reply in distinct.items()}
            last = [decisions[id(reply)][agent] for agent, reply in replies.items()]
            terminals = TerminalSteps(
                obs=[np.stack(sensor) for sensor in zip(*(each.obs for each in last), strict=True)],
                reward=np.zeros(len(last), np.float32),
                interrupted=np.ones(len(last), bool),
                agent_id=np.array(list(replies), np.int32),
                group_id=[each.group_id for each in last],
                group_reward=np.zeros(len(last), np.float32),
            )
            step[behavior] = step[behavior][0] if behavior in step else DecisionSteps.empty(specs[behavior]), terminals
        self.clear()

    def checked(self, actions: Any, specs: Mapping[str, Any]) -> dict[str, Any]:
        """The actions to send, or the error that says how they do not fit the agents that asked for them."""
        if self._deciding is None:
            raise RuntimeError("call reset() before the first step")
        if not isinstance(actions, Mapping):
            raise TypeError(
                f"the actions of env {self._env} must be a dict of an ActionTuple for each behavior, "
                f"got {repr(actions)[:200]}"
            )
        for behavior, action in actions.items():
            where = f"the actions of {behavior!r} in env {self._env}"
            if behavior not in specs:
                raise ValueError(f"{where} are for no known behavior: there are {list(specs)}")
            if not isinstance(action, ActionTuple):
                raise TypeError(f"{where} must be an ActionTuple, got {repr(action)[:200]}")
            spec = specs[behavior].action_spec
            agents = self._deciding.get(behavior, 0)
            needed = (agents, spec.continuous_size), (agents, spec.discrete_size)
            given = getattr(action.continuous, "shape", None), getattr(action.discrete, "shape", None)
            if given != needed:
                raise ValueError(
                    f"{where} must have a row for each of the {agents} agents in its last decision steps: "
                    f"continuous {needed[0]} and discrete {needed[1]}, got {given[0]} and {given[1]}"
                )
        return {behavior: action for behavior, action in actions.items() if self._deciding.get(behavior)}
