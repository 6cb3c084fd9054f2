"""What every benchmark shares: contenders run in turns, and are reported as medians with their spread."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

import psutil


@dataclasses.dataclass
class Table:
    """One workload: each contender's samples, in `unit`."""

    title: str
    unit: str
    samples: dict[str, list[float]]
    baseline: str | None = None

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def ratio(self, name: str, other: str) -> float:
        """The median of the ratios within each round, which cancels the machine's slow drift."""
        return statistics.median(a / b for a, b in zip(self.samples[name], self.samples[other], strict=True))

    def __str__(self) -> str:
        width = max(map(len, self.samples))
        lines = [f"{self.title} ({self.unit}; median, and lowest to highest)"]
        for name, values in self.samples.items():
            median, low, high = (
                f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (self.median(name), min(values), max(values))
            )
            ratio = f"  {self.ratio(name, self.baseline):6.2f}x {self.baseline}" if self.baseline else ""
            lines.append(f"  {name:<{width}}  {median:>9}  {f'{low} to {high}':>20}{ratio}")
        return "\n".join(lines)


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Call each contender once a round, starting each round one further along."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(contenders[name]())
    return samples


def rate_of(work: Callable[[], float], seconds: float) -> float:
    """Repeats `work`, which returns how much it did, at least once."""
    done, began = 0.0, time.perf_counter()
    while not done or time.perf_counter() - began < seconds:
        done += work()
    return done / (time.perf_counter() - began)


def then_quiet(result: float) -> float:
    """Returns once the machine is quiet: PufferLib's workers spin for half a second, and OpenMP's threads a little."""
    for _ in range(15):
        if psutil.cpu_percent(0.03) < 25:
            break
    return result
