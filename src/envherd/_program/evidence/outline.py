"""A glance at a function that nothing is seen to call, so that only those which could matter are read in full."""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

from envherd._program.code import MUTATORS
from envherd._program.evidence import syntax


class Outline(NamedTuple):
    """What a function does, apart from the functions and classes that it defines.

    Attributes:
        written: the plain names at the root of all that it assigns into or changes.
        tested: the names and attributes in its tests; or all of them, if it catches an exception.
        stored: the globals and attributes that it assigns.
        commands: its calls of dotted names that are statements of their own.
        imports: it imports something, or declares a global.
    """

    written: set[str]
    tested: set[str]
    stored: set[str]
    commands: list[ast.Call]
    inner: list[syntax.Function]
    imports: bool


@functools.lru_cache(maxsize=1024)
def outline(function: syntax.Function) -> Outline:
    found = Outline(set(), set(), set(), [], [], imports=False)
    queue: list[Any] = [function.body] if isinstance(function, ast.Lambda) else list(function.body)
    aliases = []
    for node in queue:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                found.inner.append(node)
                continue
            case ast.Import() | ast.ImportFrom():
                found = found._replace(imports=True)
            case ast.Global():
                found = found._replace(imports=True)
                found.stored.update(node.names)
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                found.written.add(root_of(node))
                found.stored.add(node.attr)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                found.written.add(root_of(node))
            case ast.Call(func=ast.Attribute(attr=name)) if name in MUTATORS:
                found.written.add(root_of(node))
            case ast.Expr(value=ast.Call() as call):
                found.commands.append(call)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Attribute() | ast.Subscript()):
                aliases.append((name, root_of(node.value)))
            case ast.If() | ast.IfExp():
                found.tested.update(_words(node.test))
            case ast.Try(handlers=[_, *_]):
                found.tested.update(word for each in node.body for word in _words(each))
        queue += ast.iter_child_nodes(node)
    found.written.update([source for name, source in aliases if name in found.written])
    return found


def root_of(node: Any) -> str:
    """The name that `a.b[0].c()` begins with; empty if it begins otherwise."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _words(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}
