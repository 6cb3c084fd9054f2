"""Watches other processes' workers by sampling their status, which costs them nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
from collections import Counter, deque
from typing import Any, NamedTuple

import psutil

from envherd._runtime import system
from envherd._runtime.backends.local.directory import ListedGroup, find_groups
from envherd._runtime.ipc.status import BEGAN_AT_NS, DONE_AT_NS, ITEM, STEPS, WAITING, Status

_MB = 1 << 20
# A worker is stuck after so many seconds in one step, if that is far longer than its steps take.
_STUCK = 2.0
_STUCK_RATIO = 10
_SLOW_RATIO = 2.0
_LEAK = _MB / 2
_LARGE = 50 * _MB
_WINDOW = 30.0


@dataclasses.dataclass
class WorkerView:
    """One worker. Times are in seconds, and memory in bytes.

    Attributes:
        slowest_env: the env on which it was seen to spend most of its time, if one stands out.
        memory_trend: bytes a second.
        flags: some of "stuck", "slow", "leaking" and "large".
    """

    index: int
    envs: str
    pid: int
    state: str
    seconds_in_state: float
    steps_per_second: float
    step_median: float | None
    step_worst: float | None
    reset_median: float | None
    reset_worst: float | None
    slowest_env: int | None
    memory: int | None
    memory_trend: float | None
    restarts: int
    last_failure: str | None
    flags: list[str]


@dataclasses.dataclass
class JobView:
    """One group of workers. `share_in_envs` is the share of the time in which any of them was at work."""

    pid: int
    command: str
    share_in_envs: float
    verdict: str
    workers: list[WorkerView]


def _is_working(status: Status) -> bool:
    return (
        status.words[BEGAN_AT_NS] >= status.words[DONE_AT_NS]
        and not status.words[WAITING]
        and bool(status.words[BEGAN_AT_NS])
    )


def _memory(pid: int) -> int | None:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(each).memory_info().rss for each in (pid, *system.machine.descendants(pid)))
    return None


class _Reading(NamedTuple):
    time: float
    value: int

    def rate_since(self, earlier: _Reading) -> float:
        return (self.value - earlier.value) / max(self.time - earlier.time, 1e-9)


class _History:
    """Of one worker's process."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._steps_then = -1
        self.items: Counter[int] = Counter()
        self.steps = deque([_Reading(time.perf_counter(), status.words[STEPS])], maxlen=4)
        self.memory: deque[_Reading] = deque()

    def note_memory(self, pid: int) -> None:
        """While a worker neither steps nor grows, as when another holds up the job, its trend stays as it was."""
        now = time.perf_counter()
        size = _memory(pid)
        if size is None:
            self.memory.clear()
        elif self.memory and size == self.memory[-1].value and self._status.words[STEPS] == self._steps_then:
            return
        else:
            self.memory.append(_Reading(now, size))
        self._steps_then = self._status.words[STEPS]
        while self.memory and self.memory[0].time < now - _WINDOW:
            self.memory.popleft()

    def trend(self) -> float | None:
        """The lesser growth of the window's two halves, so that one jump is no trend."""
        if len(self.memory) < 3:
            return None
        first = self.memory[0]
        middle = self.memory[len(self.memory) // 2]
        last = self.memory[-1]
        return min(middle.rate_since(first), last.rate_since(middle), key=abs)

    def view(self, facts: dict[str, Any], status: Status) -> WorkerView:
        now = time.perf_counter()
        words = status.words
        working = _is_working(status)
        self.steps.append(_Reading(now, words[STEPS]))
        began = max(words[BEGAN_AT_NS], status.last_step_ended_ns) if working else words[DONE_AT_NS]
        seconds = max(0.0, now - began / 1e9) if began else 0.0
        state = " ".join(filter(None, (status.stage, status.place().subject))) if working or not began else "idle"
        item = self._take_slowest_item()
        recent = status.recent_figures()
        trend = self.trend()
        memory = self.memory[-1].value if self.memory else None
        flags = []
        if working and seconds > max(_STUCK, _STUCK_RATIO * (recent.step_median or 0)):
            flags.append("stuck")
        if (trend or 0) > _LEAK:
            flags.append("leaking")
        return WorkerView(
            index=facts["index"],
            envs=facts.get("label", ""),
            pid=facts["pid"],
            state=state if memory else "gone",
            seconds_in_state=seconds,
            steps_per_second=self.steps[-1].rate_since(self.steps[0]),
            step_median=recent.step_median,
            step_worst=recent.step_worst,
            reset_median=recent.reset_median,
            reset_worst=recent.reset_worst,
            slowest_env=item - 1 if item and status.noun == "env" else None,
            memory=memory,
            memory_trend=trend,
            restarts=facts.get("restarts", 0),
            last_failure=facts.get("failure"),
            flags=flags,
        )

    def _take_slowest_item(self) -> int:
        """The ITEM that stands out among the samples since the last call, or 0."""
        ranked = self.items.most_common(2)
        self.items = Counter()
        match ranked:
            case [(item, _)]:
                return item
            case [(item, most), (_, next_most)] if most > _SLOW_RATIO * next_most + 10:
                return item
        return 0


def _name(worker: WorkerView) -> str:
    return f"worker {worker.index} ({worker.envs})" if worker.envs else f"worker {worker.index}"


def _verdict(workers: list[WorkerView], share: float) -> str:
    times = [worker.step_median for worker in workers if worker.step_median]
    usual = statistics.median_low(times) if times else 0.0
    usual_memory = statistics.median_low([worker.memory or 0 for worker in workers] or [0])
    findings = []
    for worker in workers:
        if "stuck" in worker.flags:
            findings.append((0, f"{_name(worker)} has been in {worker.state} for {worker.seconds_in_state:.0f} s"))
        if worker.step_median and worker.step_median > _SLOW_RATIO * usual + 20e-6:
            worker.flags.append("slow")
            is_one_of_several = worker.slowest_env is not None and "-" in worker.envs
            most = f", mostly in env {worker.slowest_env}" if is_one_of_several else ""
            findings.append(
                (1, f"{_name(worker)} steps {worker.step_median / usual:,.0f}x as slowly as the rest{most}")
            )
        if "leaking" in worker.flags:
            findings.append((2, f"{_name(worker)} grows by {(worker.memory_trend or 0) / _MB:,.1f} MB/s"))
        elif (extra := (worker.memory or 0) - usual_memory) > max(usual_memory, _LARGE):
            worker.flags.append("large")
            findings.append((2, f"{_name(worker)} holds {extra / _MB:,.0f} MB more than the rest"))
    if findings:
        firsts = dict(reversed(findings))
        more = len(findings) - len(firsts)
        return "; ".join(firsts[kind] for kind in sorted(firsts)) + (f"; and {more} more" if more else "")
    if share < 0.5:
        return "the caller, for which the workers mostly wait"
    return "the envs, evenly, so more cores or a faster env would help"


class GroupSampler:
    """Each call of `look` reports on the time since the last."""

    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._histories: dict[int, _History] = {}

    def look(self, seconds: float) -> list[JobView]:
        groups = find_groups(self._pid)
        known = [(facts["pid"], status) for group in groups for facts, status in group.workers]
        self._histories = {pid: self._histories.get(pid) or _History(status) for pid, status in known}
        busy = Counter[int]()
        samples = 0
        began = time.perf_counter()
        for half in (0.0, 0.5, 1.0) if groups else ():
            while time.perf_counter() < began + half * seconds:
                samples += 1
                busy.update(place for place, group in enumerate(groups) if self._sample(group))
                time.sleep(0.002 + 20e-6 * len(known))
            for pid, history in self._histories.items():
                if half or not history.memory:
                    history.note_memory(pid)
        return [self._view(group, busy[place] / max(1, samples)) for place, group in enumerate(groups)]

    def _sample(self, group: ListedGroup) -> bool:
        working = [(facts["pid"], status.words[ITEM]) for facts, status in group.workers if _is_working(status)]
        for pid, item in working:
            self._histories[pid].items[item] += 1
        return bool(working)

    def _view(self, group: ListedGroup, share: float) -> JobView:
        workers = [self._histories[facts["pid"]].view(facts, status) for facts, status in group.workers]
        command = ""
        with contextlib.suppress(psutil.Error):
            command = " ".join(psutil.Process(group.pid).cmdline()[1:])
        return JobView(group.pid, command, share, _verdict(workers, share), workers)
