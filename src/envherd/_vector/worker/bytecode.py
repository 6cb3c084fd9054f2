"""What a function's bytecode says about the state that it uses and changes. When in doubt, it changes it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from types import CodeType

from envherd._runtime.worker.inherit.instructions import Instruction, instructions
from envherd._runtime.worker.inherit.ownership import MUTATORS
from envherd._runtime.worker.inherit.reach import nested

_MUTATORS = MUTATORS | {
    "appendleft",
    "discard",
    "fill",
    "popitem",
    "put",
    "reverse",
    "rotate",
    "set",
    "shuffle",
    "sort",
}
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
# What a wrapper passes on. To fill these in changes nothing that another env has.
_STEP_VALUES = frozenset({"info", "obs", "observation", "action"})


class Change(enum.Flag):
    """The ways in which some code may change an object."""

    NONE = 0
    OWN_ATTRIBUTE = enum.auto()  # self.count = 1
    OWN_CONTENTS = enum.auto()  # self.seen.append(1)
    ATTRIBUTE = enum.auto()  # tally.count = 1
    CONTENTS = enum.auto()  # seen.append(1), or anything[key] = 1


@dataclasses.dataclass
class Uses:
    """What some code does, with all that is defined inside it.

    Attributes:
        chains: the dotted global names that it uses, each with how it may change that object.
        names: all its global and attribute names.
        imported: the packages that it imports.
        assigns: it assigns a global, or an attribute of a global or of a class.
        rebinds: it assigns a variable of the function around it.
        changes: how it may change any object.
    """

    chains: list[tuple[list[str], Change]] = dataclasses.field(default_factory=list)
    names: set[str] = dataclasses.field(default_factory=set)
    imported: set[str] = dataclasses.field(default_factory=set)
    assigns: bool = False
    rebinds: bool = False
    changes: Change = Change.NONE


def _is_attribute(step: Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _variable(step: Instruction) -> str | None:
    return str(step.argval) if step.opname in ("LOAD_FAST", "LOAD_DEREF") else None


def _changes(part: CodeType, steps: list[Instruction]) -> Change:
    found, on_self = Change.ATTRIBUTE if "setattr" in part.co_names else Change.NONE, False
    if any(isinstance(constant, tuple) and "out" in constant for constant in part.co_consts):
        found |= Change.CONTENTS
    for at, step in enumerate(steps):
        before = steps[at - 1]
        if step.opname in _ITEM_STORES and _variable(steps[at - 2]) not in _STEP_VALUES:
            found |= Change.CONTENTS
        elif step.opname in ("STORE_ATTR", "COPY", "DUP_TOP") and (_variable(before) or _is_attribute(before)):
            # `holder.name += 1` starts by copying the holder.
            if step.opname == "STORE_ATTR" or _is_attribute(steps[at + 1]):
                found |= Change.OWN_ATTRIBUTE if _variable(before) == "self" else Change.ATTRIBUTE
        elif _is_attribute(step) and step.argval in _MUTATORS and _variable(before) not in _STEP_VALUES:
            found |= Change.OWN_CONTENTS if on_self else Change.CONTENTS
        on_self = _variable(step) == "self" or (on_self and _is_attribute(step))
    return found


@functools.lru_cache(maxsize=1024)
def uses(code: CodeType) -> Uses:
    found = Uses()
    for part in nested(code):
        steps = instructions(part)
        changes = _changes(part, steps)
        found.changes |= changes
        found.names.update(part.co_names)
        stores_attributes = any(step.opname == "STORE_ATTR" for step in steps)
        in_place = any(
            step.opname.startswith("INPLACE") or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            for step in steps
        )
        found.assigns |= stores_attributes and bool(
            {"type", "__class__"} & set(part.co_names) or "cls" in part.co_varnames
        )
        for at, step in enumerate(steps):
            found.assigns |= step.opname == "STORE_GLOBAL"
            found.rebinds |= step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if step.opname == "IMPORT_NAME":
                found.imported.add(step.argval.partition(".")[0])
            elif step.opname == "LOAD_GLOBAL":
                chain = [step.argval, *(each.argval for each in itertools.takewhile(_is_attribute, steps[at + 1 :]))]
                after = steps[at + len(chain)].opname
                found.assigns |= after == "STORE_ATTR" or (after in ("COPY", "DUP_TOP") and stores_attributes)
                aliased = in_place and after == "STORE_FAST"
                found.chains.append((chain, changes | Change.CONTENTS if aliased else changes))
    return found
