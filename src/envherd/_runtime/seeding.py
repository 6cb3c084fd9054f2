"""The global generators of a worker."""

from __future__ import annotations

import os
import random
import sys


def seed_globals(seed: int | None) -> None:
    """Seed `random`, and NumPy and torch if they are imported. None takes fresh entropy."""
    if seed is None:
        seed = int.from_bytes(os.urandom(8), "little")
    random.seed(seed)
    if "numpy" in sys.modules:
        # Up to 32 bits this is `np.random.seed(seed)`; beyond, it keeps the high bits.
        sys.modules["numpy"].random.seed(seed if seed < 2**32 else [seed % 2**32, (seed >> 32) % 2**32])
    torch = sys.modules.get("torch")
    if torch is not None:
        if torch.cuda.is_available():
            torch.manual_seed(seed % 2**64)
        else:  # the same result, without queueing a seed for each kind of device
            torch.default_generator.manual_seed(seed % 2**64)
