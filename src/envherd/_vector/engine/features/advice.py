"""Says once if envs that have a process each would be faster packed. Nothing here changes a result.

The gain that it names is a cautious one. All that an env computes or waits for in a process of its own is taken to
remain, one env after another. Only what else was measured is taken to go away.
"""

from __future__ import annotations

import statistics
import weakref
from collections.abc import Sequence
from time import perf_counter, thread_time
from typing import NamedTuple

from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._vector.buffers.layout import EnvDescription
from envherd._vector.engine.listeners import Envs, Listeners
from envherd._vector.engine.transports import Transport
from envherd._vector.replay.log import Progress
from envherd._vector.worker.sampling import SAMPLE, STEPS, WARM_UP, Cost, Sample

_WORTH_SAYING = 1.3
# What a step costs besides its envs when they are packed, and when they run in the caller, in seconds.
_PACKED_OVERHEAD = 30e-6
_OWN_OVERHEAD = 10e-6
# An env that has just been given a core runs with cold caches, and packed envs do not: Python's steps then take half
# the time or less. A part of that is counted, and so little that the advice holds to three quarters without it.
_COLD_SHARE = 0.25
_MOST_COLD = 50e-6


class Loop(NamedTuple):
    """The caller's seconds for each step: between two steps, in the step, and on a core in the step."""

    outside: float
    inside: float
    computing: float


def could_help(descriptions: Sequence[EnvDescription], workers: int, cores: int) -> bool:
    """Whether it is worth taking samples. Only env 0 is watched for shared state, so the others must be like it."""
    first = descriptions[0]
    refuses = first.metadata.get("envherd_pack") is False or first.render_mode == "human"
    return (
        cores < workers == len(descriptions) and not refuses and all(each.name == first.name for each in descriptions)
    )


def _with_resets(sample: Sample) -> Cost:
    """The sample may hold no reset, so this assumes the worst: an episode that is just as long as it."""
    return sample.step.plus(sample.reset, 1 / (WARM_UP + STEPS))


def for_vector_env(samples: Sequence[Sample], loop: Loop, cores: int) -> tuple[int, float]:
    """The best `num_workers`, and how many times as fast the whole loop would be."""
    costs = [_with_resets(sample) for sample in samples]
    work = sum(cost.computing - min(_COLD_SHARE * cost.computing, _MOST_COLD) + cost.waiting for cost in costs)
    packed = {
        cores: work * _largest_share(len(samples), cores) / len(samples) + _PACKED_OVERHEAD,
        0: work + _OWN_OVERHEAD,
    }
    best = min(packed, key=packed.__getitem__)
    # On a busy machine a step takes longer than its processor time, but so would a packed one.
    step = min(loop.inside, (sum(sample.process for sample in samples) + loop.computing) / cores)
    resets = sum(sample.reset.computing for sample in samples) / (WARM_UP + STEPS) / cores
    return best, (loop.outside + step + resets) / (loop.outside + packed[best])


def for_collector(samples: Sequence[Sample], cores: int) -> float:
    """How many times as fast collecting would be, with one group a core."""
    policy = next((sample.policy for sample in samples if sample.policy), None)
    rows = _largest_share(len(samples), cores)
    if policy is None or rows not in policy:
        return 0.0
    costs = [_with_resets(sample) for sample in samples]
    now = sum(cost.computing + policy[1].computing for cost in costs) / cores
    return now / (sum(policy[rows]) + rows * statistics.fmean(map(sum, costs)))


def _largest_share(count: int, cores: int) -> int:
    return -(-count // cores)


class PackingAdvice:
    """Times the caller's side of the steps that the workers sample."""

    def __init__(self, group: WorkerGroup, transport: Transport, listeners: Listeners) -> None:
        self._group = weakref.proxy(group)
        self._listeners = weakref.proxy(listeners)
        self._samples: dict[int, Sample] = {}
        self._loops: list[Loop] = []
        self._began = (0.0, 0.0)
        self._ended = 0.0
        transport.listeners[SAMPLE] = self._samples.update
        listeners.before_step.append(self._begin)
        listeners.committed.append(self._note_step)
        listeners.advanced.append(self._note_task)

    def _begin(self) -> None:
        self._began = perf_counter(), thread_time()

    def _note_step(self, envs: Envs, resetting: bool) -> None:
        if resetting:
            return
        if envs is not None or len(self._loops) > 2 * (WARM_UP + STEPS):  # first-ready steps, or a lost sample
            self._listeners.remove(self)
            return
        now = perf_counter()
        began, used = self._began
        self._loops.append(Loop(began - self._ended, now - began, thread_time() - used))
        self._ended = now
        if (samples := self._finished()) and (loops := self._loops[WARM_UP:-1]):
            outside, inside, computing = zip(*loops, strict=True)
            loop = Loop(statistics.fmean(outside), statistics.median(inside), statistics.median(computing))
            workers, gain = for_vector_env(samples, loop, self._group.cores())
            self._say(workers, gain, "your loop", "")

    def _note_task(self, progress: Progress) -> None:
        if progress.sample is not None:
            self._samples[progress.envs.start] = progress.sample
        if samples := self._finished():
            cores = self._group.cores()
            remark = " The policy would then see the envs in as many groups, and so draw other numbers."
            self._say(cores, for_collector(samples, cores), "collecting", remark)

    def _finished(self) -> list[Sample]:
        """The samples, once all have come, if nothing in them speaks against packing."""
        workers = self._group.workers
        if len(self._samples) < len(workers):
            return []
        self._listeners.remove(self)
        samples = list(self._samples.values())
        is_sound = all(sample.may_share for sample in samples) and not any(worker.restarts for worker in workers)
        return samples if is_sound else []

    def _say(self, workers: int, gain: float, what: str, remark: str) -> None:
        if gain >= _WORTH_SAYING:
            log.warning(
                "envherd: each of the %d envs has a process of its own. So far they have changed no state that they "
                "would share, and have hardly waited. If you pass num_workers=%d, %s will be about %.1fx as fast, "
                "or more.%s",
                *(len(self._samples), workers, what, gain, remark),
            )
