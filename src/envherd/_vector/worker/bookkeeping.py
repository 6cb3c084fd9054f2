"""Keeps the usual wrappers' work through a restart: `Monitor`'s file, videos, and an episode's statistics."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, RecordVideo

from envherd._runtime.serialization import standalone
from envherd._runtime.worker import imports
from envherd._vector.worker.layers import attribute, layers

_MONITOR = "stable_baselines3.common.monitor"


def _is_monitor(layer: Any) -> bool:
    return any(kind.__module__ == _MONITOR for kind in type(layer).__mro__)


def _recorder(env: Any) -> Any:
    """The wrapper that reports episodes, unless one outside it changes rewards or where episodes end."""
    for layer in layers(env):
        if isinstance(layer, RecordEpisodeStatistics) or _is_monitor(layer):
            return layer
        ends_at_a_lost_life = attribute(layer, "was_real_done") is not None
        if isinstance(layer, gymnasium.RewardWrapper | NormalizeReward) or ends_at_a_lost_life:
            return None
    return None


def statistics_key(env: Any) -> str | None:
    recorder = _recorder(env)
    return None if recorder is None else getattr(recorder, "_stats_key", "episode")


def report_cut(env: Any, total: float, length: int) -> dict[str, Any]:
    """What the last info of an episode that a restart has cut is to hold."""
    recorder, key = _recorder(env), statistics_key(env)
    if key is None or not length:
        return {}
    statistics = {
        "r": total,
        "l": length,
        "t": round(time.time() - recorder.t_start, 6) if _is_monitor(recorder) else 0.0,
    }
    if getattr(recorder, "results_writer", None) is not None:
        recorder.results_writer.write_row(statistics)
    return {key: statistics}


def _append_results(module: ModuleType) -> None:
    if module.__name__ != _MONITOR:
        return
    original = module.ResultsWriter.__init__

    @functools.wraps(original)
    def append(
        writer: Any, filename: Any = "", header: Any = None, extra_keys: Any = (), override_existing: bool = True
    ) -> None:
        name, ending = str(filename), module.Monitor.EXT
        path = (
            name if name.endswith(ending) else os.path.join(name, ending) if os.path.isdir(name) else f"{name}.{ending}"
        )
        with contextlib.suppress(OSError, ValueError, KeyError), open(path, encoding="utf-8") as file:
            writer.first_start, override_existing = json.loads(file.readline()[1:])["t_start"], False
        original(writer, filename, header, extra_keys, override_existing)

    module.ResultsWriter.__init__ = append


def before_successors() -> None:
    """Call before a successor builds its envs."""
    standalone.on_load.append(_append_results)
    imports.when_imported(_MONITOR, lambda: _append_results(sys.modules[_MONITOR]))


def after_successor(env: Any, number: int) -> None:
    """`number` counts the env's predecessors."""
    for layer in layers(env):
        if isinstance(layer, RecordVideo):  # it counts episodes from 0 again
            layer.name_prefix += f"-{number}"
        elif _is_monitor(layer):
            layer.t_start = getattr(layer.results_writer, "first_start", layer.t_start)
