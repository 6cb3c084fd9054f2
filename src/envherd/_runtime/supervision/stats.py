"""What `stats()` returns."""

from __future__ import annotations

import dataclasses

from envherd._runtime.ipc.status import STEPS
from envherd._runtime.supervision.handle import WorkerHandle


@dataclasses.dataclass(frozen=True)
class WorkerStats:
    """One worker, over all its processes.

    `index`, `label` and `pid` are its number, what it holds and its process, and `restarts` counts its restarts. A
    stall is noticed only while you wait for a worker or call `stats()`, so it may have lasted longer than shown.

    Attributes:
        steps: env steps, tasks or episodes finished, or items sent.
        busy: the share of its time spent at work, from 0 to 1.
        step_time: mean seconds at work for each step; None before the first.
        memory: resident bytes; None if it has no process.
        state: "idle", "starting", "failed", "closed", or what it is doing and for how long it has stalled.
        steps_per_second: over its last 32 requests. This and the next four are None until there is a figure.
        step_median: seconds for one env's step, without resets, over those requests.
        step_worst: the longest such time in about the last ten seconds of work.
        reset_median: seconds for a reset, over the last 32.
        reset_worst: the longest reset in about the last ten seconds of work.
    """

    index: int
    label: str
    pid: int | None
    steps: int
    busy: float
    step_time: float | None
    memory: int | None
    restarts: int
    state: str
    steps_per_second: float | None = None
    step_median: float | None = None
    step_worst: float | None = None
    reset_median: float | None = None
    reset_worst: float | None = None

    @classmethod
    def of(cls, worker: WorkerHandle, now: float, stalled: float, memory: int | None, closed: bool) -> WorkerStats:
        status = worker.process.status
        steps = worker.earlier_steps + status.words[STEPS]
        seconds = worker.busy_seconds
        if closed or worker.failure is not None:
            state = "closed" if closed else "failed"
        elif worker.ready and worker.busy:
            state = status.stage + (f", stalled {stalled:.0f} s" if stalled >= 1 else "")
        else:
            state = "idle" if worker.ready else "starting"
        busy = min(1.0, (seconds + stalled) / max(now - worker.created, 1e-9))
        step_time = seconds / steps if steps else None
        return cls(
            worker.index,
            worker.label,
            worker.process.pid,
            steps,
            busy,
            step_time,
            memory,
            worker.restarts,
            state,
            *status.recent_figures(),
        )


class Stats(tuple[WorkerStats, ...]):
    """One `WorkerStats` for each worker. Prints as a table."""

    __slots__ = ()

    def as_dict(self, prefix: str = "envherd/") -> dict[str, float]:
        """Each number, under a key such as "envherd/worker0/step_median", for TensorBoard or Weights & Biases."""
        return {
            f"{prefix}worker{row.index}/{name}": value
            for row in self
            for name, value in vars(row).items()
            if name not in ("index", "pid") and isinstance(value, int | float)
        }

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [
            (
                "worker",
                "holds",
                "pid",
                "steps",
                "busy",
                "step time",
                "recent step",
                "recent reset",
                "memory",
                "restarts",
                "state",
            )
        ]
        rows += [
            (
                str(row.index),
                row.label or "-",
                str(row.pid or "-"),
                f"{row.steps:,}",
                f"{row.busy:.0%}",
                *(
                    "-" if each is None else f"{each * 1e3:,.3f} ms"
                    for each in (row.step_time, row.step_median, row.reset_median)
                ),
                "-" if row.memory is None else f"{row.memory / 2**20:,.0f} MB",
                str(row.restarts),
                row.state,
            )
            for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
        return "\n".join("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
