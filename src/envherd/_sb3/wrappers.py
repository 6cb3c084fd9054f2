"""Keeps the work of SB3's wrappers through a restart: see `_vector/worker/wrappers.py`. It does not import SB3."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from envherd._runtime.serialization import standalone
from envherd._runtime.worker import imports
from envherd._vector.worker.layers import attribute
from envherd._vector.worker.wrappers import Counter, Support

_MONITOR = "stable_baselines3.common.monitor"
_ATARI = "stable_baselines3.common.atari_wrappers"
_rebuilding = False


class _RunningSum:
    """A `Monitor` has only a list of its episode's rewards, which is too long to add up at each step."""

    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor
        self._rewards: list[float] = []
        self._total = 0.0
        self._length = 0

    def __call__(self) -> tuple[float, int]:
        rewards = self._monitor.rewards
        if rewards is not self._rewards:  # each reset makes a new list
            self._rewards = rewards
            self._total = 0.0
            self._length = 0
        self._total = sum(rewards[self._length :], self._total)
        self._length = len(rewards)
        return self._total, self._length


class _Monitor(Support):
    def statistics_key(self, wrapper: Any) -> str | None:
        return "episode"

    def counter(self, wrapper: Any) -> Counter:
        return _RunningSum(wrapper)

    def report_cut(self, wrapper: Any, total: float, length: int) -> dict[str, Any]:
        statistics = {"r": round(total, 6), "l": length, "t": round(time.time() - wrapper.t_start, 6)}
        if wrapper.results_writer is not None:
            wrapper.results_writer.write_row(statistics)
        return statistics

    def take_over(self, wrapper: Any, predecessors: int) -> None:
        wrapper.t_start = getattr(wrapper.results_writer, "first_start", wrapper.t_start)


class _EpisodicLife(Support):
    def game_goes_on(self, wrapper: Any) -> bool:
        return not wrapper.was_real_done

    def end_game(self, wrapper: Any) -> None:
        wrapper.was_real_done = True


_EPISODIC_LIFE = _EpisodicLife()
SUPPORT = {
    f"{_MONITOR}.Monitor": _Monitor(
        lasting=("total_steps",), lists=("episode_returns", "episode_lengths", "episode_times"), incidental=("t_start",)
    ),
    f"{_ATARI}.EpisodicLifeEnv": _EPISODIC_LIFE,
    # Only the frame that ends a game can come from an earlier step.
    f"{_ATARI}.MaxAndSkipEnv": Support(incidental=("_obs_buffer",)),
}


def support_of_copy(layer: Any) -> Support | None:
    """CleanRL, Tianshou and many programs carry their own copy of `EpisodicLifeEnv`, with the same flag."""
    return _EPISODIC_LIFE if isinstance(attribute(layer, "was_real_done"), bool) else None


def _results_path(filename: Any, ending: str) -> str:
    """The file that a `ResultsWriter` makes of this argument."""
    name = str(filename)
    if name.endswith(ending):
        return name
    return os.path.join(name, ending) if os.path.isdir(name) else f"{name}.{ending}"


def _append_results(module: ModuleType) -> None:
    """A `Monitor` empties its file as it is built. One that takes another's place must go on with it."""
    if module.__name__ != _MONITOR or hasattr(module.ResultsWriter.__init__, "appends"):
        return
    original = module.ResultsWriter.__init__

    @functools.wraps(original)
    def append(
        writer: Any, filename: Any = "", header: Any = None, extra_keys: Any = (), override_existing: bool = True
    ) -> None:
        if _rebuilding:
            path = _results_path(filename, module.Monitor.EXT)
            with contextlib.suppress(OSError, ValueError, KeyError), open(path, encoding="utf-8") as file:
                writer.first_start = json.loads(file.readline()[1:])["t_start"]
                override_existing = False
        original(writer, filename, header, extra_keys, override_existing)

    append.appends = True  # type: ignore[attr-defined]
    module.ResultsWriter.__init__ = append


@contextlib.contextmanager
def rebuilding() -> Iterator[None]:
    global _rebuilding
    if _append_results not in standalone.on_load:
        standalone.on_load.append(_append_results)
    imports.when_imported(_MONITOR, lambda: _append_results(sys.modules[_MONITOR]))
    _rebuilding = True
    try:
        yield
    finally:
        _rebuilding = False
