"""Decides how a group's workers get the program's state: carried to clean processes, or from a snapshot."""

from __future__ import annotations

import copy
import logging
import multiprocessing
import pickle
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envherd._program.reach import Reach
from envherd._runtime import system
from envherd._runtime.inheriting.arrival import Arrival
from envherd._runtime.inheriting.capture import Capture
from envherd._runtime.options import Options
from envherd._runtime.serialization import pickling, preload, sharing
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.serialization.sharing import Call, InheritOnly, Sharing
from envherd._runtime.serialization.unpicklable import ADVICE
from envherd._runtime.snapshot.preparing import prepare_snapshot
from envherd._runtime.system.interface import Startup
from envherd._runtime.worker import context, output
from envherd._runtime.worker.inherit.settings import Settings
from envherd._runtime.worker.inherit.sources import Sources
from envherd._runtime.worker.logs import LogSetup
from envherd._runtime.worker.randomness.seeding import ProgramSeeds

log = logging.getLogger("envherd")

_ALWAYS_IMPORTED = "gymnasium", "setproctitle", "envherd._runtime.worker.registry"


def pack(value: object, what: str, options: Options, track: type | None = None) -> PickledCode:
    """Pickle code that a group's workers start with. The group checks it, or has them inherit it."""
    return pickling.pack(value, what, Sharing(local=options.backend == "local"), track)


