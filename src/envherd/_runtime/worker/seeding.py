"""Seeds: how one is derived from others, and how it reaches the global generators of `random`, NumPy and torch."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import random
import sys
from typing import Any

import numpy as np

from envherd._runtime.worker import cuda_generators

_NAMES = ("random", "numpy", "torch")
_last_seen: dict[str, tuple[int, int]] = {}
# What torch is to be seeded with, if it is imported later.
torch_seed: int | None = None


def derive_seed(*entropy: int, spawn_key: tuple[int, ...] = (), bits: int = 32) -> int:
    """A seed of 32 or 64 bits. Users' results depend on these numbers: they must stay the same in every release."""
    return int(np.random.SeedSequence(entropy, spawn_key=spawn_key).generate_state(1, f"uint{bits}")[0])  # type: ignore[arg-type]


def derive_env_seed(*entropy: int) -> int:
    """A seed that envherd makes up for an env's reset. It fits in 31 bits, for SUMO and others refuse larger ones."""
    return derive_seed(*entropy) % 2**31


def seed_sequence(bit_generator: object) -> Any:
    """What it was seeded with, or None. Before NumPy 1.25 that has only a private name."""
    return getattr(bit_generator, "seed_seq", None) or getattr(bit_generator, "_seed_seq", None)


def _entropy() -> int:
    return int.from_bytes(os.urandom(8), "little")


def _seed_each(python: int, numpy: int, torch: int) -> None:
    global torch_seed
    random.seed(python)
    # Up to 32 bits this is `np.random.seed(seed)`; beyond, it keeps the high bits.
    np.random.seed(numpy if numpy < 2**32 else [numpy % 2**32, (numpy >> 32) % 2**32])
    torch_seed = torch % 2**64
    seed_torch()


def torch_generator() -> Any:
    """Torch's global generator on the CPU, or None if torch has not been imported."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def use_bit_generator(bit_generator: Any) -> None:
    """Replace that of NumPy's global generator, as a program may from NumPy 1.24 on."""
    np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined, no-untyped-call, unused-ignore]


def seed_torch() -> None:
    """Give torch the last seed. A worker calls this again if it imports torch later."""
    torch = sys.modules.get("torch")
    if torch is not None and torch_seed is not None:
        torch.default_generator.manual_seed(torch_seed)
        cuda_generators.seed(torch_seed)


def seed_globals(seed: int) -> None:
    _seed_each(seed, seed, seed)


def generator_states() -> dict[str, Any]:
    """The states of the global generators, as plain data and arrays."""
    states: dict[str, Any] = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if (cuda := cuda_generators.states()) is not None:
        states["cuda"] = cuda
    if "torch" in sys.modules:
        return {**states, "torch": sys.modules["torch"].get_rng_state().numpy()}
    return {**states, "torch_seed": torch_seed}


def set_generator_states(states: dict[str, Any]) -> None:
    global torch_seed
    version, words, gauss = states["random"]
    random.setstate((version, tuple(words), gauss))
    kind = states["numpy"]["bit_generator"]
    if hasattr(np.random, "get_bit_generator") and type(np.random.get_bit_generator()).__name__ != kind:
        use_bit_generator(getattr(np.random, kind)())
    np.random.set_state(states["numpy"])
    if "torch" in states and "torch" in sys.modules:
        sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(np.array(states["torch"])))
    elif "torch_seed" in states:
        torch_seed = states["torch_seed"]
        seed_torch()
    if "cuda" in states:
        cuda_generators.set_states(states["cuda"])


@dataclasses.dataclass(frozen=True)
class ProgramSeeds:
    """For each global generator, entropy that is the same in every run of a program that seeds it."""

    roots: tuple[tuple[int, int], ...]

    @classmethod
    def fresh(cls) -> ProgramSeeds:
        return cls(tuple((_entropy(), 0) for _ in _NAMES))

    @classmethod
    def capture(cls) -> ProgramSeeds:
        """It draws nothing, for that would change the program's own numbers. So a count tells two groups apart."""
        states = generator_states()
        parts = {"random": repr(states["random"]).encode(), "numpy": repr(_plain(states["numpy"])).encode()}
        parts["torch"] = states["torch"].tobytes() if "torch" in states else os.urandom(8)
        for name in _NAMES:
            digest = int.from_bytes(hashlib.blake2b(parts[name], digest_size=16).digest(), "little")
            last, count = _last_seen.get(name, (None, 0))
            _last_seen[name] = digest, count + 1 if digest == last else 0
        return cls(tuple(_last_seen[name] for name in _NAMES))

    def apply(self, *key: int) -> None:
        """Seed the generators, differently for each `key`."""
        _seed_each(*(derive_seed(*root, spawn_key=key, bits=64) for root in self.roots))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
