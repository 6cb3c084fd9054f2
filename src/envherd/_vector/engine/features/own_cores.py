"""Decides whether each worker keeps to a core of its own: by being pinned, or by moving back (`system/own_core.py`).

Known-safe envs in exactly one worker for each core are pinned, so two such jobs share every core evenly. Other envs'
threads and simulators must not inherit a single core, so workers that were packed by hand only move back.
"""

from __future__ import annotations

from collections.abc import Sequence

from envherd._runtime.options import Options
from envherd._vector.buffers.layout import EnvDescription


def may_pin(descriptions: Sequence[EnvDescription]) -> bool:
    """Only envs that are known to pack: the threads and simulators that others start would inherit the one core."""
    return all(description.packable for description in descriptions)


def workers_to_spread(options: Options, descriptions: Sequence[EnvDescription], num_workers: int) -> int:
    """How many workers are to move back to their cores: all or none. Envs packed by hand are taken to compute."""
    if options.backend != "local" or options.threads_per_worker != 1 or may_pin(descriptions):
        return 0
    return num_workers if 1 < num_workers < len(descriptions) else 0
