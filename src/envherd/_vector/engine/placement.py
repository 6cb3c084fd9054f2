"""Decides which envs share a worker, and starts the workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import gymnasium

from envherd._runtime.options import MAX_ENVS, Options, at_most
from envherd._runtime.serialization import pickling, preload
from envherd._runtime.serialization.probing import load_spaces
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._vector.buffers.layout import Adapt, EnvDescription
from envherd._vector.service import EnvService, label_of
from envherd._vector.worker.building import same_env_error


def pack_factories(env_fns: Iterable[Callable[[], Any]], options: Options) -> list[pickling.PickledCode]:
    """Check and pickle each factory by itself, so that it can go to any worker."""
    if callable(env_fns) or isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise TypeError(
            f"env_fns must be a list of functions that each make an env, got {env_fns!r}. "
            "For an id or a single factory, use envherd.make_vec(env, num_envs)."
        )
    factories = at_most("env_fns", env_fns, MAX_ENVS)
    if not factories:
        raise ValueError("env_fns is empty: pass at least one function that makes an env")
    pickles: dict[int, pickling.PickledCode] = {}
    for index, factory in enumerate(factories):
        if isinstance(factory, gymnasium.Env) or not callable(factory):
            raise TypeError(
                f"env_fns[{index}] must be a function that makes an env, got {factory!r}. "
                "Each env is built in its worker: write `lambda: gym.make(...)`."
            )
        if id(factory) not in pickles:
            pickles[id(factory)] = inheritance.pack(factory, f"env_fns[{index}]", options, track=gymnasium.Env)
    return [pickles[id(factory)] for factory in factories]


def split(count: int, parts: int) -> list[range]:
    size, extra = divmod(count, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _kind(pickled: pickling.PickledCode) -> tuple[object, ...]:
    """Equal for factories that differ only in data such as a seed, and so make the same class of env."""
    code = [
        (item.__code__.co_code, item.__code__.co_names) if isinstance(item, FunctionType) else item
        for item in pickled.code
    ]
    return *code, *preload.mentioned_envs(pickled)


class Placement:
    """Builds every env once, but see `_take_out_unpackable`.

    Attributes:
        workers: in the order of their `envs`. Their indices may differ, for an env that does not pack starts last.
        worker_of: one for each env.
        descriptions: one for each env.
    """

    def __init__(
        self,
        group: WorkerGroup,
        pickles: list[pickling.PickledCode],
        adapt: Adapt,
        num_workers: int | None,
        groups: Sequence[range] | None,
        beside_policy: bool,
    ) -> None:
        """`num_workers` is None for "auto". With `groups`, the envs of one group share a worker wherever they may."""
        self._group = group
        self._pickles = pickles
        self.adapt = adapt
        self.beside_policy = beside_policy
        self._units = groups or split(len(pickles), len(pickles))
        self._described: dict[int, EnvDescription] = {}
        if num_workers is None:
            self._place_by_kind()
        else:
            self._start(self._shares(num_workers), cautious=False)
        self.workers = sorted(group.workers, key=lambda worker: worker.envs.start)
        self.worker_of = [worker for worker in self.workers for _ in worker.envs]
        self.descriptions = [self._described[env] for env in range(len(pickles))]
        originals: dict[int, int] = {}
        for env, description in enumerate(self.descriptions):
            if description.identity is not None and originals.setdefault(description.identity, env) != env:
                raise same_env_error(originals[description.identity], env)

    def _shares(self, workers: int) -> list[range]:
        if workers >= len(self._pickles):
            return split(len(self._pickles), len(self._pickles))
        units = self._units
        return [
            range(units[part[0]].start, units[part[-1]].stop) for part in split(len(units), min(workers, len(units)))
        ]

    def by_worker(self, envs: Sequence[int]) -> dict[WorkerHandle, list[int]]:
        """For each worker that holds some of `envs`, their places in it."""
        places: dict[WorkerHandle, list[int]] = {}
        for place, env in enumerate(envs):
            places.setdefault(self.worker_of[env], []).append(place)
        return places

    def factory(self, env: int) -> Any:
        """The user's own."""
        return self._pickles[env].loaded.value  # type: ignore[attr-defined]

    def factories(self, envs: range) -> list[bytes]:
        return [self._pickles[env].for_worker() for env in envs]

    def _spec(self, run: range, cautious: bool) -> bytes:
        return service_spec(EnvService, run.start, self.factories(run), self.adapt, self.beside_policy, cautious)

    def _start(self, runs: list[range], cautious: bool, remark: str = "") -> None:
        if runs:
            specs = [self._spec(run, cautious) for run in runs]
            workers = self._group.start(specs, [label_of(run) for run in runs], remark)
            for worker, run in zip(workers, runs, strict=True):
                worker.envs = run
            self._describe(workers)

    def _describe(self, workers: list[WorkerHandle]) -> None:
        """Learn what the workers have built. A cautious one may have stopped before the end of its run."""
        requests = self._group.submit_calls(workers, "describe", [()] * len(workers))
        self._group.wait(requests)
        for worker, request in zip(workers, requests, strict=True):
            descriptions = load_spaces(request.answer, *map(self.factory, worker.envs))
            worker.envs = range(worker.envs.start, worker.envs.start + len(descriptions))
            worker.label = label_of(worker.envs)
            self._group.describe(worker)
            self._described.update(zip(worker.envs, descriptions, strict=True))

    def _place_by_kind(self) -> None:
        """Only a built env can say whether it packs, so env 0 goes first, alone."""
        count = len(self._pickles)
        remark = f"Env 0 is built first, so the rest of the {count} envs were not tried." * (count > 1)
        self._start([range(1)], cautious=True, remark=remark)
        if self._described[0].packable:
            kinds = {id(pickled): pickled for pickled in self._pickles}
            kind_of = {key: _kind(pickled) for key, pickled in kinds.items()}
            runs = []
            for share in self._shares(self._group.cores()):
                for _, members in itertools.groupby(share, lambda env: kind_of[id(self._pickles[env])]):
                    envs = list(members)
                    runs.append(range(envs[0], envs[-1] + 1))
            first = self._group.workers[0]
            first.label = label_of(runs[0])
            building = self._group.submit_calls([first], "build", [(1, self.factories(runs[0][1:]), True)])
            first.start_request = building[0].id
            self._start(runs[1:], cautious=True)
            self._group.wait(building)
            self._describe([first])
        self._take_out_unpackable()
        self._start([range(env, env + 1) for env in range(count) if env not in self._described], cautious=False)

    def _take_out_unpackable(self) -> None:
        """Factories that look alike may still make different envs, so a worker's last env may not be packable.

        To build it may have changed the process, so the others are built again in a new one.
        """
        while mixed := [worker for worker in self._group.workers if self._is_mixed(worker.envs)]:
            for worker in mixed:
                for env in worker.envs:
                    del self._described[env]
                worker.envs = worker.envs[:-1]
                self._group.renew(worker, spec=self._spec(worker.envs, cautious=True))
            self._describe(mixed)

    def _is_mixed(self, envs: range) -> bool:
        return len(envs) > 1 and not self._described[envs[-1]].packable
