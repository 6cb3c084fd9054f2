"""What is to be played: the arguments of `evaluate_policy`, checked."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envherd._runtime.options import MAX_EPISODES, MAX_STEPS, at_most, check_count, has_entries

log = logging.getLogger("envherd")

Source = str | EnvSpec | Callable[[], gymnasium.Env[Any, Any]]
Success = str | Callable[[dict[str, Any]], object] | None

_MAX_SEED = 2**63 - 1


@dataclasses.dataclass(frozen=True)
class SuiteTask:
    """One task.

    Attributes:
        id: the Gymnasium id that it was given as, if it was.
        number: its place in the suite, from 0.
    """

    make: Callable[[], Any]
    id: str | None
    number: int


@dataclasses.dataclass(frozen=True)
class SuiteSpec:
    """Every task is played once from every seed.

    Attributes:
        filmed: the seeds whose episodes get a video.
    """

    tasks: dict[str, SuiteTask]
    seeds: list[int]
    max_steps: int | None
    chunk: int | None
    success: Success
    filmed: frozenset[int]

    @classmethod
    def parse(
        cls, tasks: object, episodes: object, seed: object, max_steps: object, chunk: object, success: Any, videos: int
    ) -> SuiteSpec:
        if not (success is None or isinstance(success, str) or callable(success)):
            raise TypeError(f"success must be a key of the info, a function of the last info or None, got {success!r}")
        videos = check_count("videos", videos, least=0)
        named = _tasks(tasks, filming=videos > 0)
        seeds = _seeds(seed, episodes)
        check_count("the number of tasks times episodes", len(named) * len(seeds), most=MAX_EPISODES)
        return cls(
            tasks=named,
            seeds=seeds,
            max_steps=None if max_steps is None else check_count("max_steps", max_steps),
            chunk=None if chunk is None else check_count("chunk", chunk, most=MAX_STEPS),
            success=success,
            filmed=frozenset(seeds[:videos]),
        )

    @property
    def success_key(self) -> str | None:
        return self.success if isinstance(self.success, str) else None


def _tasks(given: Any, filming: bool) -> dict[str, SuiteTask]:
    if isinstance(given, str | EnvSpec) or callable(given):
        given = {_own_name(given): given}
    if isinstance(given, Mapping | Sequence) and not given:
        raise ValueError("tasks is empty: evaluate_policy needs at least one task")
    if not isinstance(given, Mapping):
        hint = " For a list of ids, pass {name: name for name in ids}." if isinstance(given, Sequence) else ""
        raise TypeError(f"tasks must map names to factories or Gymnasium ids, or be one of those, got {given!r}.{hint}")
    tasks: dict[str, SuiteTask] = {}
    for number, (name, source) in enumerate(given.items()):
        if not isinstance(name, str):
            raise TypeError(f"the name of a task must be text, got {name!r}")
        if isinstance(source, str | EnvSpec):
            make = functools.partial(_make_to_film if filming else gymnasium.make, source)
            tasks[name] = SuiteTask(make, _own_name(source), number)
        elif callable(source) and not isinstance(source, gymnasium.Env):
            tasks[name] = SuiteTask(source, None, number)
        else:
            raise TypeError(
                f"tasks[{name!r}] must be a Gymnasium id or a function that makes an env, such as "
                f"`lambda: gym.make(...)`, got {source!r}"
            )
    return tasks


def _make_to_film(source: str | EnvSpec) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(source, render_mode="rgb_array")
    except Exception as error:  # it may take no render_mode, or lack a display
        env = gymnasium.make(source)
        log.warning("envherd: %s cannot be built with render_mode='rgb_array': %r", _own_name(source), error)
        return env


def _own_name(source: Source) -> str:
    if isinstance(source, EnvSpec):
        return source.id
    if isinstance(source, str):
        return source
    name = str(getattr(source, "__name__", ""))
    return name if name.isidentifier() else "task"


def _seeds(seed: Any, episodes: object) -> list[int]:
    episodes = check_count("episodes", episodes, most=MAX_EPISODES)
    if not has_entries(seed):
        first = check_count("seed", seed, least=0, most=_MAX_SEED - episodes + 1)
        return list(range(first, first + episodes))
    seeds = [check_count("each seed", each, least=0, most=_MAX_SEED) for each in at_most("seed", seed, MAX_EPISODES)]
    if not seeds:
        raise ValueError("seed is an empty list: give one seed for each episode")
    commonest, count = collections.Counter(seeds).most_common(1)[0]
    if count > 1:
        raise ValueError(f"seed has {commonest} in it {count} times, so one episode would count as {count}")
    return seeds
