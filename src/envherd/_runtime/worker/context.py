"""The caller's state, as a worker takes it on before it runs any user code."""

from __future__ import annotations

import dataclasses
import pickle
import sys
from typing import Any

from envherd._runtime.serialization import kept_globals, late_classes, pickling
from envherd._runtime.worker import imports, logs, output, processes
from envherd._runtime.worker.inherit.applying.carrier import Carrier
from envherd._runtime.worker.inherit.settings import OnCarry, Settings
from envherd._runtime.worker.inherit.sources import Sources
from envherd._runtime.worker.logs import LogSetup
from envherd._runtime.worker.randomness.seeding import ProgramSeeds

_prepared: Common | None = None
_seeds: ProgramSeeds | None = None


def prepare(reference: str) -> None:
    """In a fork server: take on the `Common` part, so that its workers share the pages that this writes."""
    global _prepared
    _prepared = Common.take_on(bytes.fromhex(reference))


def use_seeds(seeds: ProgramSeeds, index: int, number: int) -> None:
    global _seeds
    _seeds = seeds
    seeds.apply(0, index, number)


def program_seeds() -> ProgramSeeds:
    """In a worker: what its group took from the caller's global generators."""
    assert _seeds is not None
    return _seeds


@dataclasses.dataclass(frozen=True)
class Common:
    """The part of a `Context` that a fork server can take on for all its workers, for that runs no user code.

    Attributes:
        registry: Gymnasium's, if the workers lack it.
        settings: those that are to be carried.
        sources: the user's files, unless the worker is forked from a snapshot.
    """

    logs: LogSetup
    registry: Any
    settings: Settings | None
    sources: Sources | None

    @staticmethod
    def take_on(reference: bytes) -> Common:
        """`reference` is a pickle that loads as the pickle of a `Common`."""
        common: Common = pickle.loads(pickle.loads(reference))
        common.logs.apply()
        if common.registry is not None:
            from envherd._runtime.worker import registry

            registry.install(common.registry)
        return common


@dataclasses.dataclass(frozen=True)
class Context:
    """What does not already come with the process: `sys.path`, the folder and the variables do.

    Attributes:
        common: for `Common.take_on`.
    """

    argv: list[str]
    error_filters: list[tuple[Any, ...]]
    authkey: bytes
    seeds: ProgramSeeds
    common: bytes

    def apply(self, index: int, number: int, log_descriptor: int, initializer: bytes, on_carry: OnCarry) -> None:
        """Take on the caller's state, and run the initializer. `number` counts this worker's earlier processes."""
        pickling.become_worker()
        sys.argv[:] = self.argv
        processes.become_worker(index, self.authkey)
        imports.install()
        imports.listeners.append(late_classes.note_size)
        logs.send_to(log_descriptor)
        common = _prepared or Common.take_on(self.common)
        if number and common.sources is not None:
            imports.listeners.append(common.sources.as_at_start)
        imports.listeners.append(common.logs.without_duplicates)
        if common.registry is not None:
            from envherd._runtime.worker import registry

            registry.allow_repeats()
        use_seeds(self.seeds, index, number)
        if common.settings is not None:
            Carrier(common.settings, on_carry).install()
        if self.error_filters:
            output.raise_on(self.error_filters)
        kept_globals.run_initializer(initializer, pickling.digest)
