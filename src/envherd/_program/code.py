"""The one reader of bytecode: which names a function uses, imports and assigns."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

MAX_NAME = 200
# The methods by which Python's containers change.
MUTATORS = frozenset(
    {"append", "appendleft", "add", "update", "setdefault", "extend", "insert"}
    | {"pop", "popleft", "popitem", "clear", "remove", "discard"}
)
_CONSTANTS = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_NAME_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_NAME_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
# Built-in functions that assign a name which the bytecode does not show.
_DYNAMIC = frozenset({"setattr", "delattr", "globals", "vars", "exec"})


class Instruction(NamedTuple):
    opname: str
    argval: Any
    argrepr: str = ""


def instructions(code: CodeType) -> list[Instruction]:
    """In a form that is the same in every version of Python.

    Each constant is a LOAD_CONST, and each local variable has a LOAD_FAST or STORE_FAST of its own.
    """
    found: list[Instruction] = []
    for each in dis.get_instructions(code):
        name = each.opname
        if name.startswith(("LOAD_FAST", "STORE_FAST")):
            verbs = (word for word in name.split("_") if word in ("LOAD", "STORE"))
            variables = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            found += (Instruction(f"{verb}_FAST", variable) for verb, variable in zip(verbs, variables, strict=True))
        elif name != "EXTENDED_ARG":
            found.append(Instruction("LOAD_CONST" if name in _CONSTANTS else name, each.argval, each.argrepr))
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and all that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def mentioned(constant: object) -> Iterator[str]:
    """The names and short strings in some code, and in all that is defined inside it. It is quicker than `uses`."""
    if isinstance(constant, CodeType):
        yield from constant.co_names
        yield from mentioned(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from mentioned(each)
    elif isinstance(constant, str) and len(constant) < MAX_NAME:
        yield constant


def has_import(code: CodeType) -> bool:
    return any(dis.opmap["IMPORT_NAME"] in part.co_code[::2] for part in nested(code))


class Import(NamedTuple):
    """An import statement. `level` counts the dots of a relative one, and `names` stand after its `import`."""

    module: str
    level: int
    names: tuple[str, ...]


@dataclasses.dataclass
class Uses:
    """What some code does, with all that is defined inside it.

    Attributes:
        chains: the dotted global names that it uses.
        assigned: the globals that it assigns, and the dotted names of the attributes that it assigns on globals.
        attributes: the names of all attributes that it assigns, on any object.
        assigns_elsewhere: it assigns an attribute of something other than `self`.
        constants: the globals, attributes and variables of the function around it to which it assigns a constant.
        rebound: the variables of the function around it that it assigns.
        read: the globals, attributes and variables of the function around it that it reads.
        handled: those among `read` with which it does more than take an item, as `table[key]` does.
        changes_items: it assigns an item, or calls a method by which a container changes.
        dynamic: it may assign a name that it computes.
        finds_class: it may get from an object to its class.
    """

    chains: list[list[str]] = dataclasses.field(default_factory=list)
    imports: list[Import] = dataclasses.field(default_factory=list)
    assigned: list[str] = dataclasses.field(default_factory=list)
    attributes: set[str] = dataclasses.field(default_factory=set)
    constants: set[str] = dataclasses.field(default_factory=set)
    rebound: list[str] = dataclasses.field(default_factory=list)
    read: set[str] = dataclasses.field(default_factory=set)
    assigns_elsewhere: bool = False
    handled: set[str] = dataclasses.field(default_factory=set)
    changes_items: bool = False
    dynamic: bool = False
    finds_class: bool = False

    @property
    def globals(self) -> list[str]:
        return list(dict.fromkeys(chain[0] for chain in self.chains))

    @property
    def imported(self) -> set[str]:
        return {each.module for each in self.imports}


def _is_attribute(step: Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _stores_on_self(steps: list[Instruction], at: int) -> bool:
    """For `self.total += 1`, the object was loaded and copied just before the attribute was read."""
    if steps[at - 1].opname in ("SWAP", "ROT_TWO"):
        reads = (place for place in range(at - 1, 1, -1) if steps[place - 1].opname in ("COPY", "DUP_TOP"))
        at = next((place for place in reads if steps[place].argval == steps[at].argval), 1) - 1
    return steps[at - 1][:2] in (("LOAD_FAST", "self"), ("LOAD_DEREF", "self"))


def _stores_a_constant(steps: list[Instruction], at: int) -> bool:
    """For `state.flags.done = True`, the value is loaded before the object."""
    before = itertools.dropwhile(_is_attribute, (steps[place] for place in range(at - 1, -1, -1)))
    skipped = 1 if steps[at].opname == "STORE_ATTR" else 0
    return any(step.opname == "LOAD_CONST" for step in itertools.islice(before, skipped, skipped + 1))


def _takes_an_item(steps: list[Instruction]) -> bool:
    """Whether two instructions index what was loaded before them."""
    is_key = len(steps) == 2 and steps[0].opname in ("LOAD_FAST", "LOAD_CONST")
    return is_key and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")  # the latter from Python 3.14 on


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    found = Uses()
    for part in nested(code):
        steps = instructions(part)
        found.finds_class |= "__class__" in part.co_names
        found.changes_items |= not MUTATORS.isdisjoint(part.co_names)
        for at, step in enumerate(steps):
            if step.opname in _NAME_LOADS and not _takes_an_item(steps[at + 1 : at + 3]):
                found.handled.add(step.argval)
            if step.opname in _NAME_STORES and _stores_a_constant(steps, at):
                found.constants.add(step.argval)
            if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                found.assigned.append(step.argval)
                found.chains.append([step.argval])
            elif step.opname in _ATTRIBUTE_STORES:
                found.attributes.add(step.argval)
                found.assigns_elsewhere |= not _stores_on_self(steps, at)
            elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
                found.changes_items = True
            elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                found.rebound.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                found.imports.append(Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
            elif step.opname == "LOAD_DEREF" or _is_attribute(step):
                found.read.add(step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                following = itertools.takewhile(_is_attribute, (steps[later] for later in range(at + 1, len(steps))))
                chain = [step.argval, *(each.argval for each in following)]
                found.chains.append(chain)
                found.read.add(step.argval)
                found.dynamic |= step.argval in _DYNAMIC
                found.finds_class |= step.argval == "type"
                if (after := steps[at + len(chain)]).opname in _ATTRIBUTE_STORES:
                    found.assigned.append(".".join([*chain, after.argval]))
    return found
