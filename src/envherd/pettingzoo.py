"""PettingZoo's parallel envs and turn-based games on envherd's workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from envherd._extras import requires
from envherd._pettingzoo import joint_env
from envherd._pettingzoo.codec import (
    ACTS_NEXT,
    FINAL_STATE,
    REWARD,
    TABLE,
    TERMINATED,
    ActionCodec,
    Agent,
    last_table,
    nest_infos,
)
from envherd._pettingzoo.registry import RegisteringAdapter
from envherd._pettingzoo.simultaneous import Simultaneous
from envherd._pettingzoo.turn_based import TurnBased
from envherd._runtime.options import Options, VectorArgs
from envherd._runtime.serialization.arrays import with_numpy
from envherd._runtime.supervision.front_end import single_threaded
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.leaves import is_array
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.front_end import EngineFrontEnd

with requires("pettingzoo", "pettingzoo", "envherd.pettingzoo"):
    import pettingzoo as _pettingzoo

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ParallelVectorEnv", "Simultaneous", "TurnBased"]

_Batches = dict[Any, Any]


@single_threaded
class ParallelVectorEnv(EngineFrontEnd):
    """Runs PettingZoo parallel envs in supervised workers. Each value is `{agent: batch over envs}`.

    Rewards are float64 and flags are bool. Each agent's info is a Gymnasium vector info, in which each key `k` has a
    mask `_k`. What an env returns for an absent agent is ignored, except its reward and its info.
    Workers know the ids that you registered with PettingZoo. What follows an episode's end depends on
    `autoreset_mode`:

    - "NextStep": every mask is false for that env. The next step ignores its actions and resets it, with rewards of 0.
    - "SameStep": the step returns the old episode's rewards and flags, with the new one's observations and mask. The
      agents that ended on that step have `final_obs` and `final_info` in their infos.
    - "Disabled": call `reset(options={"reset_mask": mask})` before the next step.

    When a restart cuts an episode, each agent that was acting is truncated, with a reward of 0 and its last good
    observation. Every agent's info then has `worker_restarted`.

    Args:
        env_fns: functions that each make one `pettingzoo.ParallelEnv`. They are called in the workers.
        autoreset_mode: an `AutoresetMode`, or its value. An episode ends when no agent is left.
        shared_memory: False sends observations inside the replies instead.
        copy: False returns views of the observations, which are valid until the next step or reset.
        num_workers: as for `envherd.VectorEnv`. "auto" also packs mpe2's envs, and PettingZoo's cooperative Pong,
            Knights Archers Zombies, Multiwalker, Pursuit and rock paper scissors.
        **options: `timeout`, `max_restarts` and the other options in docs/reference.md.

    Attributes:
        agent_mask: for each agent, the envs in which it acts on the next step.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], _pettingzoo.ParallelEnv[Any, Any, Any]]],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        shared_memory: bool = True,
        copy: bool = True,
        num_workers: int | Literal["auto"] = "auto",
        **options: Unpack[VectorArgs],
    ) -> None:
        self.autoreset_mode = checks.autoreset_mode(autoreset_mode)
        self.copy = copy
        adapter = RegisteringAdapter(final_state=self.autoreset_mode is AutoresetMode.SAME_STEP)
        engine = Engine(
            env_fns,
            num_workers,
            Options.parse(options, VectorArgs),
            joint_env.PETTINGZOO._replace(adapt=adapter),
        )
        with self._starting(engine):
            self._spaces = agent_spaces = joint_env.common_spaces(engine.descriptions)
            engine.attach(engine.descriptions[0].observation_space, self.autoreset_mode, shared_memory)
        self.num_envs = engine.num_envs
        self.num_workers = engine.num_workers
        self._agents = tuple(agent_spaces.action_spaces)
        self.possible_agents: list[Any] = list(self._agents)
        self.metadata = {**agent_spaces.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = engine.descriptions[0].render_mode
        self.single_state_space = agent_spaces.state_space
        self.agent_mask: dict[Any, Array] = {agent: np.zeros(self.num_envs, bool) for agent in self._agents}
        self._observation_spaces, self._action_spaces = (
            {agent: batch_space(space, self.num_envs) for agent, space in spaces.items()}
            for spaces in (agent_spaces.observation_spaces, agent_spaces.action_spaces)
        )
        self._codec = ActionCodec(agent_spaces.action_spaces)
        self._all_arrays = all(map(is_array, agent_spaces.observation_spaces.values()))

    def single_observation_space(self, agent: Agent) -> Space[Any]:
        """An agent's observation space in one env."""
        return self._spaces.observation_spaces[agent]

    def single_action_space(self, agent: Agent) -> Space[Any]:
        """An agent's action space in one env."""
        return self._spaces.action_spaces[agent]

    def observation_space(self, agent: Agent) -> Space[Any]:
        """The space of an agent's batches of observations."""
        return self._observation_spaces[agent]

    def action_space(self, agent: Agent) -> Space[Any]:
        """The space of an agent's batches of actions."""
        return self._action_spaces[agent]

    def reset(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_Batches, _Batches]:
        """Reset every env, or those of `options["reset_mask"]`. An integer seed gives env `i` `seed + i`."""
        self._engine.submit_reset(*checks.resets(seed, options, self.num_envs))
        observations, *_, agent_infos = self._results(self._engine.collect())
        return observations, agent_infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[_Batches, _Batches, _Batches, _Batches, _Batches]:
        """Step every env. Returns observations, rewards, terminations, truncations and infos.

        An agent's action is dropped in each env where `agent_mask` is false. An agent that acts in no env
        may be left out.

        Actions reach the envs uncast. They travel through shared memory when every possible agent's batch is a NumPy
        array.
        """
        if type(actions) is not dict or actions.keys() != self._action_spaces.keys():
            self._check_agents(actions)
        actions = with_numpy(actions)
        rows = self._codec.encode([actions.get(agent) for agent in self._agents], self.num_envs)
        self._engine.submit(None, actions if rows is None else rows, self._split)
        return self._results(self._engine.collect())

    def _check_agents(self, actions: Any) -> None:
        self._engine.check_open()
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must be a dict of a batch for each agent, got {repr(actions)[:200]}")
        if unknown := [agent for agent in actions if agent not in self._action_spaces]:
            raise ValueError(f"actions has the keys {unknown}, but the possible agents are {list(self._agents)}")
        buffer = self._engine.results
        acting = buffer.observed[0][~buffer.truncations, ACTS_NEXT].any(axis=0)
        if missing := [agent for agent in itertools.compress(self._agents, acting) if agent not in actions]:
            raise ValueError(f"actions lacks {missing}: every agent that `agent_mask` shows in some env needs a batch")

    def _split(self, actions: Mapping[Any, Any]) -> list[dict[Any, Any]]:
        each = {}
        for agent, batch in actions.items():
            try:
                each[agent] = checks.split_actions(self._action_spaces[agent], batch, self.num_envs)
            except ValueError as error:
                raise type(error)(f"for agent {agent!r}, {error}") from None
        return [{agent: batch[env] for agent, batch in each.items()} for env in range(self.num_envs)]

    def _results(self, report: StepInfos | None) -> tuple[_Batches, _Batches, _Batches, _Batches, _Batches]:
        buffer = self._engine.results
        agents = self._agents
        if self._all_arrays:
            arrays = buffer.observed[1:]
            observations = dict(zip(agents, map(np.ndarray.copy, arrays) if self.copy else arrays, strict=False))
        else:
            observations = buffer.observations(self.copy)
            del observations[TABLE]
        table = buffer.observed[0].transpose(1, 2, 0).copy()  # by row of TABLE, agent and env
        agent_infos: _Batches = {agent: {} for agent in agents} if report is None else self._infos(report, table)
        if self.autoreset_mode is not AutoresetMode.SAME_STEP and np.count_nonzero(lost := buffer.truncations):
            table[:, :, lost] = last_table(table[:, :, lost], lost=True)
        terminations, truncations, mask = table[TERMINATED:].astype(bool)
        self.agent_mask = dict(zip(agents, mask, strict=False))
        return (
            observations,
            dict(zip(agents, table[REWARD], strict=False)),
            dict(zip(agents, terminations, strict=False)),
            dict(zip(agents, truncations, strict=False)),
            agent_infos,
        )

    def _columns(self, tables: infos.Tables) -> _Batches:
        columns: dict[str, Any] = {}
        infos.as_columns(tables, self.num_envs, columns)
        return nest_infos(columns, self._agents)

    def _infos(self, report: StepInfos, table: Array) -> _Batches:
        """Each agent's infos. After a same-step autoreset, also puts the last step's rewards and flags in `table`."""
        result = self._columns(report.infos)
        count = self.num_envs
        if not report.final_observations:
            return result
        final_infos = self._columns(report.final_infos)
        for env, holder in infos.as_dicts(report.final_observations):
            final = holder["obs"]
            table[:ACTS_NEXT, :, env] = last_table(final[TABLE], self._engine.results.truncations[env])[:ACTS_NEXT]
            for place in np.flatnonzero(table[TERMINATED:ACTS_NEXT, :, env].any(axis=0)):
                agent = self._agents[place]
                result[agent].setdefault("final_obs", np.full(count, None))[env] = final[agent]
                result[agent]["final_info"] = final_infos[agent]
                infos.mark(result[agent], "final_obs", [env], count)
                infos.mark(result[agent], "final_info", [env], count)
                if FINAL_STATE in final:
                    result[agent].setdefault("final_state", np.full(count, None))[env] = final[FINAL_STATE]
                    infos.mark(result[agent], "final_state", [env], count)
        return result

    def state(self) -> Any:
        """The batch of each env's `state()`.

        It costs a round trip to the workers.
        """
        each = self.call("state")
        space = self.single_state_space
        if space is None or all(isinstance(state, np.ndarray) for state in each):
            return np.stack(each)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, each, empty)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, looking through wrappers. An attribute that is no method is returned."""
        checks.check_callable_name(name)
        return tuple(self._engine.call_method(name, range(self.num_envs), [(args, kwargs)] * self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every env, looking through wrappers."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, also after restarts. A list or tuple has one value for each env."""
        each = checks.attribute_values(values, self.num_envs)
        self._engine.set("set_attr", name, range(self.num_envs), each)

    def configure(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, as `call` does, and again after a restart, unless a later call replaces it."""
        checks.check_callable_name(name)
        return tuple(self._engine.set("configure", name, range(self.num_envs), [(args, kwargs)] * self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`."""
        return states.state_dict(self._engine)

    def load_state_dict(self, state: dict[str, Any]) -> tuple[_Batches, _Batches]:
        """Go back to a `state_dict`, in place of a reset. Each agent's infos say which envs were `"restored"`."""
        observations, *_, agent_infos = self._results(states.load_state_dict(self._engine, state))
        return observations, agent_infos

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    def close(self) -> None:
        """Close the envs and end their workers. May be called twice."""
        self._engine.close()
