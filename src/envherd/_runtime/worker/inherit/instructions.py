"""A function's bytecode, in a form that is the same in every version of Python where our readers look."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any, NamedTuple

_CONSTANTS = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


class Instruction(NamedTuple):
    opname: str
    argval: Any
    argrepr: str = ""


def instructions(code: CodeType) -> list[Instruction]:
    """Each constant is a LOAD_CONST, and each local variable has a LOAD_FAST or STORE_FAST of its own."""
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
