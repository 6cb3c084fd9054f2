"""What a `Collector` seeds its envs and its groups with."""

from __future__ import annotations

import numbers
from typing import Any

from envherd._runtime.options import MAX_ENVS, check_count
from envherd._runtime.worker.randomness.generators import seeded_states
from envherd._runtime.worker.randomness.seeding import ProgramSeeds, derive_seed
from envherd._vector import checks

# The first numbers of the keys for `ProgramSeeds.derive`.
_ENVS = 3
_GROUPS = 4


class Seeds:
    """`envs` has the seed of each env's first reset."""

    def __init__(self, seed: Any, num_envs: int) -> None:
        """`seed` is the user's, or the program's `ProgramSeeds`."""
        self._program = None
        if isinstance(seed, ProgramSeeds):
            self._program = seed
            _, from_numpy, _ = seed.derive(_ENVS)
            seed = from_numpy % (2**31 - MAX_ENVS)  # so that each env's fits in 31 bits, which every simulator takes
        elif isinstance(seed, numbers.Number):
            seed = check_count("seed", seed, least=0)
        self.envs = [each for each in checks.seeds(seed, num_envs) if each is not None]
        if len(self.envs) != num_envs:
            raise ValueError(f"a list of seeds needs an integer for each env, got {seed!r}")

    def generators(self, group: int) -> dict[str, Any]:
        """The states that a group's global generators begin with."""
        if self._program is not None:
            return seeded_states(*self._program.derive(_GROUPS, group))
        first = self.envs[0]
        # The list [5, 6, 7] gives the same run as the seed 5.
        entropy = [first] if self.envs == list(range(first, first + len(self.envs))) else self.envs
        seed = derive_seed(*entropy, spawn_key=(group,))
        return seeded_states(seed, seed, seed)
