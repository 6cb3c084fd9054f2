"""All that is carried from the caller's modules, and when a worker applies each part of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import pickle
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from envherd._runtime.serialization import pickling, standalone
from envherd._runtime.serialization.importable import is_users
from envherd._runtime.serialization.sharing import Sharing
from envherd._runtime.system import program_thread
from envherd._runtime.worker import imports
from envherd._runtime.worker.inherit import changes, libraries, nodes, script
from envherd._runtime.worker.inherit.capture import INFRASTRUCTURE, Capture
from envherd._runtime.worker.inherit.changes import Change
from envherd._runtime.worker.inherit.ownership import Ownership, effects, process_dependent
from envherd._runtime.worker.inherit.reach import Reach, assigned_by_program, nested
from envherd._runtime.worker.inherit.sources import Sources

_ADVICE = "Set it in initializer=, or on Linux pass inherit='all'. To carry no settings, pass inherit='none'."


@dataclasses.dataclass
class Settings:
    """What the caller's modules hold.

    Attributes:
        modules: see `Capture`.
        steps: by the module that they follow, the pickled steps of the libraries' adapters.
        assigned: the attribute names that the program assigns.
        variables: the caller's environment variables, as hashes.
    """

    modules: dict[str, bytes]
    steps: dict[str, list[bytes]]
    script: script.Names
    assigned: set[str]
    variables: dict[str, int]
    sources: Sources

    @classmethod
    def capture(cls, reach: Reach, local: bool, sources: Sources) -> tuple[Settings, Capture]:
        assigned = assigned_by_program()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # looking at a deprecated thing is no use of it
            capture = Capture(reach, assigned, local)
            names = script.capture(reach, local, capture.packed)
        steps: dict[str, list[bytes]] = {}
        for library, adapter in libraries.ADAPTERS.items():
            if not sys.modules.get(library):
                continue
            # Some libraries keep settings for each thread.
            found: list[tuple[Any, ...]] = program_thread.call(functools.partial(list, adapter(sys.modules[library])))
            for after, *call in found:
                packed = pickling.pack(call, library, Sharing(local=False))
                if packed.problem is not None:
                    text = f"envherd: a setting of {library} cannot be carried to workers ({packed.problem}). {_ADVICE}"
                    packed.data = pickle.dumps([_warn, text])
                steps.setdefault(after, []).append(packed.data)
        return cls(capture.modules, steps, names, assigned, _variables(), sources), capture


def _variables() -> dict[str, int]:
    return {name: zlib.crc32(value.encode(errors="replace")) for name, value in os.environ.items()}


def _warn(text: str) -> None:
    warnings.warn_explicit(text, RuntimeWarning, "envherd", 0)


class _Importing(threading.local):
    def __init__(self) -> None:
        self.modules: list[ModuleType] = []


class Carrier:
    """Applies the settings of each module as soon as it has been imported, and so before other code reads them.

    A value that needs a further import waits until the outermost import has ended, for that one could lead back to a
    module that is half done. What was added to a registry is withdrawn while a module runs that may add it again.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._compared: set[str] = set()
        self._modules_seen = 0
        self._pending: list[tuple[Change, bool]] = []
        self._steps: list[bytes] = []
        self._additions: dict[Change, set[str]] = {}
        self._withdrawn: dict[Change, Callable[[], object]] = {}
        self._dependent = {"worker_info", "getpid", "current_process"}
        self._importing = _Importing()

    def compare_loaded(self) -> None:
        """This imports and changes nothing, so a fork server can do it once for all its workers."""
        if self._modules_seen == len(sys.modules):  # to look at them again would copy the fork server's pages
            return
        for name in [name for name in sys.modules if name in self._settings.modules or name in self._settings.steps]:
            self._compare(name, sys.modules[name])
        self._modules_seen = len(sys.modules)

    def install(self) -> None:
        script.install(self._settings.script)
        imports.listeners.append(self._listen)
        standalone.on_load.append(self._loaded)
        self.compare_loaded()
        self._apply()

    @contextlib.contextmanager
    def _listen(self, module: ModuleType) -> Iterator[None]:
        self._importing.modules.append(module)
        try:
            self._sync_additions()
            yield
        finally:
            self._importing.modules.pop()
            self._sync_additions()
        self._loaded(module)

    def _loaded(self, module: ModuleType) -> None:
        name = getattr(module.__spec__, "name", module.__name__)
        self._compare(name, sys.modules.get(name, module))
        package, _, last = name.rpartition(".")
        if self._pending and package in sys.modules and last not in vars(sys.modules[package]):
            setattr(sys.modules[package], last, module)  # as the import is about to, but a value's import may need it
        self._apply()

    def _compare(self, name: str, module: ModuleType) -> None:
        settings = self._settings
        if name in self._compared:
            return
        self._compared.add(name)
        self._steps += settings.steps.get(name, ())
        if name not in settings.modules or name in settings.sources.edited:
            return
        found = list(changes.in_attributes(module, pickle.loads(settings.modules[name]), name))
        if not found:
            return
        ownership, users = Ownership(module, found), is_users(module)
        left_out = {*ownership.process_state(settings.assigned), *self._process_dependent(module, found)}
        if name in settings.sources.doubtful and "*" not in settings.assigned | settings.sources.assigned:
            left_out.update(each for each in found if self._may_be_an_edit(each, ownership))
        for change in found:
            if change not in left_out:
                chosen = not settings.assigned.isdisjoint(map(str, change.names)) or ownership.is_passed(change)
                self._pending.append((change, chosen or (users and change.fresh is not nodes.MISSING)))
                if change.container is not None:
                    words = {each.name for each in ownership.writers(change)}
                    self._additions[change] = {*words, *(f"{part}[]" for part in change.names[:2])}

    def _process_dependent(self, module: ModuleType, found: list[Change]) -> list[Change]:
        """What a module computes from its pid, or from a variable that a worker has otherwise, is the worker's own."""
        ours, theirs = _variables(), self._settings.variables
        differing = {name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name)}
        self._dependent |= process_dependent(module, differing | self._dependent)
        names = self._dependent - self._settings.assigned
        return [change for change in found if not names.isdisjoint(map(str, change.names[:2]))]

    def _may_be_an_edit(self, change: Change, ownership: Ownership) -> bool:
        """Whether the file has this name, and nothing in the program or the module assigns it."""
        assigned = self._settings.assigned | self._settings.sources.assigned
        rebound = change.key is nodes.MISSING and change.container is None and change.fresh is not nodes.MISSING
        return rebound and assigned.isdisjoint(map(str, change.names)) and not ownership.writers(change)

    def _can_load(self, change: Change) -> bool:
        busy = {module.__name__ for module in self._importing.modules}
        needs = {name for payload in change.payloads() if payload for name in payload.needs}
        safe = (
            name not in busy and (name in sys.modules or name.partition(".")[0] in INFRASTRUCTURE) for name in needs
        )
        return not busy or all(safe)

    def _apply(self) -> None:
        while self._steps and not self._importing.modules:
            function, *arguments = pickle.loads(self._steps.pop(0))
            function(*arguments)
        while ready := next((each for each in self._pending if self._can_load(each[0])), None):
            self._pending.remove(ready)
            change, matters = ready
            problem = ", and it cannot be pickled or belongs to one process" if None in change.payloads() else ""
            if not problem:
                try:
                    change.apply()
                except Exception as error:
                    problem = f", and it could not be set ({error!r})"
            if problem:
                self._additions.pop(change, None)
                if matters and not (change.node is not None and change.node.kind == nodes.GENERATOR):
                    _warn(f"envherd: {change.describe()}{problem}. {_ADVICE}")
        self._sync_additions()

    def _sync_additions(self) -> None:
        if not self._additions:
            return
        words = set().union(*map(_top_level_words, self._importing.modules))
        waiting = {change for change, _ in self._pending}
        for change, writers in self._additions.items():
            if words.isdisjoint(writers):
                self._withdrawn.pop(change, bool)()
            elif change not in self._withdrawn and change not in waiting:
                self._withdrawn[change] = change.withdraw()


@functools.lru_cache(maxsize=64)
def _top_level_words(module: ModuleType) -> frozenset[str]:
    """The names that a module's top level uses; with "[]" after each as well, if it changes some container."""
    spec: Any = module.__spec__
    if not is_users(module) and module.__name__.partition(".")[0] in INFRASTRUCTURE:
        return frozenset()
    try:
        code = spec.loader.get_code(spec.name)
        run = [code, *(each for each in nested(code) if not each.co_flags & inspect.CO_OPTIMIZED)]  # class bodies too
    except (AttributeError, ImportError, OSError, SyntaxError):
        return frozenset()
    changed = (f"{name}[]" for each in run if effects(each).mutates for name in each.co_names)
    return frozenset([*changed, *(name for each in run for name in each.co_names)])
