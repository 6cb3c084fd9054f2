"""The program's open files, pipes and sockets, of which a fork would otherwise hold every one."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import socket
import stat
import sys
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any

from envherd._runtime.serialization.importable import is_installed
from envherd._runtime.snapshot.reachable import Reachable
from envherd._runtime.system.interface import OpenFile

_OWNERS = (io.FileIO, socket.socket, connection.Connection)
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_STDERR = 2


class Files:
    """The Python objects that hold a descriptor, as they are now."""

    def __init__(self) -> None:
        self._owners: dict[int, list[Any]] = {}
        self._writers: dict[int, list[Any]] = {}
        for each in gc.get_objects():
            if issubclass(type(each), _OWNERS):
                _add(self._owners, each)
            elif issubclass(type(each), _WRITERS):
                _add(self._writers, each)

    def out_of_reach(self, roots: list[Any]) -> list[OpenFile]:
        """Those that code cannot get at from `roots`. What native code has opened is never among them."""
        pipes = list(self._bare_pipes())
        if not pipes and not self._owners:
            return []
        reachable = Reachable(roots)
        numbers = [each for each in pipes if each not in reachable.numbers]
        if self._owners:
            reached = reachable.through_modules()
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


def flush(writers: list[Any]) -> None:
    for writer in writers:
        with contextlib.suppress(Exception):  # whoever closes it will hear of the error
            writer.flush()


def _add(table: dict[int, list[Any]], holder: Any) -> None:
    with contextlib.suppress(Exception):  # it is closed, or has no descriptor
        number = holder.fileno()
        if number > _STDERR:
            table.setdefault(number, []).append(holder)


def _programs_numbers() -> Iterator[int]:
    """The integers in the variables of the user's running functions, and of their modules."""
    frame: Any = sys._getframe()
    while frame is not None:
        if not is_installed(frame.f_code.co_filename):
            values = [*frame.f_locals.values(), *frame.f_globals.values()]
            yield from (each for each in values if type(each) is int)
        frame = frame.f_back
