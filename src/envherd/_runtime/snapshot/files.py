"""The program's open files, pipes and sockets, of which a fork would otherwise hold every one."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import socket
import stat
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from types import FrameType, FunctionType
from typing import Any

from envherd._program import walk
from envherd._program.installed import is_installed
from envherd._program.modules import is_users
from envherd._program.reach import Reach
from envherd._runtime.system.interface import OpenFile

_OWNERS = (io.FileIO, socket.socket, connection.Connection)
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_HOLDERS = (*_OWNERS, *_WRITERS)
_STDERR = 2


class Files:
    """The Python objects that hold a descriptor, as they are now."""

    def __init__(self) -> None:
        holders = [each for each in gc.get_objects() if issubclass(type(each), _HOLDERS)]
        self._owners = _by_descriptor(holders, _OWNERS)
        self._writers = _by_descriptor(holders, _WRITERS)

    def out_of_reach(self, roots: list[Any]) -> list[OpenFile]:
        """Those that code cannot get at from `roots`. What native code has opened is never among them."""
        pipes = list(self._bare_pipes())
        if not pipes and not self._owners:
            return []
        reach = Reach.whole(roots)
        numbers = [each for each in pipes if each not in reach.numbers]
        if self._owners:
            reached = _through_modules(reach)
            numbers += [number for number, owners in self._owners.items() if reached.isdisjoint(map(id, owners))]
        found = []
        for number in numbers:
            with contextlib.suppress(OSError):
                found.append(OpenFile.at(number))
        return found

    def _bare_pipes(self) -> Iterator[int]:
        """The ends of `os.pipe()` that the program keeps in its variables."""
        for number in set(_programs_numbers()).difference(self._owners):
            with contextlib.suppress(OSError, OverflowError):
                if number > _STDERR and stat.S_ISFIFO(os.fstat(number).st_mode):
                    yield number

    def writers(self, without: list[OpenFile]) -> list[Any]:
        """The objects that buffer what is written to the other descriptors."""
        numbers = set(self._writers).difference(each.number for each in without)
        return [writer for number in numbers for writer in self._writers[number]]


def _through_modules(reach: Reach) -> set[int]:
    """The ids of all that is in reach, and that an installed module, or one of the user's in reach, leads to.

    That leaves out what only the script's own variables, its running functions and its other threads hold.
    It follows nearly every object in the process, so it takes a whole level in each call of the garbage collector.
    """
    script = sys.modules.get("__main__")
    seen = {id(sys.modules), id(script), id(walk.namespace(script)), *map(id, threading.enumerate())}
    level: list[Any] = [each for each in list(sys.modules.values()) if not is_users(each)]
    level += reach.modules.values()
    level += [each.__globals__ for each in reach.objects.values() if type(each) is FunctionType]
    while level:
        by_id = dict(zip(map(id, level), level, strict=True))
        fresh = set(by_id).difference(seen)
        seen.update(fresh)
        holders = [each for each in map(by_id.get, fresh) if type(each) is not FrameType]
        level = list(filter(gc.is_tracked, gc.get_referents(*holders)))
    return seen.union(reach.objects)


def holds(reach: Reach, number: int) -> bool:
    """Whether some code has an object that holds this descriptor."""
    return number in _by_descriptor(reach.objects.values(), _OWNERS)


def flush(writers: list[Any]) -> None:
    for writer in writers:
        with contextlib.suppress(Exception):  # whoever closes it will hear of the error
            writer.flush()


def _by_descriptor(objects: Iterable[Any], kinds: tuple[type, ...]) -> dict[int, list[Any]]:
    """The objects of these kinds, by the descriptor that each holds. The standard streams are left out."""
    found: dict[int, list[Any]] = {}
    for each in objects:
        if issubclass(type(each), kinds):
            with contextlib.suppress(Exception):  # it is closed, or has no descriptor
                number = each.fileno()
                if number > _STDERR:
                    found.setdefault(number, []).append(each)
    return found


def _programs_numbers() -> Iterator[int]:
    """The integers in the variables of the user's running functions, and of their modules."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_installed(frame.f_code.co_filename):
            values = [*frame.f_locals.values(), *frame.f_globals.values()]
            yield from (each for each in values if type(each) is int)
