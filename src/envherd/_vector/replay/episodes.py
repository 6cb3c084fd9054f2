"""The record of one episode, which is plain data. docs/formats.md describes it."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable
from typing import Any, TypedDict

# Whether it is "set_attr" or "configure", the name, and the value or the (args, kwargs).
Setting = tuple[str, str, Any]

# Under this name a worker attaches to its reply that an env has been reset: the arguments, and the generators.
START = "episode"


class Episode(TypedDict):
    """All that is needed to play it again.

    arguments, generators, settings: those of its reset, as they were just before it.
    actions: one for each step since.
    checks: of the first observation, and then of each step's results.
    changes: the settings that were made after so many steps.
    resets: the arguments of resets that took the place of these steps, and after which the game went on.
    """

    arguments: dict[str, Any]
    generators: dict[str, Any]
    settings: list[Setting]
    actions: list[Any]
    checks: list[int]
    changes: list[tuple[int, Setting]]
    resets: dict[int, dict[str, Any]]


def check(parts: Iterable[Any]) -> int:
    """A checksum of some buffers."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value


def check_row(rows: list[Any], first: bool) -> int:
    """`rows` are one env's reward and two flags, and the checksum of its observation. A first row has only that."""
    return int(rows[3]) if first else zlib.crc32(struct.pack("<d??", *rows[:3]), int(rows[3]))


def unplayed(arguments: dict[str, Any], settings: list[Setting]) -> Episode:
    """An episode of which no result is known."""
    return Episode(
        arguments=arguments, generators={"own": []}, settings=settings, actions=[], checks=[], changes=[], resets={}
    )
