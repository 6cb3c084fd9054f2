"""The names that a function's bytecode uses and assigns."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from types import CodeType

from envherd._runtime.worker.inherit.instructions import Instruction, instructions
from envherd._runtime.worker.inherit.reach import nested

_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
# Built-in functions that assign a name which the bytecode does not show.
_DYNAMIC = frozenset({"setattr", "delattr", "globals", "vars", "exec"})


@dataclasses.dataclass
class Uses:
    """What some code does, with all that is defined inside it.

    Attributes:
        chains: the dotted global names that it uses.
        imported: the modules that it imports.
        assigned: the globals that it assigns, and the dotted names of the attributes that it assigns on globals.
        attributes: the names of all attributes that it assigns, on any object.
        rebound: the variables of the function around it that it assigns.
        dynamic: it may assign a name that it computes.
        finds_class: it may get from an object to its class.
    """

    chains: list[list[str]] = dataclasses.field(default_factory=list)
    imported: set[str] = dataclasses.field(default_factory=set)
    assigned: list[str] = dataclasses.field(default_factory=list)
    attributes: set[str] = dataclasses.field(default_factory=set)
    rebound: list[str] = dataclasses.field(default_factory=list)
    dynamic: bool = False
    finds_class: bool = False


def _is_attribute(step: Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    found = Uses()
    for part in nested(code):
        steps = instructions(part)
        found.finds_class |= "__class__" in part.co_names
        for at, step in enumerate(steps):
            if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                found.assigned.append(step.argval)
                found.chains.append([step.argval])
            elif step.opname in _ATTRIBUTE_STORES:
                found.attributes.add(step.argval)
            elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                found.rebound.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                found.imported.add(step.argval)
            elif step.opname == "LOAD_GLOBAL":
                following = itertools.takewhile(_is_attribute, (steps[later] for later in range(at + 1, len(steps))))
                chain = [step.argval, *(each.argval for each in following)]
                found.chains.append(chain)
                found.dynamic |= step.argval in _DYNAMIC
                found.finds_class |= step.argval == "type"
                if (after := steps[at + len(chain)]).opname in _ATTRIBUTE_STORES:
                    found.assigned.append(".".join([*chain, after.argval]))
    return found
