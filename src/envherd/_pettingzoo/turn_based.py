"""`envherd.pettingzoo.TurnBased`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray

from envherd._pettingzoo.layer import GymnasiumLayer, one_space, require_kind

_BOARD = "observation"
_MASK = "action_mask"


class TurnBased(GymnasiumLayer):
    """A turn-based PettingZoo game as one Gymnasium env. Each step is one move, by whichever player is to move.

    An observation is `{"observation", "action_mask", "player"}` for the player to move, counted in `possible_agents`.
    The reward has one entry for each player. An episode ends when no player is left.

    So a whole match of `MultiEpisodeEnv` is one episode. It is terminated if all the players in its last position are,
    and otherwise truncated. A player that is out before the end gets no more turns. The info is that of the player to
    move.

    The mask comes from the game's observation or info. Without one, every move is legal. The actions must be
    `Discrete`, unless the game's observation space has an "action_mask". A vector env's `call`, `get_attr` and
    `set_attr` reach the game itself.

    Args:
        aec_env: a `pettingzoo.AECEnv` whose players all have the same spaces.

    Attributes:
        env: that game.
        possible_agents: the players, in the order in which `"player"` and the reward count them.
        reward_space: a `Box` of shape `(players,)`.
    """

    def __init__(self, aec_env: Any) -> None:
        require_kind(aec_env, "AECEnv", "TurnBased takes", "The reward needs every player")
        super().__init__(aec_env)
        self.possible_agents: list[Any] = list(aec_env.possible_agents)
        self._places = {agent: place for place, agent in enumerate(self.possible_agents)}
        self.action_space = self._common_space("action")
        observed = self._common_space("observation")
        # PettingZoo puts a mask either beside the observation, in a dict, or into the info.
        self._keys = list(observed.spaces) if isinstance(observed, spaces.Dict) else []
        self._mask_space = observed[_MASK] if _MASK in self._keys else _mask_space(self.action_space)  # type: ignore[index]
        players = len(self.possible_agents)
        self.observation_space = spaces.Dict(
            {
                _BOARD: self._without_mask(observed, spaces.Dict),
                _MASK: self._mask_space,
                "player": spaces.Discrete(players),
            }
        )
        self.reward_space = spaces.Box(-np.inf, np.inf, (players,), np.float64)
        self._playing = False

    def _common_space(self, kind: str) -> spaces.Space[Any]:
        space_of = getattr(self.env, f"{kind}_space")
        return one_space("TurnBased", kind, {agent: space_of(agent) for agent in self.possible_agents})

    def _without_mask(self, observed: Any, make_dict: Any) -> Any:
        """What goes under "observation". It serves for the game's space and for its values alike."""
        others = [key for key in self._keys if key != _MASK]
        if others == [_BOARD]:
            return observed[_BOARD]
        if _MASK in self._keys:
            return make_dict({key: observed[key] for key in others})
        return observed

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start a game. Returns the first player's observation and info."""
        super().reset(seed=seed)
        self.env.reset(seed=seed, options=options)
        self._playing = True
        self._pass_over_finished_players()
        return self._observe()

    def step(self, action: Any) -> tuple[dict[str, Any], NDArray[np.float64], bool, bool, dict[str, Any]]:
        """Make a move. Returns what the next player sees, and what this move earned each player."""
        if not self._playing:
            raise ResetNeeded("Cannot call step() before reset(), or after the game has ended")
        game = self.env
        game.step(action)
        rewards = np.zeros(len(self.possible_agents))
        for agent, reward in game.rewards.items():  # before a finished player's last turn clears them
            rewards[self._places[agent]] = reward
        self._pass_over_finished_players()
        if self._all_are_done():
            # The end is observed first, for the players' last turns leave no one to observe it.
            observation, info = self._observe()
            observation = copy.deepcopy(observation)
            terminated = all(game.terminations[agent] for agent in game.agents)
            self._take_last_turns()
            if self._all_are_done():
                self._playing = False
                return observation, rewards, terminated, not terminated, info
            self._pass_over_finished_players()  # the match goes on, with its next game
        observation, info = self._observe()
        return observation, rewards, False, False, info

    def _is_done(self, agent: Any) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _all_are_done(self) -> bool:
        return all(map(self._is_done, self.env.agents))

    def _pass_over_finished_players(self) -> None:
        """PettingZoo gives a player that is done one more turn, for the action None."""
        while not self._all_are_done() and self._is_done(self.env.agent_selection):
            self.env.step(None)

    def _take_last_turns(self) -> None:
        """Only these turns show whether the episode is over: at the last, `MultiEpisodeEnv` begins its next game."""
        for _ in range(len(self.env.agents)):
            if self.env.agents and self._all_are_done():
                self.env.step(None)

    def _observe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        agent = self.env.agent_selection
        observed = self.env.observe(agent)
        info = dict(self.env.infos.get(agent, {}))
        if _MASK in self._keys:
            mask = observed[_MASK]
        elif _MASK in info:
            mask = np.array(info[_MASK], np.int8)
        else:
            mask = np.ones(self._mask_space.shape or (), np.int8)
        observation = {_BOARD: self._without_mask(observed, dict), _MASK: mask, "player": np.int64(self._places[agent])}
        return observation, info


def _mask_space(action_space: spaces.Space[Any]) -> spaces.Space[Any]:
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(
            f"TurnBased cannot make an action mask for {action_space}. The game needs Discrete actions, or an "
            f'observation space that is a Dict with "action_mask".'
        )
    return spaces.Box(0, 1, (int(action_space.n),), np.int8)
