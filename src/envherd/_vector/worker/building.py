"""Builds envs in a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium

from envherd._env.kinds import check_spaces
from envherd._runtime.worker.identity import worker_info
from envherd._runtime.worker.randomness.seeding import ProgramSeeds
from envherd._vector.buffers.layout import Adapt, EnvDescription
from envherd._vector.buffers.rewards import vector_space
from envherd._vector.worker.layers import base_env, layers
from envherd._vector.worker.packing.isolation import Isolated, Isolation, ProcessState
from envherd._vector.worker.packing.rule import Judge, is_stock
from envherd._vector.worker.packing.shared_state import SharedState
from envherd._vector.worker.packing.watch import Baseline, Watch
from envherd._vector.worker.wrappers import statistics_key


def reward_space(env: Any) -> gymnasium.spaces.Box | None:
    """The outermost that the env or a wrapper declares, if that has more than one entry."""
    declared = (getattr(layer, "reward_space", None) for layer in layers(env))
    return vector_space(next((space for space in declared if space is not None), None))


def same_env_error(first: int, second: int) -> ValueError:
    return ValueError(
        f"env_fns[{first}] and env_fns[{second}] returned the same env object. Each factory must make a new "
        "one: write `lambda: gym.make(...)`, not `lambda: env`."
    )


class Builder:
    """Builds the envs of one process, each as if it were the only one.

    Attributes:
        envs, descriptions: by index.
    """

    def __init__(self, adapt: Adapt, seeds: ProgramSeeds) -> None:
        self._adapt = adapt
        self._seeds = seeds
        self.envs: dict[int, Any] = {}
        self.descriptions: dict[int, EnvDescription] = {}
        self.isolation = Isolation()
        self._states: dict[int, ProcessState] = {}
        self._identities: dict[int, int] = {}
        self._judge = Judge()
        self._factories: list[Callable[[], Any]] = []
        # What the builds are compared with: the shared state before env 0, or with several envs, after the first.
        self._baseline: Baseline | None = None

    def build(self, index: int, make: Callable[[], Any], captured: list[tuple[int, Any]]) -> EnvDescription:
        """`captured` are the envs inside the factory, with their ids in the caller."""
        if len(self.envs) == 1:
            self._baseline = self._baseline_of_first()
        elif index == 0:
            self._baseline = Baseline(SharedState().add_factory(make))
        self._factories.append(make)
        self.isolation.begin()
        self._seeds.apply(1, index)  # so that a successor builds the same world
        env = self._adapt(make())
        check_spaces(env)
        if (other := self._identities.setdefault(id(base_env(env)), index)) != index:
            raise same_env_error(other, index)
        self.envs[index] = env
        me = worker_info()
        if me is not None and me.restarts:  # but does not repeat its predecessor's episodes
            self._seeds.apply(2, index, me.restarts)
        state = self._states[index] = self.isolation.capture(env)
        obstacle = self._judge.obstacle(env, make)
        if obstacle is None and not env.metadata.get("envherd_pack"):
            obstacle = self._obstacle_in(state)
        self.descriptions[index] = EnvDescription(
            observation_space=env.observation_space,
            action_space=env.action_space,
            metadata=dict(env.metadata),
            render_mode=env.render_mode,
            obstacle=obstacle,
            identity=next((original for original, copy in captured if copy is base_env(env)), None),
            name=getattr(getattr(base_env(env), "spec", None), "id", type(base_env(env)).__qualname__),
            statistics_key=statistics_key(env),
            reward_space=reward_space(env),
        )
        return self.descriptions[index]

    def _obstacle_in(self, state: ProcessState) -> str | None:
        if self.isolation.has_own_surroundings(state):
            return "its factory changes the working folder or an environment variable"
        for callback in filter(callable, state.settings.values()):
            reached = SharedState().add_factory(callback)
            if reached.changeable or reached.own or reached.unseen or reached.assigned or not reached.is_complete:
                return "its factory gives a library a callback, which may keep state for the whole process"
        return None

    def _baseline_of_first(self) -> Baseline | None:
        """The first build may fill caches. What a later one changes is state that the envs share."""
        (env,) = self.envs.values()
        return None if is_stock(env) else Baseline(SharedState().add_env(env).add_factory(self._factories[0]))

    def watch(self) -> Watch:
        """Call once, after the last build. Of the envs that have a process each, only env 0 is watched, for advice."""
        packed = len(self.envs) > 1
        if not (packed or 0 in self.envs) or all(map(is_stock, self.envs.values())):
            return Watch(None, [], warns=False)
        reached = SharedState()
        handed_in = SharedState()
        for env, make in zip(self.envs.values(), self._factories, strict=True):
            reached.add_env(env)
            handed_in.add_factory(make)
        for state in self._states.values() if reached.calls_setters else ():
            state.calls_setters = True
            state.only_generators = False
        watch = Watch(Baseline(reached, [handed_in]), reached.doubts(), warns=packed)
        if self._baseline is not None:
            watch.note(self._baseline.changed())
        self._baseline = None
        return watch

    def isolated(self, always: bool = False) -> dict[int, Isolated]:
        """What to step in each env's place, if the envs could otherwise show that they share a process."""
        if not (always or len(self.envs) > 1):
            return {}
        states = list(self._states.values())
        if self.isolation.are_alike(states) and all(is_stock(state.env) for state in states):
            return {}  # to swap the generators would cost CartPole a tenth of its speed
        return {index: Isolated(self.isolation, state) for index, state in self._states.items()}
