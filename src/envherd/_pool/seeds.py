"""Each episode's seed."""

from __future__ import annotations

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from envherd._runtime.options import MAX_EPISODES, at_most, check_count, has_entries
from envherd._runtime.worker.randomness.seeding import derive_seed

Seeding = Literal["common", "independent", "antithetic"]


def _split_mix(state: NDArray[np.uint64], place: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `place` of the SplitMix64 generator that starts at `state`."""
    x = state + (place + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def episode_seeds(seed: int, seeding: Seeding, size: int, episodes: int) -> NDArray[np.int64]:
    """A seed for each candidate and episode. They have 31 bits, which every simulator accepts.

    Users' results depend on these numbers: they must stay the same in every release.
    """
    if seeding not in get_args(Seeding):
        raise ValueError(f"seeding must be 'common', 'independent' or 'antithetic', got {seeding!r}")
    if seeding == "antithetic" and size % 2:
        raise ValueError(
            f"seeding='antithetic' pairs candidate i with candidate i + population/2, so the population must be "
            f"even, got {size}. Add or drop a candidate, or use seeding='common'."
        )
    distinct = {"common": 1, "independent": size, "antithetic": size // 2}[seeding]
    start = np.array([derive_seed(seed, bits=64)], np.uint64)
    rows = _split_mix(start, (np.arange(size) % distinct).astype(np.uint64))
    return (_split_mix(rows[:, None], np.arange(episodes, dtype=np.uint64)) >> np.uint64(33)).astype(np.int64)


def listed_seeds(seed: Any, episodes: int, seeding: Seeding) -> NDArray[np.int64] | None:
    """The seeds, if `seed` is a list of them."""
    if not has_entries(seed):
        return None
    given = [check_count("each seed", each, least=0, most=2**63 - 1) for each in at_most("seed", seed, MAX_EPISODES)]
    if not given:
        raise ValueError("seed is an empty list: give one seed for each episode")
    if episodes not in (1, len(given)) or seeding != "common":
        raise ValueError(
            f"a list of {len(given)} seeds gives every candidate those episodes: leave out episodes= and seeding="
        )
    return np.array(given, np.int64)
