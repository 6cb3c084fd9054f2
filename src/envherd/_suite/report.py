"""What `evaluate_policy` returns."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envherd._suite.outcome import EpisodeOutcome, encode

_Z = statistics.NormalDist().inv_cdf(0.975)


def _wilson(successes: int, count: int) -> tuple[float, float]:
    middle = (successes + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    # At the ends, rounding would leave the rate itself just outside.
    return (middle - margin if successes else 0.0), (middle + margin if successes < count else 1.0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TaskReport:
    """One task's episodes, in the order of their seeds.

    Attributes:
        seeds: each episode's seed.
        returns: each episode's return; NaN if it failed. For vector rewards, the shape of the env's `reward_space`
            follows: there is then a return for each agent, player or objective.
        lengths: each episode's steps; 0 if it failed.
        successes: whether each is known to have succeeded.
        infos: each episode's last info, with plain values, lists, dicts and arrays. Anything else is its `repr`.
        failed: whether each could not be played to its end. Such an episode is neither a success nor a miss.
        errors: for each episode that failed, by seed, the error as text.
        videos: for each episode that was filmed, by seed, its file.
        success_rate: the share of all episodes that succeeded. It is NaN if any failed, or with `success=None`.
        success_interval: the rate's 95% Wilson interval. Its low end takes failed episodes for misses, and its high
            end for successes.
    """

    seeds: NDArray[np.int64]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    successes: NDArray[np.bool_]
    infos: list[dict[str, Any]]
    failed: NDArray[np.bool_]
    errors: dict[int, str]
    videos: dict[int, Path]
    success_rate: float
    success_interval: tuple[float, float]

    def __repr__(self) -> str:
        return "\n".join(_table([_HEADINGS[1:], _cells(self)], names=False))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `evaluate_policy` returns. It prints as a table.

    Attributes:
        tasks: each task's report, by name, in the order in which they were given.
        success_rate: the mean of the tasks' rates. It is NaN if any episode failed, or with `success=None`.
    """

    tasks: dict[str, TaskReport]
    success_rate: float

    def as_dict(self) -> dict[str, Any]:
        """All of it as values that `json.dump` takes. NaN becomes None, and infos have their stored form."""
        return {
            "success_rate": _plain(self.success_rate),
            "failed": sum(len(task.errors) for task in self.tasks.values()),
            "tasks": {name: _task_as_dict(task) for name, task in self.tasks.items()},
        }

    def __repr__(self) -> str:
        tasks = self.tasks.values()
        rows = [_HEADINGS, *((_as_text(name), *_cells(task)) for name, task in self.tasks.items())]
        count = sum(len(task.seeds) for task in tasks)
        failed = sum(len(task.errors) for task in tasks)
        rows.append(("all tasks", f"{count:,}", f"{failed:,}", _rate(list(tasks)), "", "", ""))
        lines = _table(rows)
        if failed:
            lines.append("A failed episode is neither a success nor a miss, and is left out of returns and lengths.")
        for name, task in self.tasks.items():
            for seed, error in list(task.errors.items())[:1]:
                more = f" and {len(task.errors) - 1:,} more" if len(task.errors) > 1 else ""
                lines.append(f"{_as_text(name)}: seed {seed}{more} failed: {_as_text(error.splitlines()[0])}")
        return "\n".join(lines)


def task_report(outcomes: Sequence[EpisodeOutcome], judged: bool, folder: Path | None) -> TaskReport:
    """`judged` is whether there is any measure of success."""
    errors = {each.seed: each.error for each in outcomes if each.error is not None}
    wins = sum(bool(each.success) for each in outcomes)
    count = len(outcomes)
    shape = next((np.shape(each.total) for each in outcomes if each.error is None), ())
    interval = _wilson(wins, count)[0], _wilson(wins + len(errors), count)[1]
    return TaskReport(
        seeds=np.array([each.seed for each in outcomes], np.int64),
        returns=np.array([np.broadcast_to(each.total, shape) for each in outcomes], np.float64),
        lengths=np.array([each.length for each in outcomes], np.int64),
        successes=np.array([bool(each.success) for each in outcomes]),
        infos=[each.info for each in outcomes],
        failed=np.array([each.error is not None for each in outcomes]),
        errors=errors,
        videos={each.seed: folder / each.video for each in outcomes if folder and each.video},
        success_rate=wins / count if judged and not errors else math.nan,
        success_interval=interval if judged else (math.nan, math.nan),
    )


def _plain(numbers: float | list[Any]) -> Any:
    return None if np.isnan(numbers).any() else encode(numbers)


def _task_as_dict(task: TaskReport) -> dict[str, Any]:
    seeds = task.seeds.tolist()
    return {
        "success_rate": _plain(task.success_rate),
        "success_interval": [_plain(each) for each in task.success_interval],
        "seeds": seeds,
        "returns": [_plain(each) for each in task.returns.tolist()],
        "lengths": task.lengths.tolist(),
        "successes": [None if failed else bool(won) for won, failed in zip(task.successes, task.failed, strict=True)],
        "infos": encode(task.infos),
        "errors": [task.errors.get(seed) for seed in seeds],
    }


# The table

_HEADINGS = ("task", "episodes", "failed", "success", "95% interval", "mean return", "mean length")


def _as_text(text: str) -> str:
    """Users' text, such that it cannot drive a terminal or break a row."""
    return text if text.isprintable() else repr(text)


def _is_judged(task: TaskReport) -> bool:
    return not math.isnan(task.success_interval[0])


def _rate(tasks: list[TaskReport]) -> str:
    """The mean rate; or with failed episodes, the least and the most that it could be."""
    if not all(map(_is_judged, tasks)):
        return "-"
    least = statistics.fmean(task.successes.mean() for task in tasks)
    unknown = statistics.fmean(task.failed.mean() for task in tasks)
    return f"{least:.1%} to {least + unknown:.1%}" if unknown else f"{least:.1%}"


def _numbers(mean: float | list[Any]) -> str:
    return f"[{'  '.join(map(_numbers, mean))}]" if isinstance(mean, list) else f"{mean:,.2f}"


def _cells(task: TaskReport) -> tuple[str, ...]:
    played = ~task.failed
    low, high = task.success_interval
    return (
        f"{len(task.seeds):,}",
        f"{len(task.errors):,}",
        _rate([task]),
        f"{low:.1%} to {high:.1%}" if _is_judged(task) else "-",
        _numbers(task.returns[played].mean(axis=0).tolist()) if played.any() else "-",
        f"{task.lengths[played].mean():,.1f}" if played.any() else "-",
    )


def _table(rows: Sequence[Sequence[str]], names: bool = True) -> list[str]:
    """Columns are set to the right, but for the first if it has `names`. No cell is ever cut or wrapped."""
    from rich.cells import cell_len  # here, so that workers do not load Rich

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [gap + cell for gap, cell in zip(gaps, row, strict=True)]
        if names:
            cells[0] = row[0] + gaps[0]
        lines.append("  ".join(cells).rstrip())
    return lines
