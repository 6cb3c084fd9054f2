"""Lets several owners in one process, such as packed envs, each have the global generators to themselves."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from envherd._runtime.worker import cuda_generators, generator_memory, seeding

_modules = sys.modules
_ALL = slice(None)
# Before NumPy 1.24 the global bit generator cannot be replaced.
_bit_generator: Callable[[], Any] = getattr(
    np.random,
    "get_bit_generator",
    lambda: np.random.get_state.__self__._bit_generator,  # type: ignore[attr-defined]
)


class GeneratorState:
    """One owner's state of the generators of `random`, NumPy and torch. At first it is the present state.

    Unlike `seeding.generator_states`, this is quick, and holds only within this process.
    """

    def __init__(self) -> None:
        self._views = generator_memory.views()
        # With views, and while NumPy has the bit generator that they show:
        self._python = memoryview(bytearray(generator_memory.TWISTER_BYTES))
        self._numpy = memoryview(bytearray(generator_memory.TWISTER_BYTES))
        self._gaussian = memoryview(bytearray(generator_memory.GAUSSIAN_BYTES))
        self._gauss_next: float | None = None
        self._random: Any = getattr(random.getstate, "__self__", None)
        # Otherwise, from the public getters:
        self._public: tuple[Any, Any, Any] | None = None
        # If torch has not been imported, the seed that it is to get.
        self._torch: Any = None
        self._torch_seed: int | None = None
        self._cuda: cuda_generators.Saved | None = None
        self.save()

    def save(self) -> None:
        """Take the generators' present state."""
        views = self._views
        if views is not None and _bit_generator() is views[3]:
            self._python[:], self._numpy[:], self._gaussian[:], _ = views
            self._gauss_next = self._random.gauss_next
            self._public = None
        else:
            self._public = random.getstate(), _bit_generator(), np.random.get_state(legacy=False)
        if "torch" in _modules and (generator := seeding.torch_generator()) is not None:
            self._torch = generator.get_state()
            self._cuda = cuda_generators.save()
        else:
            self._torch_seed = seeding.torch_seed

    def load(self) -> None:
        """Give the generators the state that was last saved."""
        if self._public is None:
            python, numpy, gaussian, twister = self._views  # type: ignore[misc]
            if _bit_generator() is not twister:
                seeding.use_bit_generator(twister)
            python[:] = self._python
            numpy[:] = self._numpy
            gaussian[:] = self._gaussian
            self._random.gauss_next = self._gauss_next
        else:
            python_state, bit_generator, numpy_state = self._public
            random.setstate(python_state)
            if _bit_generator() is not bit_generator:
                seeding.use_bit_generator(bit_generator)
            np.random.set_state(numpy_state)
        if self._torch is not None:
            _modules["torch"].default_generator.set_state(self._torch)
            if self._cuda is not None:
                cuda_generators.load(self._cuda)
            return
        seeding.torch_seed = self._torch_seed
        if "torch" in _modules:  # another owner has imported it since
            self._begin_torch()

    def replace(self, other: GeneratorState) -> None:
        """`other.save()` and then `load()`. In one call, the usual case takes a third less time."""
        views = self._views
        if views is None or self._public or other._public or "torch" in _modules or _bit_generator() is not views[3]:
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
        other._torch_seed = seeding.torch_seed
        seeding.torch_seed = self._torch_seed

    def _begin_torch(self) -> None:
        if self._torch_seed is not None:
            seeding.seed_torch()
        elif (generator := seeding.torch_generator()) is not None:
            generator.seed()  # at random, as an import does
