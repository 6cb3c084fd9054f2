"""All that is carried from the caller's modules, as it travels to workers and is stored in records."""

from __future__ import annotations

import dataclasses
import os
import pickle
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from envherd._program.rules import Path, Rule
from envherd._runtime.worker.inherit import script
from envherd._runtime.worker.inherit.nodes import Node, Payload

# Is told the labels of the settings that are about to be made.
OnCarry = Callable[[list[str]], None]


class Step(NamedTuple):
    """One call that gives a library in a worker a setting of the caller's.

    Attributes:
        label: the setting's name; empty if the step only prepares for others.
        payload: the function and its arguments.
        variable: the environment variable that sets the same thing. A worker that has another value keeps its own.
    """

    label: str
    payload: Payload
    variable: str = ""


@dataclasses.dataclass
class Settings:
    """What the caller's modules hold.

    Attributes:
        modules: for each module with anything to compare, the pickle of its attributes' nodes and of its rules.
        steps: the adapters' steps, by the module that they follow.
        order: the place of each of the caller's modules, in the order in which their imports ended.
        users: those that are the user's own.
        carried_whole: those in which a difference is carried unless a rule says otherwise.
        written: for a module, the places in others that its import writes.
        variables: the caller's environment variables, as hashes.
    """

    modules: dict[str, bytes]
    steps: dict[str, list[Step]]
    script: script.Names
    order: dict[str, int]
    users: Collection[str]
    carried_whole: Collection[str]
    written: dict[str, list[tuple[str, Path]]]
    variables: dict[str, int | None]

    def description(self, name: str, module: Any) -> tuple[dict[str, Node], dict[Path, Rule]]:
        """What the caller has in a module, of which `module` is this process's."""
        nodes, rules = pickle.loads(self.modules[name])
        return nodes, rules


def variable_hash(name: str) -> int | None:
    value = os.environ.get(name)
    return None if value is None else zlib.crc32(value.encode(errors="replace"))


def variable_hashes() -> dict[str, int | None]:
    return {name: variable_hash(name) for name in os.environ}
