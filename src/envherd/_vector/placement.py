"""Decides which envs share a worker, and starts the workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import gymnasium

from envherd._runtime import pickling, preload
from envherd._runtime.group import Group, log, recipe
from envherd._runtime.reports import spans
from envherd._runtime.worker import Worker
from envherd._vector.building import same_env_error
from envherd._vector.protocol import Adapt, Description
from envherd._vector.service import EnvService


@dataclasses.dataclass
class Lane:
    """A worker, and the run of envs that it holds."""

    worker: Worker
    envs: range


def pack_factories(env_fns: Iterable[Callable[[], Any]]) -> list[pickling.Parcel]:
    """Check and pickle each factory by itself, so that it can go to any worker."""
    if callable(env_fns) or isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise TypeError(
            f"env_fns must be a list of functions that each make an env, got {env_fns!r}. "
            "For an id or a single factory, use envherd.make_vec(env, num_envs)."
        )
    factories = list(env_fns)
    if not factories:
        raise ValueError("env_fns is empty: pass at least one function that makes an env")
    parcels: dict[int, pickling.Parcel] = {}
    for index, factory in enumerate(factories):
        if isinstance(factory, gymnasium.Env) or not callable(factory):
            raise TypeError(
                f"env_fns[{index}] must be a function that makes an env, got {factory!r}. "
                "Each env is built in its worker: write `lambda: gym.make(...)`."
            )
        if id(factory) not in parcels:
            parcels[id(factory)] = pickling.pack(factory, f"env_fns[{index}]", track=gymnasium.Env)
    return [parcels[id(factory)] for factory in factories]


def _split(count: int, parts: int) -> list[range]:
    size, extra = divmod(count, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _kind(parcel: pickling.Parcel) -> tuple[object, ...]:
    """Equal for factories that differ only in data such as a seed, and so make the same class of env."""
    code = [
        (item.__code__.co_code, item.__code__.co_names) if isinstance(item, FunctionType) else item
        for item in parcel.code
    ]
    return *code, *preload.mentioned_envs(parcel)


def _label(envs: range) -> str:
    return f"env{'s' * (len(envs) > 1)} {spans(envs)}"


class Placement:
    """Builds every env exactly once.

    Attributes:
        lanes: in the order of their envs.
        descriptions: one for each env.
    """

    def __init__(self, group: Group, parcels: list[pickling.Parcel], adapt: Adapt, num_workers: int | None) -> None:
        """`num_workers` is None for "auto"."""
        self._group, self._parcels, self._adapt = group, parcels, adapt
        self._described: dict[int, Description] = {}
        self.lanes: list[Lane] = []
        if num_workers is None:
            self._place_by_kind()
        else:
            self._start(_split(len(parcels), min(num_workers, len(parcels))), cautious=False)
        self.lanes.sort(key=lambda lane: lane.envs.start)
        self.descriptions = [self._described[env] for env in range(len(parcels))]
        originals: dict[int, int] = {}
        for env, description in enumerate(self.descriptions):
            if description.identity is not None and originals.setdefault(description.identity, env) != env:
                raise same_env_error(originals[description.identity], env)

    def factories(self, envs: range) -> list[bytes]:
        return [self._parcels[env].data for env in envs]

    def _start(self, runs: list[range], cautious: bool, remark: str = "") -> None:
        if runs:
            recipes = [recipe(EnvService, run.start, self.factories(run), self._adapt, cautious) for run in runs]
            workers = self._group.start(recipes, [_label(run) for run in runs], remark)
            lanes = list(map(Lane, workers, runs))
            self.lanes += lanes
            self._describe(lanes)

    def _describe(self, lanes: list[Lane]) -> None:
        """Learn what the workers have built, which is less than their runs where they were cautious."""
        workers = [lane.worker for lane in lanes]
        answers = self._group.gather(workers, self._group.send_calls(workers, "describe", [()] * len(lanes)))
        for lane, answer in zip(lanes, answers or (), strict=True):
            descriptions = pickling.loads(answer)
            lane.envs = range(lane.envs.start, lane.envs.start + len(descriptions))
            lane.worker.label = _label(lane.envs)
            self._described.update(zip(lane.envs, descriptions, strict=True))

    def _place_by_kind(self) -> None:
        """Only a built env can say whether it packs, so env 0 goes first, alone."""
        count = len(self._parcels)
        remark = f"Env 0 is built first, so the rest of the {count} envs were not tried." * (count > 1)
        self._start([range(1)], cautious=True, remark=remark)
        if self._described[0].packable:
            kinds = {id(parcel): parcel for parcel in self._parcels}
            kind_of = {key: _kind(parcel) for key, parcel in kinds.items()}
            runs = []
            for share in _split(count, min(self._group.cores(), count)):
                for _, members in itertools.groupby(share, lambda env: kind_of[id(self._parcels[env])]):
                    envs = list(members)
                    runs.append(range(envs[0], envs[-1] + 1))
            first = self.lanes[0]
            first.worker.label = _label(runs[0])
            tag = self._group.resume_start(first.worker, "build", (1, self.factories(runs[0][1:]), True))
            self._start(runs[1:], cautious=True)
            self._group.gather([first.worker], tag)
            self._describe([first])
        for lane in self.lanes:
            if len(lane.envs) > 1 and not self._described[lane.envs[-1]].packable:
                log.warning(
                    "envherd: env %d is not known to be safe to pack, but shares a process with %s, whose factories "
                    "look the same as its own. For a process each, pass num_workers=%d.",
                    lane.envs[-1],
                    _label(lane.envs[:-1]),
                    count,
                )
        self._start([range(env, env + 1) for env in range(count) if env not in self._described], cautious=False)
