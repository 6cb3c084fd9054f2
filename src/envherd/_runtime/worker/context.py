"""The caller's state, as a worker takes it on before it runs any user code."""

from __future__ import annotations

import dataclasses
import pickle
import sys
from typing import Any

from envherd._runtime.serialization import kept_globals, pickling
from envherd._runtime.worker import imports, output, processes
from envherd._runtime.worker.inherit.settings import Carrier
from envherd._runtime.worker.inherit.sources import Sources
from envherd._runtime.worker.logs import LogSetup
from envherd._runtime.worker.seeding import ProgramSeeds, seed_torch

_carrier: Carrier | None = None
_seeds: ProgramSeeds | None = None


def prepare(reference: str) -> None:
    """In a fork server: compare what it has imported, once for all its workers."""
    global _carrier
    _carrier = Carrier(pickle.loads(pickle.loads(bytes.fromhex(reference))))
    _carrier.compare_loaded()


def use_seeds(seeds: ProgramSeeds, index: int, number: int) -> None:
    global _seeds
    _seeds = seeds
    seeds.apply(0, index, number)


def program_seeds() -> ProgramSeeds:
    """In a worker: what its group took from the caller's global generators."""
    assert _seeds is not None
    return _seeds


@dataclasses.dataclass(frozen=True)
class Context:
    """What does not already come with the process: `sys.path`, the folder and the variables do.

    Attributes:
        settings: a pickle that loads as the pickle of the `Settings`, if they are to be carried.
        sources: the user's files, unless the worker is forked from a snapshot.
    """

    argv: list[str]
    logs: LogSetup
    error_filters: list[tuple[Any, ...]]
    authkey: bytes
    seeds: ProgramSeeds
    registry: Any
    settings: bytes | None
    sources: Sources | None

    def apply(self, index: int, number: int, log_descriptor: int, initializer: bytes) -> None:
        """Take on the caller's state, and run the initializer. `number` counts this worker's earlier processes."""
        global _carrier
        pickling.become_worker()
        sys.argv[:] = self.argv
        processes.become_worker(index, self.authkey)
        imports.install()
        imports.when_imported("torch", seed_torch)
        self.logs.apply(log_descriptor)
        if number and self.sources is not None:
            imports.listeners.append(self.sources.as_at_start)
        imports.listeners.append(self.logs.without_duplicates)
        if self.registry is not None:
            from envherd._runtime.worker import registry

            registry.install(self.registry)
        use_seeds(self.seeds, index, number)
        if self.settings is not None:
            carrier, _carrier = _carrier or Carrier(pickle.loads(pickle.loads(self.settings))), None
            carrier.install()
        if self.error_filters:
            output.raise_on(self.error_filters)
        kept_globals.run_initializer(initializer)