class Inheritance:
    """What one group's workers get. It is fixed when the group is made, and holds for restarts too.

    Attributes:
        context: the pickled `Context`.
        inherited: by id, the objects that the workers of a snapshot have as well.
        arrival: for workers that start clean with the program's settings, the check that these have arrived.
    """

    def __init__(
        self, options: Options, code: Iterable[PickledCode], ring_size: int, likely: Sequence[Any], service: type | None
    ) -> None:
        """`code` is what the workers load as they start, and `likely` what they may be sent later."""
        self._options, self._local = options, options.backend == "local"
        self.initializer = pack((options.initializer, options.initargs), "the initializer", options)
        self._own_code = [*code, self.initializer]
        self._code = list(self._own_code)
        self.inherited: dict[int, Any] = {}
        self.settings: bytes | None = None
        self.arrival: Arrival | None = None
        self._likely = likely
        if options.in_process:
            self._lend()
            self.startup, self.context = Startup(None, ring_size), pickle.dumps(ProgramSeeds.capture())
            return
        self._seeds = ProgramSeeds.fresh() if options.inherit == "none" else ProgramSeeds.capture()
        roots = list(self._roots())
        settings, sources, snapshot = None, Sources.capture(), options.inherit == "all"
        reach = Reach([*likely, *roots] if options.inherit != "none" else ())
        only_inherited = [each for each in reach.objects.values() if likely and self._is_inherit_only(each)]
        possible = system.machine.CAN_SNAPSHOT and self._local
        if snapshot and not possible:
            where = "on this machine" if self._local else "with backend='ray'"
            raise ValueError(
                f"inherit='all' needs local workers on Linux, and so cannot be had {where}. Use initializer=."
            )
        reason = "inherit='all' asks for one"
        if options.inherit == "auto":
            reasons = [f"{each.what} cannot be pickled" for each in self._code if each.problem]
            reasons += [f"a {type(each).__qualname__} can only be inherited" for each in only_inherited]
            snapshot = possible and bool(reasons)
            reason = ", and ".join(reasons[:2])
        if options.inherit == "auto" and not snapshot:
            capture = Capture(reach, self._local, sources.edited)
            settings = capture.settings
            inherit_only = capture.describer.inherit_only
            snapshot = possible and bool(inherit_only)
            reason = f"{inherit_only} cannot be sent"
            self._code += [] if snapshot else capture.describer.packed
            if inherit_only and not snapshot:
                raise pickle.PicklingError(f"{inherit_only} cannot be sent to workers. {self._advice()}")
            if not snapshot:
                self.arrival = Arrival(options, roots, likely, sources.edited, capture.lost)
        if snapshot:
            self.inherited = {id(each): each for each in only_inherited}
            self._use_snapshot(ring_size, reason)
            return
        for each in self._code:
            each.check(self._advice())
        # The initializer comes before the user's imports, because it may prepare for them.
        guessed = PickledCode(None, "", Sharing(False), code=list(likely))
        modules = [*_ALWAYS_IMPORTED, *([service.__module__] if service else [])]
        modules += [] if options.initializer else preload.modules_for([*self._code, guessed], reach)
        self.settings = None if settings is None else pickle.dumps(settings, 5)
        self.context = self._context(self._store(self._common(settings, sources), modules))
        self.startup = Startup(modules, ring_size)

    def _use_snapshot(self, ring_size: int, reason: str, unseeded: Sequence[Any] | None = None) -> None:
        log.info("envherd starts its workers from a snapshot of your program: %s", reason)
        snapshot = prepare_snapshot(self._own_code, self.inherited, self._options, self._likely, unseeded)
        self.startup = Startup([], ring_size, snapshot)
        self.context = self._context(pickle.dumps(self._common(None, None)))

    def fall_back(self, reason: str, unseeded: Sequence[Any]) -> None:
        """From now on workers start from a snapshot."""
        self.arrival = None
        self._use_snapshot(self.startup.ring_size, reason, unseeded)

    def for_probe(self) -> Inheritance:
        """For a new interpreter that gets the same settings, and runs no initializer."""
        other = copy.copy(self)
        other._code = []
        other._own_code = []
        other.arrival = None
        other.initializer = pack((None, ()), "the initializer", self._options)
        other.startup = Startup(None, self.startup.ring_size)
        return other

    def check_sent(self, value: object, what: str) -> None:
        """Raise if something that is sent to running workers needs what they lack."""
        if self.startup.snapshot is not None:
            self.startup.snapshot.check_sent(value, what)
        elif self.arrival is not None:
            self.arrival.check_sent(value)

    def started(self) -> None:
        """Let go of the script's variables, now that the first workers are there."""
        self._likely = ()

    def release(self) -> None:
        """Let go of what was stored for workers, now that there will be no more."""
        self._code.clear()
        self._own_code.clear()
        vars(self).pop("_stored", None)

    def _lend(self) -> None:
        """Have services in this process load the very objects."""
        for each in self._code:
            each.inherit()
            sharing.inherited[id(each.loaded)] = each.loaded
            weakref.finalize(each, sharing.inherited.pop, id(each.loaded), None)

    def _roots(self) -> Iterable[Any]:
        for each in self._code:
            yield from (each.loaded, *each.code)
            yield from (sys.modules["gymnasium"].registry[name].entry_point for name in preload.mentioned_envs(each))

    def _is_inherit_only(self, value: object) -> bool:
        try:
            Sharing(local=True, max_size=sharing.LARGE - 1).reduce(value)
        except Exception as error:
            return isinstance(error, InheritOnly)
        return False

    def _advice(self) -> str:
        if self._local and system.machine.CAN_SNAPSHOT:
            return f"{ADVICE} With inherit='auto', workers would inherit it."
        shared = " To share data, use a multiprocessing.Manager, a pipe or a memory-mapped file." * self._local
        return f"{ADVICE} Only local workers on Linux can inherit it.{shared}"

    def _store(self, data: bytes, modules: list[str]) -> bytes:
        """A pickle that loads as `data`. Where that is stored once for all, the fork server gets it too."""
        self._stored = sharing.store(np.frombuffer(data, np.uint8)) if self._local else None
        if self._stored is None:
            return pickle.dumps(data)
        self._stored.fill()
        reference = pickle.dumps(Call(bytes, self._stored))
        modules.append(f"{context.__name__}:{reference.hex()}")
        return reference

    def _common(self, settings: Settings | None, sources: Sources | None) -> bytes:
        specs = None
        if "gymnasium" in sys.modules and sources is not None:
            from envherd._runtime.worker import registry

            specs = registry.capture()
        return pickle.dumps(context.Common(LogSetup.capture(), specs, settings, sources), 5)

    def _context(self, common: bytes) -> bytes:
        carried = self._options.inherit != "none"
        whole = context.Context(
            argv=list(getattr(sys, "argv", [""])),
            error_filters=output.error_filters() if carried else [],
            authkey=bytes(multiprocessing.current_process().authkey),
            seeds=self._seeds,
            common=common,
        )
        return pickle.dumps(whole)
