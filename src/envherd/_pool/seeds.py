"""Each episode's seed, and how it reaches the global generators."""

from __future__ import annotations

import importlib.machinery
import random
import sys
from types import ModuleType
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from envherd._runtime.worker.seeding import derive_seed, seed_globals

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


class GlobalSeeder:
    """Seeds the global generators. As an import hook, it also seeds a torch that is imported afterwards."""

    def __init__(self) -> None:
        self._seed = 0
        sys.meta_path.insert(0, self)

    def seed(self, seed: int) -> None:
        self._seed = seed
        seed_globals(seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_seed(module: ModuleType) -> None:
            states = random.getstate(), np.random.get_state()
            load(module)
            if module.__name__ == name:
                seed_globals(self._seed)
                random.setstate(states[0])
                np.random.set_state(states[1])

        spec.loader.exec_module = load_and_seed
        return spec  # type: ignore[no-any-return]
