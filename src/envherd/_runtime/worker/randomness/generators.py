"""Saves and puts back random generators: single ones, and the global ones of `random`, NumPy and torch.

A state is plain data and arrays, in the form that docs/formats.md describes.
"""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from envherd._runtime.worker.randomness import generator_memory, seeding, torch_generators
from envherd._runtime.worker.randomness.seeding import global_bit_generator

_TORCH = "torch.Generator"
_KIND_OF_CLASS = {
    random.Random: "Random",
    **{getattr(np.random, name): name for name in ("Generator", "RandomState", "SeedSequence")},
    **{getattr(np.random, name): "BitGenerator" for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")},
}
KINDS = (*dict.fromkeys(_KIND_OF_CLASS.values()), _TORCH)
# NumPy leaves the seed sequence out of a state, though `spawn` makes children from it, and counts them there.
_SEQUENCE = "seed_sequence"
_modules = sys.modules
_ALL = slice(None)


# Single generators


def kind_of(value: Any) -> str | None:
    """One of `KINDS`, or None for what is no generator."""
    is_torchs = type(value) is getattr(_modules.get("torch"), "Generator", None)
    return _TORCH if is_torchs else _KIND_OF_CLASS.get(type(value))


def state_of(generator: Any, kind: str) -> Any:
    if kind == "Generator":
        return state_of(generator.bit_generator, "BitGenerator")
    if kind == "BitGenerator":
        sequence = seeding.seed_sequence(generator)
        return {**generator.state, _SEQUENCE: sequence.state} if kind_of(sequence) else generator.state
    if kind == "SeedSequence":
        return generator.state
    if kind == "RandomState":
        return generator.get_state(legacy=False)
    if kind == "Random":
        return generator.getstate()
    return {"device": str(generator.device), "state": generator.get_state().numpy()}


def set_state(generator: Any, kind: str, state: Any) -> None:
    if kind == "Generator":
        set_state(generator.bit_generator, "BitGenerator", state)
    elif kind == "BitGenerator":
        generator.state = {key: value for key, value in state.items() if key != _SEQUENCE}
        if _SEQUENCE in state and kind_of(sequence := seeding.seed_sequence(generator)):
            set_state(sequence, "SeedSequence", state[_SEQUENCE])
    elif kind == "SeedSequence":
        generator.__init__(**state)  # its attributes are read-only, and others may hold this very object
    elif kind == "RandomState":
        generator.set_state(state)
    elif kind == "Random":
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(torch_generators.as_tensor(state["state"]))


def reseed(generator: Any, seed: int) -> None:
    """In place, for others may hold this very object."""
    kind = kind_of(generator)
    if kind == "Generator":
        reseed(generator.bit_generator, seed)
    elif kind in ("BitGenerator", "SeedSequence"):
        set_state(generator, kind, state_of(type(generator)(seed), kind))
    elif kind == _TORCH:
        generator.manual_seed(seed)
    elif kind is not None:
        generator.seed(seed)


def with_state(kind: str, state: Any) -> Any:
    """A new generator."""
    if kind == _TORCH:
        generator = importlib.import_module("torch").Generator(state["device"])
    elif kind == "Random":
        generator = random.Random()
    elif kind == "SeedSequence":
        generator = np.random.SeedSequence()
    else:
        bit_generator = getattr(np.random, state["bit_generator"])()
        generator = bit_generator if kind == "BitGenerator" else getattr(np.random, kind)(bit_generator)
    set_state(generator, kind, state)
    return generator


def validate(kind: str, state: Any) -> None:
    """Raise unless a generator of that kind would take this state. It does not import torch."""
    if kind == _TORCH:
        if not (isinstance(state["device"], str) and np.asarray(state["state"]).dtype == np.uint8):
            raise ValueError("one of torch's generators has no state")
    # Other packages have bit generators too.
    elif kind in ("Random", "SeedSequence") or hasattr(np.random, state["bit_generator"]):
        with_state(kind, state)


# The global generators. The modules `random` and `np.random` have the methods of the generators behind them.


def global_states() -> dict[str, Any]:
    return {
        "random": state_of(random, "Random"),
        "numpy": state_of(np.random, "RandomState"),
        **torch_generators.stored(),
    }


def seeded_states(python: int, numpy: int, torch: int) -> dict[str, Any]:
    """What `global_states` would give after `seeding.seed_each`. The global generators are not touched."""
    return {
        "random": state_of(random.Random(python), "Random"),
        "numpy": state_of(np.random.RandomState(seeding.numpy_seed(numpy)), "RandomState"),
        "torch_seed": torch,
    }


def _use_bit_generator(bit_generator: Any) -> None:
    """Replace that of NumPy's global generator, as a program may from NumPy 1.24 on."""
    np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined, no-untyped-call, unused-ignore]


