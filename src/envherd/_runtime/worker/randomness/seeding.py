"""Seeds: how one is derived from others, and how it reaches the global generators of `random`, NumPy and torch."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import random
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from envherd._runtime.worker.randomness import torch_generators

# A digest of a generator's state, and a number that tells apart those who found it in that state.
Root = tuple[int, int]

_NAMES = ("random", "numpy", "torch")
_WORD = 2**32
_last_seen: dict[str, Root] = {}
# The digest of NumPy's generator when it was first seen after the program's latest seeding.
_last_seeding: int | None = None
# Each open `Collector` or `Actors` that follows the program.
_followers: weakref.WeakKeyDictionary[object, ProgramSeeds] = weakref.WeakKeyDictionary()
# Before NumPy 1.24 the global bit generator cannot be replaced.
global_bit_generator: Callable[[], Any] = getattr(
    np.random,
    "get_bit_generator",
    lambda: np.random.get_state.__self__._bit_generator,  # type: ignore[attr-defined]
)
# NumPy gives an unseeded generator 128 bits of entropy.
LARGEST_SEED = 1 << 64


def derive_seed(*entropy: int, spawn_key: tuple[int, ...] = (), bits: int = 32) -> int:
    """A seed of 32 or 64 bits. Users' results depend on these numbers: they must stay the same in every release."""
    return int(np.random.SeedSequence(entropy, spawn_key=spawn_key).generate_state(1, f"uint{bits}")[0])  # type: ignore[arg-type]


def derive_env_seed(*entropy: int) -> int:
    """A seed that envherd makes up for an env's reset. It fits in 31 bits, for SUMO and others refuse larger ones."""
    return derive_seed(*entropy) % 2**31


def seed_sequence(bit_generator: object) -> Any:
    """What it was seeded with, or None. Before NumPy 1.25 that has only a private name."""
    return getattr(bit_generator, "seed_seq", None) or getattr(bit_generator, "_seed_seq", None)


def give_seed_sequence(sequence: Any) -> None:
    """Give NumPy's global bit generator a seed sequence. Its state stays as it is, and so do its numbers."""
    bit_generator = global_bit_generator()
    state = bit_generator.state
    bit_generator.__init__(sequence)  # the attribute is read-only
    bit_generator.state = state


def numpy_seed(seed: int) -> int | list[int]:
    """What `np.random.seed` is given for a seed. It takes no single number of more than 32 bits."""
    return seed if seed < _WORD else [seed % _WORD, (seed >> 32) % _WORD]


def seed_each(python: int, numpy: int, torch: int) -> None:
    """Seed the global generators. Torch gets its seed even if it is imported later."""
    random.seed(python)
    np.random.seed(numpy_seed(numpy))
    torch_generators.set_stored({"torch_seed": torch % 2**64})


def seed_globals(seed: int) -> None:
    seed_each(seed, seed, seed)


# Whether the program has seeded a generator. The system's entropy has more bits than the seeds that programs choose.


def is_seeded(bit_generator: object) -> bool:
    entropy = getattr(seed_sequence(bit_generator), "entropy", None)
    return not isinstance(entropy, int) or entropy < LARGEST_SEED


def _torch_is_seeded() -> bool:
    torch = torch_generators.imported()
    return torch is not None and bool(torch.initial_seed() < _WORD)


def _random_is_seeded() -> bool:
    """`random` does not keep its seed. Until the first draw, one of 32 bits can be worked out from the state.

    This undoes the two passes of the Mersenne Twister's `init_by_array` for one word, and tries the result.
    """
    words = random.getstate()[1]

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor

    before, word = (((words[at] + at) ^ mixed(words[at - 1], 1566083941)) % _WORD for at in (4, 5))
    initial: Any = np.random.RandomState(19650218).get_state()
    seed = (word - (int(initial[1][5]) ^ mixed(before, 1664525))) % _WORD
    return bool(random.Random(seed).getstate()[1] == words)


def _digests() -> dict[str, int]:
    parts = {
        "random": repr(random.getstate()).encode(),
        "numpy": repr(_plain(np.random.get_state(legacy=False))).encode(),
        "torch": os.urandom(8),
    }
    if (torch := torch_generators.imported()) is not None:
        parts["torch"] = torch.get_rng_state().numpy().tobytes()
    return {name: int.from_bytes(hashlib.blake2b(parts[name], digest_size=16).digest(), "little") for name in _NAMES}


@dataclasses.dataclass(frozen=True)
class ProgramSeeds:
    """For each global generator, entropy that is the same in every run of a program that seeds it.

    Nothing is drawn, for that would change the program's own numbers. So two groups can find a generator in the same
    state, and a count tells them apart. It starts again if the program has seeded NumPy back to that state, for that
    is a request to repeat a run.
    """

    roots: tuple[Root, ...]

    @classmethod
    def fresh(cls) -> ProgramSeeds:
        return cls(tuple((int.from_bytes(os.urandom(8), "little"), 0) for _ in _NAMES))

    @classmethod
    def capture(cls) -> ProgramSeeds:
        global _last_seeding
        digests = _digests()
        # `np.random.seed` drops the seed sequence. Putting one in its place lets the next seeding show.
        if seed_sequence(global_bit_generator()) is None:
            give_seed_sequence(np.random.SeedSequence(digests["numpy"] % 2**64))
            if digests["numpy"] in (_last_seeding, _last_seen.get("numpy", (None, 0))[0]):
                _last_seen.clear()
            _last_seeding = digests["numpy"]
        for name, digest in digests.items():
            last, count = _last_seen.get(name, (None, 0))
            _last_seen[name] = digest, count + 1 if digest == last else 0
        return cls(tuple(_last_seen[name] for name in _NAMES))

    def derive(self, *key: int) -> tuple[int, int, int]:
        """Seeds of 64 bits for `random`, NumPy and torch, which differ for each `key`."""
        python, numpy, torch = (derive_seed(*root, spawn_key=key, bits=64) for root in self.roots)
        return python, numpy, torch

    def apply(self, *key: int) -> None:
        """Seed the generators, differently for each `key`."""
        seed_each(*self.derive(*key))


def follow_program(follower: object, inherit: str, advice: str, by_state_alone: bool = False) -> ProgramSeeds:
    """For the constructor of a `Collector` or `Actors` that is given no seed. Call `stop_following` at its close.

    `random` and torch do not show that they were seeded again. So where the program has seeded one of them, the same
    state gives the same numbers, except to followers that are open at the same time. With `by_state_alone` that holds
    for every generator: programs rely on it to get a second `Collector` that plays as the first did.
    """
    if inherit == "none":
        return ProgramSeeds.fresh()
    if is_seeded(global_bit_generator()) and _is_one_of_several_ranks():
        warnings.warn(
            f"envherd: this {type(follower).__name__} has no seed, so it follows the seed that your program gave "
            f"NumPy. If that is the same in every rank of this job, they all collect the same rollouts. {advice}",
            stacklevel=3,
        )
    roots = list(ProgramSeeds.capture().roots)
    hides_seeding = {"random": _random_is_seeded(), "numpy": False, "torch": _torch_is_seeded()}
    for place, name in enumerate(_NAMES):
        if by_state_alone or hides_seeding[name]:
            digest = roots[place][0]
            others = [seeds.roots[place] for seeds in _followers.values()]
            roots[place] = digest, max((count + 1 for other, count in others if other == digest), default=0)
    seeds = _followers[follower] = ProgramSeeds(tuple(roots))
    return seeds


def stop_following(follower: object) -> None:
    _followers.pop(follower, None)


def _is_one_of_several_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"  # as torchrun sets them


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
