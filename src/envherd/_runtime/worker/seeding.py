"""Seeds: how one is derived from others, and how it reaches a worker's global generators."""

from __future__ import annotations

import os
import random
import sys

import numpy as np


def seed_globals(seed: int | None) -> None:
    """Seed `random`, NumPy, and torch if it is imported. None takes fresh entropy."""
    if seed is None:
        seed = int.from_bytes(os.urandom(8), "little")
    random.seed(seed)
    # Up to 32 bits this is `np.random.seed(seed)`; beyond, it keeps the high bits.
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, (seed >> 32) % 2**32])
    torch = sys.modules.get("torch")
    if torch is not None:
        if torch.cuda.is_available():
            torch.manual_seed(seed % 2**64)
        else:  # the same result, without queueing a seed for each kind of device
            torch.default_generator.manual_seed(seed % 2**64)


def derive_seed(*entropy: int, spawn_key: tuple[int, ...] = (), bits: int = 32) -> int:
    """A seed of 32 or 64 bits. Users' results depend on these numbers: they must stay the same in every release."""
    return int(np.random.SeedSequence(entropy, spawn_key=spawn_key).generate_state(1, f"uint{bits}")[0])  # type: ignore[arg-type]