def set_global_states(states: Mapping[str, Any]) -> None:
    set_state(random, "Random", states["random"])
    if type(global_bit_generator()).__name__ != (name := states["numpy"]["bit_generator"]):
        _use_bit_generator(getattr(np.random, name)())
    set_state(np.random, "RandomState", states["numpy"])
    torch_generators.set_stored(states)


def validate_globals(states: Mapping[str, Any]) -> None:
    """Raise unless the global generators would take these states. It changes none of them."""
    with_state("Random", states["random"])
    with_state("RandomState", states["numpy"])
    if "torch" in states:
        state = {"device": "cpu", "state": np.array(states["torch"], np.uint8)}
        if torch_generators.imported() is not None:
            with_state(_TORCH, state)


class GeneratorState:
    """The global generators' states for one of several owners in a process, such as packed envs.

    At first it has the present states. Where it can, it copies them as raw memory, which holds only in this process.
    """

    def __init__(self) -> None:
        self._views = generator_memory.views()
        # With views, and while NumPy has the bit generator that they show:
        self._python = memoryview(bytearray(generator_memory.TWISTER_BYTES))
        self._numpy = memoryview(bytearray(generator_memory.TWISTER_BYTES))
        self._gaussian = memoryview(bytearray(generator_memory.GAUSSIAN_BYTES))
        self._gauss_next: float | None = None
        self._random: Any = getattr(random.getstate, "__self__", None)
        # Otherwise, the bit generator and the two states:
        self._public: tuple[Any, Any, Any] | None = None
        self.save()

    def save(self) -> None:
        """Take the generators' present state."""
        views = self._views
        bit_generator = global_bit_generator()
        if views is not None and bit_generator is views[3]:
            self._python[:], self._numpy[:], self._gaussian[:], _ = views
            self._gauss_next = self._random.gauss_next
            self._public = None
        else:
            self._public = bit_generator, state_of(random, "Random"), state_of(np.random, "RandomState")
        self._torch = torch_generators.save()

    def load(self) -> None:
        """Give the generators the state that was last saved."""
        if self._public is None:
            python, numpy, gaussian, twister = self._views  # type: ignore[misc]
            if global_bit_generator() is not twister:
                _use_bit_generator(twister)
            python[:] = self._python
            numpy[:] = self._numpy
            gaussian[:] = self._gaussian
            self._random.gauss_next = self._gauss_next
        else:
            bit_generator, python_state, numpy_state = self._public
            if global_bit_generator() is not bit_generator:
                _use_bit_generator(bit_generator)
            set_state(random, "Random", python_state)
            set_state(np.random, "RandomState", numpy_state)
        if self._torch is not torch_generators.waiting or "torch" in _modules:
            torch_generators.load(self._torch)

    def replace(self, other: GeneratorState) -> None:
        """`other.save()` and then `load()`. In one call, the usual case takes a third less time."""
        views = self._views
        if (
            views is None
            or self._public
            or other._public
            or "torch" in _modules
            or global_bit_generator() is not views[3]
        ):
            other.save()
            self.load()
            return
        python, numpy, gaussian, _ = views
        other._python[_ALL] = python
        python[_ALL] = self._python
        other._numpy[_ALL] = numpy
        numpy[_ALL] = self._numpy
        if gaussian[0] or self._gaussian[0] or other._gaussian[0]:  # with the flag down, the rest is not used
            other._gaussian[_ALL] = gaussian
            gaussian[_ALL] = self._gaussian
        generator = self._random
        other._gauss_next = generator.gauss_next
        generator.gauss_next = self._gauss_next
        other._torch = torch_generators.waiting
        torch_generators.waiting = self._torch  # type: ignore[assignment]


class ProgramGenerators(GeneratorState):
    """Those of the user's program, while an env or a policy runs in its process.

    A seeding by that code must not pass for one by the program: see `seeding.ProgramSeeds`.
    """

    def save(self) -> None:
        super().save()
        self._sequence = seeding.seed_sequence(global_bit_generator())

    def load(self) -> None:
        super().load()
        if self._sequence is not None and seeding.seed_sequence(global_bit_generator()) is None:
            seeding.give_seed_sequence(self._sequence)
