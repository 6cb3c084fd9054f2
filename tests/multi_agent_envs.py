"""PettingZoo envs for tests. Workers import this module too."""

import numpy as np
import pettingzoo
from gymnasium import spaces
from support import segfault


class Relay(pettingzoo.ParallelEnv):
    """Unlike agents that overlap: "first" runs steps 1-2, "second" 1-4, and 7 joins at step 3 and is truncated at 5.

    Each agent's info shows the action that it was given. It goes on paying absent agents.
    """

    metadata = {"name": "relay", "envherd_pack": True}
    possible_agents = ["first", "second", 7]
    state_space = spaces.Box(0, 9, (2,))
    render_mode = None

    def __init__(self, odd=False):
        self.wage, self.crash_at, self.spoil = 1.0, None, None
        self._observed = {
            "first": spaces.Box(-9, 9, (3,)),
            "second": spaces.Dict({"clock": spaces.Discrete(9), "view": spaces.Box(0, 255, (2, 2), np.uint8)}),
            7: spaces.Text(4) if odd else spaces.Discrete(9),
        }
        self._acted = {
            "first": spaces.Discrete(4),
            "second": spaces.Box(-1, 1, (2,)),
            7: spaces.Dict({"aim": spaces.Discrete(3)}) if odd else spaces.MultiDiscrete([3, 3]),
        }

    def observation_space(self, agent):
        return self._observed[agent]

    def action_space(self, agent):
        return self._acted[agent]

    def _observations(self):
        return {
            "first": self.rng.uniform(-1, 1, 3).astype(np.float32),
            "second": {"clock": self.clock, "view": self.rng.integers(1, 255, (2, 2), np.uint8)},
            7: f"t{self.clock}" if isinstance(self._observed[7], spaces.Text) else self.clock,
        }

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.clock, self.agents = (options or {}).get("clock", 0), ["first", "second"]
        return self._observations(), {"first": {"began": True}, "second": {}}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.clock += 1
        if self.clock == self.crash_at:
            segfault()
        terminations = {"first": self.clock >= 2, "second": self.clock >= 4, 7: False}
        truncations = {"first": False, "second": False, 7: self.clock >= 5}
        here = self.agents + [7] * (self.clock == 3)
        self.agents = [agent for agent in here if not (terminations[agent] or truncations[agent])]
        infos = {agent: {"action": action} for agent, action in actions.items()}
        rewards = dict.fromkeys(self.possible_agents, self.wage * self.clock)
        result = [self._observations(), rewards, terminations, truncations, infos]
        if self.spoil:
            self.spoil(self, result)
        return tuple(result)

    def state(self):
        return np.array([self.clock, len(self.agents)], np.float32)


def world_comm():
    """Six agents with four kinds of observation and action."""
    from mpe2 import simple_world_comm_v3

    return simple_world_comm_v3.parallel_env(max_cycles=12)


def zombies():
    """Agents die one by one."""
    from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies

    return knights_archers_zombies.parallel_env(spawn_delay=2, max_zombies=20)


def spread():
    """Three agents with the same spaces."""
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=7)


class Shifts(pettingzoo.ParallelEnv):
    """Like agents that leave and come back at random, until all have left or eight steps have passed."""

    metadata = {"name": "shifts"}
    possible_agents = ["zoe", "max", "ada"]
    state_space = spaces.Box(0, 9, (1,))
    wage = 1.0

    def observation_space(self, agent):
        return spaces.Box(1, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _observe(self, agents):
        return {agent: self.rng.uniform(1, 9, 2).astype(np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.clock, self.agents = (options or {}).get("clock", 0), ["zoe", "ada"]
        return self._observe(self.agents), {agent: {"began": self.clock} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.clock += 1
        chance = 0.3 * (self.clock < 8)
        here = [agent for agent in self.possible_agents if agent in self.agents or self.rng.random() < chance]
        terminations = {agent: agent in actions and self.rng.random() < 0.15 * (1 + actions[agent]) for agent in here}
        truncations = dict.fromkeys(here, self.clock >= 8)
        self.agents = [agent for agent in here if not (terminations[agent] or truncations[agent])]
        rewards = {agent: self.wage * (self.rng.random() + int(actions.get(agent, 0))) for agent in here}
        return self._observe(here), rewards, terminations, truncations, {agent: {"at": self.clock} for agent in here}

    def state(self):
        return np.array([self.clock], np.float32)


class PlainLoop:
    """The oracle: one env, stepped as PettingZoo's manual does, with its results laid out for every possible agent."""

    def __init__(self, make, seed):
        self.env = make()
        self.agents = self.env.possible_agents
        self.reset(seed)

    def _note(self, observations, infos):
        blanks = {agent: np.zeros_like(self.env.observation_space(agent).low) for agent in self.agents}
        self.observations = blanks | {agent: np.array(seen) for agent, seen in observations.items()}
        self.infos = infos
        self.mask = np.array([agent in self.env.agents for agent in self.agents])

    def reset(self, seed=None):
        self._note(*self.env.reset(seed=seed))

    def step(self, actions):
        """Returns the rewards, terminations and truncations."""
        observations, *scalars, infos = self.env.step({agent: actions[agent] for agent in self.env.agents})
        self._note(observations, infos)
        return [np.array([values.get(agent, 0) for agent in self.agents]) for values in scalars]
