"""The caller's state, as a worker takes it on before it runs any user code."""

from __future__ import annotations

import dataclasses
import pickle
import sys
import warnings
from typing import Any

from envherd._runtime.serialization import kept_globals, late_classes, pickling
from envherd._runtime.worker import imports, output, processes
from envherd._runtime.worker.inherit.applying.carrier import Carrier
from envherd._runtime.worker.inherit.settings import Listener, Settings
from envherd._runtime.worker.inherit.sources import Sources
from envherd._runtime.worker.logs import LogSetup
from envherd._runtime.worker.seeding import ProgramSeeds, seed_torch

_settings: Settings | None = None
_carrier: Carrier | None = None
_seeds: ProgramSeeds | None = None


def prepare(reference: str) -> None:
    """In a fork server: load the settings, once for all its workers."""
    global _settings
    _settings = pickle.loads(pickle.loads(bytes.fromhex(reference)))


def check_leftovers(warm: bool) -> bool:
    """Warn of the settings that this worker lacks. Returns whether some wait until it is `warm`, by having worked."""
    if _carrier is None:
        return False
    if text := _carrier.leftovers.check(warm):
        # Past this process's filters: whether it is an error is for the caller's to say.
        warnings.showwarning(output.LeftBehindWarning(text), output.LeftBehindWarning, "envherd", 0)
    return bool(_carrier.leftovers)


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

    def apply(self, index: int, number: int, log_descriptor: int, initializer: bytes, listener: Listener) -> None:
        """Take on the caller's state, and run the initializer. `number` counts this worker's earlier processes."""
        global _carrier
        pickling.become_worker()
        sys.argv[:] = self.argv
        processes.become_worker(index, self.authkey)
        imports.install()
        imports.listeners.append(late_classes.note_size)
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
            _carrier = Carrier(_settings or pickle.loads(pickle.loads(self.settings)), listener)
            _carrier.install()
        if self.error_filters:
            output.raise_on(self.error_filters)
        kept_globals.run_initializer(initializer)
