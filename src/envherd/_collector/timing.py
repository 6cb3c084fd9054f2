"""Where a `Collector`'s time goes, and the one argument that would halve it. Nothing here changes a result."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

from envherd._collector.plan import Times
from envherd._collector.policy.acting import Policy
from envherd._runtime.supervision.group import log
from envherd._runtime.supervision.stats import Stats
from envherd._vector.engine.engine import Engine

# Twice as fast, less the error of an estimate. `lag=1` can never give more than twice.
_WORTH_SAYING = 1.9
# The least that advice rests on. The first batch does not count, for it may compile and fill caches.
_LEAST_SECONDS = 0.5
_LEAST_BATCHES = 2


class CollectorStats(Stats):
    """A row for each worker, and the shares of the time since the first `collect`. The three add up to 1.

    With the policy in the workers, its share is a mean over them. All four are 0 before the first batch.

    Attributes:
        policy: the share in `policy_fn` and `act`.
        envs: the share of the rest of collecting, which is mostly waiting for the envs.
        learner: the share in which nothing was collected, because your program had yet to ask for more.
        rows_per_call: the mean number of rows that `act` was given.
    """

    policy = 0.0
    envs = 0.0
    learner = 0.0
    rows_per_call = 0.0

    def as_dict(self, prefix: str = "envherd/") -> dict[str, float]:
        """Each number, under a key such as "envherd/policy" or "envherd/worker0/step_median"."""
        own = {prefix + name: getattr(self, name) for name in ("policy", "envs", "learner", "rows_per_call")}
        return {**own, **super().as_dict(prefix)}

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()}\npolicy {self.policy:.0%}, waiting for envs {self.envs:.0%}, "
            f"learner {self.learner:.0%}; {self.rows_per_call:.1f} rows a call"
        )


class Clock:
    """Adds up the times of batches as they are finished. Any thread may read it."""

    def __init__(self) -> None:
        self.times = Times()
        self._began: float | None = None
        self._ended = 0.0

    def start(self) -> None:
        self._began = self._began or perf_counter()

    def _add(self, times: Times) -> None:
        self._ended = perf_counter()
        self.times = self.times.plus(times)

    @contextlib.contextmanager
    def collecting(self, policies: Sequence[Policy]) -> Iterator[None]:
        """Around the work on a batch in the caller."""
        began = perf_counter()
        try:
            yield
        finally:
            times = Times(perf_counter() - began)
            for policy in policies:
                times = times.plus(policy.take_times())
            self._add(times)

    def add_workers(self, workers: Sequence[Times]) -> None:
        """A batch takes as long as its slowest worker. The others count as waiting for that one's envs."""
        mean = Times(*map(statistics.fmean, zip(*workers, strict=True)))
        self._add(mean._replace(collecting=max(times.collecting for times in workers)))

    def stats(self, workers: Stats, is_idle: bool) -> CollectorStats:
        """The time since the last finished batch counts, as the learner's, only if the collector `is_idle`."""
        stats = CollectorStats(workers)
        times = self.times
        if self._began is not None and times.calls:
            whole = max(times.collecting, (perf_counter() if is_idle else self._ended) - self._began)
            stats.policy = times.policy / whole
            stats.envs = (times.collecting - times.policy) / whole
            stats.learner = 1 - times.collecting / whole
            stats.rows_per_call = times.rows / times.calls
        return stats


class Window(NamedTuple):
    """What some turns of the program's loop took, in seconds.

    Attributes:
        learning: outside `collect`.
        computing: the processor time of the program and its workers, for each core.
        busy: for each env, its worker's time at work.
        slowest: the sum, over the batches, of the longest of those times.
    """

    whole: float
    learning: float
    computing: float
    times: Times
    busy: Sequence[float]
    slowest: float


def gains(window: Window, lag: int, in_caller: bool, first_ready: bool, by_rollouts: bool) -> dict[str, float]:
    """For each change of one argument, about how many times as fast the whole loop would be."""
    times = window.times

    def gain(collecting: float, overlaps: bool) -> float:
        whole = max(window.learning, collecting) if overlaps else window.learning + collecting
        return window.whole / max(whole, window.computing)

    found = {}
    # An env's step waits for its own call of the policy, and at worst for one call before that.
    if in_caller and not first_ready:
        found["first_ready=True"] = gain(window.slowest + 2 * times.policy, False)
    elif not lag:
        found["lag=1"] = gain(window.whole - window.learning, True)
    if first_ready and not by_rollouts:
        in_calls = 2 * times.policy / times.calls * times.rows / len(window.busy)
        unhindered = statistics.harmonic_mean([busy + in_calls for busy in window.busy])
        found[f"rollouts={len(window.busy)}"] = gain(max(unhindered, times.policy), lag > 0)
    return found


_REMARKS = {
    "first_ready": "No env waits for another's step or reset. `act` gets the rows that are ready, so it "
    "may have no `reset`, and groups= must go.",
    "lag": "The next batch is then collected while you learn, with weights that are one version older.",
    "rollouts": "That is an argument of collect(). Fast envs then fill more of each batch than slow ones.",
}


class Advice:
    """Watches the program's calls of `collect`, and logs at most one change."""

    def __init__(self, engine: Engine, clock: Clock, lag: int, in_caller: bool, first_ready: bool) -> None:
        self._engine = engine
        self._clock = clock
        self._mode = lag, in_caller, first_ready
        self.is_over = not engine.num_workers or engine.options.backend != "local"
        self._returned = 0.0
        self._batches = 0
        self._learning = 0.0
        self._slowest = 0.0
        self._busy: list[float] = []
        self._look_after = _LEAST_SECONDS

    def before_collect(self) -> None:
        if self._busy:
            self._learning += perf_counter() - self._returned
            self._returned = perf_counter()  # Ctrl-C may come before `after_collect`

    def after_collect(self, by_rollouts: bool) -> None:
        if self.is_over:
            return
        engine = self._engine
        busy = [engine.busy_seconds(shard.start) for shard in engine.shards]
        if not self._busy:
            self._first = perf_counter(), engine.seconds_per_core(), self._clock.times, busy
        else:
            self._batches += 1
            self._slowest += max(now - before for now, before in zip(busy, self._busy, strict=True))
        self._busy = busy
        if self._batches >= _LEAST_BATCHES and perf_counter() - self._first[0] >= self._look_after:
            self._look(by_rollouts)
        self._returned = perf_counter()

    def _look(self, by_rollouts: bool) -> None:
        began, computed, times, first_busy = self._first
        by_worker = zip(self._engine.shards, self._busy, first_busy, strict=True)
        window = Window(
            whole=perf_counter() - began,
            learning=self._learning,
            computing=self._engine.seconds_per_core() - computed,
            times=self._clock.times.plus(times, -1),
            busy=[now - before for shard, now, before in by_worker for _ in shard],
            slowest=self._slowest,
        )
        self._look_after = 2 * window.whole  # a look reads each process's figures, so it is made ever more seldom
        # A restart is no part of the usual pace, and it takes a process's figures with it.
        self.is_over = any(worker.processes > 1 for worker in self._engine.workers)
        found = gains(window, *self._mode, by_rollouts) if window.times.calls and not self.is_over else {}
        best = max(found, key=found.__getitem__, default=None)
        if best is not None and found[best] >= _WORTH_SAYING:
            self.is_over = True
            remark = _REMARKS[best.partition("=")[0]]
            log.warning("envherd: with %s, your loop would be about %.1fx as fast. %s", best, found[best], remark)
