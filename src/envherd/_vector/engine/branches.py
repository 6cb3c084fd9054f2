"""The caller's side of `VectorEnv.branch`. It tells the history nothing, for the real env stays as it is."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envherd._program.reach import Reach
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import at_most, has_entries
from envherd._runtime.serialization import pickling, preload
from envherd._runtime.serialization.arrays import as_numpy
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._vector.branching.running import BranchSpec, NewSeeds, Refusal, branch
from envherd._vector.engine.listeners import Listeners
from envherd._vector.engine.placement import Placement

MAX_PLANS = 1_000_000
# After Ctrl-C, the most seconds to wait until the worker has ended its copies.
_PATIENCE = 1.0


def _listed_plans(plans: Any) -> list[Any]:
    if isinstance(plans, str | bytes | Mapping) or not np.iterable(plans):
        raise TypeError(f"plans must be a list or an array with an entry for each copy, got {plans!r:.200}")
    return at_most("plans", plans, MAX_PLANS)


def _listed_seeds(seeds: Any, count: int) -> list[int | None]:
    if isinstance(seeds, str) and seeds == "keep":
        return [None] * count
    seeds = as_numpy(seeds)
    if not has_entries(seeds) or not isinstance(seeds, Sequence | np.ndarray):
        raise TypeError(f"seeds must be None, 'keep', or a list with a seed for each plan, got {seeds!r:.200}")
    if len(seeds) != count:
        raise ValueError(f"seeds must have one seed for each of {count} plans, got {len(seeds)}")
    if not all(isinstance(seed, numbers.Integral) and int(seed) >= 0 for seed in seeds):
        raise ValueError(f"each of seeds must be a non-negative integer, got {seeds!r:.200}")
    return [int(seed) for seed in seeds]


def _nothing(service: object) -> None:
    """Any further request tells a worker that nobody waits for its copies."""


class Branches:
    """One vector env's."""

    def __init__(self, group: WorkerGroup, placement: Placement, listeners: Listeners) -> None:
        self._group = group
        self._placement = placement
        self._seeds: dict[int, NewSeeds] = {}
        # The code in the last `fn`, and the modules that it needs.
        self._modules: tuple[list[int], list[str]] = [], []
        listeners.before_reset.append(self._note_seeds)

    def _note_seeds(self, envs: Sequence[int], arguments: Sequence[dict[str, Any]]) -> None:
        for env, each in zip(envs, arguments, strict=True):
            if each.get("seed") is not None:
                self._seeds[env] = NewSeeds(each["seed"], 0)

    def _new_seeds(self, env: int) -> NewSeeds:
        seeds = self._seeds.get(env, NewSeeds(None, 0))
        self._seeds[env] = seeds._replace(calls=seeds.calls + 1)
        return seeds

    def _modules_for(self, fn: pickling.PickledCode) -> list[str]:
        """Only the speed depends on these. A closure that is made anew for each call has the same code."""
        code = [id(getattr(each, "__code__", each)) for each in fn.code]
        if code != self._modules[0]:
            self._modules = code, preload.modules_for([fn], Reach([fn.loaded]))
        return self._modules[1]

    def run(self, fn: Callable[[Any, Any], Any], plans: Iterable[Any], env: int, seeds: Any) -> list[Any]:
        if not callable(fn):
            raise TypeError(f"fn must be a function of (env, plan), got {fn!r:.200}")
        plans = _listed_plans(plans)
        listed_seeds = None if seeds is None else _listed_seeds(seeds, len(plans))
        # These must outlive the request, for they hold what is shared with the worker.
        packed_fn = self._group.pack(fn, "fn")
        packed_plans = [self._group.pack(plan, f"plans[{number}]") for number, plan in enumerate(plans)]
        (worker,) = self._placement.by_worker([env])
        spec = BranchSpec(
            worker=worker.index,
            env=env,
            fns=[packed_fn.for_worker() for _ in plans],  # the same bytes, unless it holds a pipe or a shared tensor
            plans=[each.for_worker() for each in packed_plans],
            seeds=self._new_seeds(env) if listed_seeds is None else listed_seeds,
            modules=self._modules_for(packed_fn),
            timeout=self._group.options.timeout,
            warn_after=self._group.options.warn_after,
        )
        outcome = self._ask(worker, spec)
        if isinstance(outcome, Refusal):
            raise RuntimeError(f"env {env} cannot be copied, for {outcome.reason}")
        if isinstance(outcome, Failure):
            raise messages.as_error(outcome, remark="Only the copy is lost. The real env is as it was.")
        return [pickling.loads(result) for result in outcome]

    def _ask(self, worker: WorkerHandle, spec: BranchSpec) -> Any:
        group = self._group
        try:
            return group.call([worker], "extend", branch, spec)[0]
        except BaseException:  # also a handler of a signal may raise, or a warning that is an error
            if worker.busy:
                group.requests.cancel(group.submit_calls([worker], "extend", [(_nothing,)]))
                group.wait_until(lambda: [worker] if worker.busy else None, monotonic() + _PATIENCE)
            raise
