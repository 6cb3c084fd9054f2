"""In a worker: describes its globals, for the caller to compare with the program's."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from envherd._program import walk
from envherd._program.description import (
    DATA,
    HOLDER,
    ORDER,
    TABLE,
    DescribedObject,
    Describer,
    Description,
    Path,
    agree,
    differences,
    node_of,
)
from envherd._program.modules import has_run, home_of, is_at_home
from envherd._program.reach import Global, Reach
from envherd._program.traits import is_opaque
from envherd._runtime.worker.inherit.scope import Scope
from envherd._runtime.worker.randomness import generators

_MAX_OBJECTS = 5000
_STDOUT = 1
_STDERR = 2


class LeftBehindWarning(RuntimeWarning):
    """A setting has not reached the workers. It is shown once, however many workers find it."""


class ProcessContents(NamedTuple):
    """What one process has.

    Attributes:
        modules: those that it has imported.
        failed: for each that it was asked to import and could not, the error.
    """

    description: Description
    modules: list[str]
    failed: dict[str, str]


class Watched(NamedTuple):
    """A place that the workers' code may yet fill. With `must_change`, it is a loss if that code leaves it as it is.

    Attributes:
        file: if the program has a number there, the `file_behind` it.
    """

    root: Global
    path: Path
    sentence: str
    must_change: bool
    file: tuple[int, int] | None = None


def file_behind(value: object) -> tuple[int, int] | None:
    """The device and the inode, if a value is the number of an open descriptor."""
    with contextlib.suppress(OSError, OverflowError):
        if type(value) is int and value > _STDERR:
            facts = os.fstat(value)
            return facts.st_dev, facts.st_ino
    return None


def describe(names: Iterable[Global], scope: Scope) -> Describer:
    """Of a module that is not followed, only which function or plain value a name holds."""
    describer = Describer(is_opaque, scope.skips)
    for each in names:
        held = walk.namespace(sys.modules.get(each.module))
        if each.name in held:
            describer.add(each, held[each.name], deep=scope.follows(each.module))
    return describer


def warn(text: str) -> None:
    """Past this process's filters: whether it is an error is for the caller's to say."""
    warnings.showwarning(LeftBehindWarning(text), LeftBehindWarning, "envherd", 0)


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """For an import that the envs may never make. The program has had its warnings and its greeting."""
    states = generators.global_states()
    sys.stdout.flush()
    # By the descriptor, since a module may keep the `sys.stdout` that it finds.
    with open(os.dup(_STDOUT), "wb") as real, open(os.devnull, "wb") as null, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(null.fileno(), _STDOUT)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(real.fileno(), _STDOUT)
            generators.set_global_states(states)


class Inspection:
    """The methods that the caller calls on a worker itself, and not on its service."""

    def __init__(self, service: object, on_watch: Callable[[Inspection], None]) -> None:
        self._service = service
        self._on_watch = on_watch

    def classes(self) -> list[Global]:
        """Those of the objects that the service has built. A factory may have chosen them by a computed name."""
        found = Reach([self._service], limit=_MAX_OBJECTS).objects.values()
        classes = (each for each in found if walk.is_a(each, type) and is_at_home(each))
        return [Global(home_of(cls), walk.qualified_name(cls).partition(".")[0]) for cls in classes]

    def report(self, imports: list[str], names: list[Global], scope: Scope) -> ProcessContents:
        failed = {}
        for name in imports:
            try:
                if name not in sys.modules:
                    with _unnoticed():
                        importlib.import_module(name)
            except (Exception, SystemExit) as error:
                failed[name] = repr(error)
        loaded = [name for name, module in list(sys.modules.items()) if has_run(module)]
        return ProcessContents(describe(names, scope).description, loaded, failed)

    def watch(self, places: list[Watched], theirs: Description, scope: Scope, advice: str) -> None:
        """Have `look_again` compare these places with the program's, of which `theirs` is the description."""
        self._watched = places, theirs, scope, advice
        self._on_watch(self)

    def look_again(self) -> None:
        """Once the worker has done some work: warn of the places at which it has other data than the program."""
        places, theirs, scope, advice = self._watched
        ours = describe({each.root for each in places}, scope)
        loaded = (each for each in places if has_run(sys.modules.get(each.root.module)))
        sentences = [each.sentence for each in loaded if _differs(each, ours, theirs)]
        if sentences:
            warn(advice.replace("{}", "\n  ".join(sentences), 1))


def _differs(place: Watched, describer: Describer, theirs: Description) -> bool:
    ours = describer.description
    here = ours.number_at(place.root, place.path)
    there = theirs.number_at(place.root, place.path)
    if here is None or there is None or ours.nodes[here].text in ("None", "{}"):
        return place.must_change
    if place.file is not None and file_behind(describer.objects[here]) == place.file:
        return False
    found = differences(Description({0: here}, ours.nodes), Description({0: there}, theirs.nodes), [0])
    pairs = (
        (each.ours or _class_default(describer, place.root, place.path + each.path), each.theirs)
        for each in found
        if ORDER not in each.path
    )
    return any(_is_other_data(*pair) for pair in pairs) or (
        place.must_change and ours.nodes[here].kind != theirs.nodes[there].kind
    )


def _class_default(describer: Describer, root: Global, path: Path) -> DescribedObject | None:
    """What code reads here, at an attribute that only the program's object has of its own."""
    holder = describer.description.number_at(root, path[:-1])
    default = walk.MISSING if holder is None else walk.in_class(type(describer.objects[holder]), path[-1][1:])
    return node_of(default) if walk.is_atom(default) else None


def _is_other_data(ours: Any, theirs: Any) -> bool:
    """A part that only one side has may be made later. The pid is each process's own."""
    if ours is None or theirs is None or "None" in (ours.text, theirs.text) or str(os.getpid()) in ours.text:
        return False
    return not agree(ours, theirs) and ours.kind in (DATA, TABLE, HOLDER) and theirs.kind in (DATA, TABLE, HOLDER)
