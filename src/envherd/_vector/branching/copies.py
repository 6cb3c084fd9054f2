"""What happens in one copy, from the fork to its answer."""

from __future__ import annotations

import functools
import gc
import inspect
import pickle
import sys
from types import CodeType
from typing import Any, NamedTuple

import gymnasium

from envherd._program.reach import Reach
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.exceptions import Place, Raised
from envherd._runtime.snapshot import runtimes
from envherd._runtime.system import omp_runtimes
from envherd._runtime.system.interface import Forks
from envherd._runtime.worker import output, processes
from envherd._runtime.worker.randomness import generators
from envherd._runtime.worker.randomness.seeding import derive_seed, seed_globals
from envherd._vector.replay.generators import Generators
from envherd._vector.worker import wrappers
from envherd._vector.worker.layers import layers
from envherd._vector.worker.packing.rule import is_stock


class Answer(NamedTuple):
    """A copy's. `result` is the pickle of what `fn` returned, and `warnings` are as a worker sends them."""

    result: bytes | Raised
    warnings: list[bytes]


def _random_parts(env: Any) -> list[Any]:
    """Its generators and spaces, each once. The user's code may also have some where a replay does not look."""
    found = Generators(env, with_globals=True).objects()
    if not is_stock(env):
        found += Reach([env]).objects.values()
    chosen = (each for each in found if generators.kind_of(each) or issubclass(type(each), gymnasium.Space))
    return list({id(each): each for each in chosen}.values())


class Original:
    """An env that is about to be copied. What all copies need is found here, once, where it costs less."""

    def __init__(self, env: Any, forks: Forks) -> None:
        self._env = env
        self._forks = forks
        self._random_parts = _random_parts(env)
        self._supported = wrappers.supported(env)
        self._global_generators = generators.GeneratorState()
        has_threads = any(each.kind == "native thread" for each in forks.outside)
        self._pools = omp_runtimes.thread_pools() if has_threads else None
        self._refusal: RuntimeError | None = None
        self._warnings: list[bytes] = []

    def run(self, fn: bytes, plan: bytes, seed: int | None, place: Place) -> bytes:
        """In a copy: the pickle of its `Answer`. With no `seed`, the generators are kept as they are."""
        gc.freeze()  # the worker's garbage, such as its temporary folders, is not ours to collect
        processes.forget_caller()
        output.send_warnings_to(self._keep_warning)
        result: bytes | Raised
        try:
            result = pickling.dumps(self._call(fn, plan, seed), f"the result of {place.stage}")
        except BaseException as error:
            result = Raised.capture(error, place)
        if self._refusal is not None:  # even if the env has caught it
            result = Raised.capture(self._refusal, place)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        return pickle.dumps(Answer(result, self._warnings))

    def _keep_warning(self, payload: bytes) -> bool:
        self._warnings.append(payload)
        return True

    def _call(self, fn: bytes, plan: bytes, seed: int | None) -> Any:
        if self._pools is not None:
            runtimes.do_without_threads(self._pools, blas_threads=1)
        for layer, support in self._supported:
            support.silence(layer)
        self._forks.guard(self._is_in_env, self._refuse)
        function = pickling.loads(fn)
        argument = pickling.loads(plan)
        if seed is None:
            self._global_generators.load()  # a fork seeds `random` anew
        else:
            self._seed(seed)
        return function(self._env, argument)

    def _seed(self, seed: int) -> None:
        for number, part in enumerate(self._random_parts, 1):
            own = derive_seed(seed, spawn_key=(number,))
            if isinstance(part, gymnasium.Space):
                part.seed(own)
            else:
                generators.reseed(part, own)
        seed_globals(derive_seed(seed, spawn_key=(0,)))

    @functools.cached_property
    def _methods(self) -> set[CodeType]:
        classes = (base for layer in layers(self._env) for base in type(layer).__mro__)
        functions = (each for base in classes for each in vars(base).values() if inspect.isfunction(each))
        return {getattr(inspect.unwrap(each), "__code__", each.__code__) for each in functions}

    def _is_in_env(self) -> bool:
        """Whether the env or a wrapper is at work. What `fn` does for itself is its own affair, as is an import."""
        frame: Any = sys._getframe()
        while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
            if frame.f_code in self._methods:
                return True
            frame = frame.f_back
        return False

    def _refuse(self, deed: str) -> None:
        self._refusal = RuntimeError(
            f"this env cannot be copied, for it {deed} as it runs. In a copy, that would act on what the real env "
            "has. If it is only for logging, have `fn` turn it off, or step the env inside the wrapper that does it."
        )
        raise self._refusal
