"""The arguments of `envherd top`, and what it shows."""

from __future__ import annotations

import dataclasses
import sys
import time
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from envherd._cli import terminal
from envherd._cli.top.sampling import GroupSampler, JobView, WorkerView
from envherd._runtime import system
from envherd._runtime.diagnostics.messages import stack_lines

_WIDE = 150
_STYLES = {"stuck": "bold red", "slow": "yellow", "leaking": "magenta", "large": "magenta"}
_KEYS = {"j": 1, "\x1b[B": 1, "k": -1, "\x1b[A": -1}


def _text(text: str, style: str = "") -> Text:
    return Text(terminal.printable(text).replace("\n", " "), style)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    larger = ((scale, unit) for scale, unit in ((1, "s"), (1e3, "ms")) if seconds * scale >= 1)
    scale, unit = next(larger, (1e6, "us"))
    return f"{seconds * scale:.{int(seconds * scale < 10)}f}{unit}"


def _cells(worker: WorkerView, wide: bool) -> dict[str, str]:
    trend = (worker.memory_trend or 0) / 2**20
    cells = {
        "#": str(worker.index),
        "envs": worker.envs.removeprefix("envs ").removeprefix("env "),
        "pid": str(worker.pid),
        "state": f"{worker.state if wide else worker.state.partition(' env')[0][:9]} {_time(worker.seconds_in_state)}",
        "steps/s": f"{worker.steps_per_second:,.0f}",
        "step": _time(worker.step_median),
        "worst": _time(worker.step_worst),
        "reset": _time(worker.reset_median),
        "worst reset": _time(worker.reset_worst),
        "MB": f"{(worker.memory or 0) / 2**20:,.0f}" + (f" {trend:+.0f}/s" if abs(trend) >= 0.5 else ""),
        "restarts" if wide else "R": str(worker.restarts),
        "note": " ".join(worker.flags),
        "last failure": worker.last_failure or "",
    }
    return {name: cell for name, cell in cells.items() if wide or name not in ("pid", "worst reset", "last failure")}


def _ranked(job: JobView) -> list[WorkerView]:
    """Those that need a look come first, so that they show however many there are."""
    return sorted(
        job.workers,
        key=lambda worker: ("stuck" not in worker.flags, not worker.flags, not worker.restarts, worker.index),
    )


def _render(jobs: list[JobView], console: Console, rows: int, chosen: WorkerView | None = None) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for job in (job for job in jobs if job.workers):
        split = f"envs {job.share_in_envs:.0%} of the time, caller {1 - job.share_in_envs:.0%}"
        parts.append(_text(f"pid {job.pid}  {job.command[: max(10, console.width - 55)]}  {split}", "bold"))
        parts.append(_text(f"Bottleneck: {job.verdict}."))
        ranked = _ranked(job)
        table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
        first = max(0, ranked.index(chosen) - rows + 1) if chosen is not None and chosen in ranked else 0
        for name in _cells(ranked[0], console.width >= _WIDE):
            words = name in ("state", "note", "last failure")
            table.add_column(name, justify="left" if words else "right", no_wrap=True, max_width=70 if words else None)
        for worker in ranked[first : first + rows]:
            styles = [_STYLES[flag] for flag in worker.flags[:1]]
            if worker is chosen:
                styles.append("reverse")
            style = " ".join(styles)
            table.add_row(*map(_text, _cells(worker, console.width >= _WIDE).values()), style=style)
        parts += [table, _text(f"and {len(ranked) - rows} more workers" if len(ranked) > rows else "", "dim")]
    return parts or [_text("No envherd job of yours is running.")]


def _watch(sampler: GroupSampler, console: Console) -> None:
    jobs = sampler.look(0.3)
    place = 0
    stack = list[str]()
    looked = time.monotonic()
    with system.keyboard.single_keys() as next_key, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            workers = [worker for job in jobs for worker in _ranked(job)]
            place = max(0, min(place, len(workers) - 1))
            chosen = workers[place] if workers else None
            rows = max(1, (console.height - 2 - len(stack)) // max(1, len(jobs)) - 5)
            footer = _text("up and down: choose a worker   s: its Python stack   q: quit", "dim")
            live.update(Group(*_render(jobs, console, rows, chosen), *map(_text, stack), footer), refresh=True)
            key = next_key(max(0.0, looked + 0.5 - time.monotonic()))
            if key == "q":
                return
            if key in ("s", "\n") and chosen is not None:
                frames = stack_lines(system.worker.read_stack(chosen.pid)) or ["    none of your code"]
                stack = [f"Worker {chosen.index} was in:", *frames[:8]]
            elif key in _KEYS:
                place = place + _KEYS[key]
                stack = []
            else:
                jobs = sampler.look(0.5)
                looked = time.monotonic()


def top(
    pid: Annotated[int | None, typer.Argument(min=1, help="The program to show. [default: all of yours]")] = None,
    once: Annotated[bool, typer.Option("--once", help="Watch for a second, print the table, and exit.")] = False,
    as_json: terminal.JsonOption = False,
) -> None:
    """Show your running jobs: each worker's state, speed and memory."""
    console = terminal.output()
    sampler = GroupSampler(pid)
    if not system.inspection.AVAILABLE:
        terminal.say(console, "envherd top needs Linux. Elsewhere, `stats()` has the same figures for each worker.")
        raise typer.Exit(2)
    if not (once or as_json) and console.is_terminal and sys.stdin.isatty():
        _watch(sampler, console)
        return
    jobs = sampler.look(1.0)
    if as_json:
        terminal.print_json({"jobs": list(map(dataclasses.asdict, jobs))})
    else:
        console.print(Group(*_render(jobs, console, sys.maxsize)))
    if pid is not None and not jobs:
        print(f"envherd: process {pid} has no open envherd workers, or is not yours.", file=sys.stderr)
        raise typer.Exit(1)
