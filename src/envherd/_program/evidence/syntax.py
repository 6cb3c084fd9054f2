"""Gets the syntax tree of code: from its source, or roughly from its bytecode where there is none."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import tokenize
import warnings
from types import CodeType
from typing import Any

from envherd._program.code import instructions, nested

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def first_line(function: Function) -> int:
    """As `co_firstlineno`."""
    return min(each.lineno for each in (function, *getattr(function, "decorator_list", ())))


class Source:
    """One parsed file or notebook cell."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has already spoken of its faults
            self.body = ast.parse(text).body

    @functools.cached_property
    def functions(self) -> dict[tuple[int, str], Function]:
        """Those that `def` makes, by first line and name."""
        found: dict[tuple[int, str], Function] = {}
        queue: list[Any] = list(self.body)
        for statement in queue:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                found[first_line(statement), statement.name] = statement
            for field in ("body", "orelse", "finalbody", "handlers", "cases"):
                queue += getattr(statement, field, ())
        return found


@functools.lru_cache(maxsize=128)
def of_text(text: str) -> Source | None:
    try:
        return Source(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def text_of(file: str) -> str:
    if not os.path.isfile(file):  # a notebook's cell, perhaps
        return "".join(linecache.getlines(file))
    try:
        with tokenize.open(file) as lines:
            return lines.read()
    except (OSError, SyntaxError, UnicodeError):
        return ""


@functools.lru_cache(maxsize=256)
def of_bytecode(code: CodeType) -> list[ast.stmt]:
    """Statements that do at least what the code does with the dotted names in it.

    Bytecode has no structure that lasts from one Python to the next, so each name that is not assigned to counts as
    called, and as changed in place if the code assigns any item.
    """
    lines = []
    for part in nested(code):
        steps = instructions(part)
        changes_items = any(step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") for step in steps)
        chain: list[str] = []
        for step in steps:
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
                chain.append(step.argval)
                continue
            dotted = ".".join(chain) or "unknown"
            if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
                lines.append(f"{dotted}.{step.argval} = unknown")
            elif chain:
                lines.append(f"result = {dotted}(unknown, **unknown)")
                if changes_items:
                    lines.append(f"{dotted}[unknown] = unknown")
            if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                chain = [step.argval]
            else:
                chain = ["unknown"] if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) else []
    sources = map(of_text.__wrapped__, dict.fromkeys(lines))
    return [statement for source in sources if source for statement in source.body]
