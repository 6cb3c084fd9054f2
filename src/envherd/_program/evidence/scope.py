"""What is known while one function, class body or top level is read."""

from __future__ import annotations

import ast
import builtins
import dataclasses
from types import ModuleType
from typing import Any

from envherd._program import walk
from envherd._program.evidence.stores import (
    Display,
    FunctionKey,
    Method,
    Origins,
    Store,
    StoreTarget,
    Value,
    either,
    some_of,
)
from envherd._program.rules import ANY
from envherd._program.walk import ATOMS, MISSING


@dataclasses.dataclass(eq=False)
class CodeBody:
    """One body of code, and what has been found in it so far.

    Attributes:
        home: the module whose globals it has.
        owner: the module or class whose attributes its plain names are; None in a function.
        function: which function it is, if it is one that may be called again.
        depth: how many calls into installed code lead to it.
        conditions: what the `if` statements around the present line depend on.
        has_effects: it calls something for the sake of work that cannot be seen.
    """

    home: ModuleType
    file: str
    by_user: bool
    owner: Any = None
    function: FunctionKey | None = None
    depth: int = 0
    names: dict[str, Value] = dataclasses.field(default_factory=dict)
    declared_global: set[str] = dataclasses.field(default_factory=set)
    conditions: Origins = frozenset()
    stores: list[Store] = dataclasses.field(default_factory=list)
    reads: list[StoreTarget] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    has_effects: bool = False

    def look_up(self, name: str) -> tuple[Value, StoreTarget | None]:
        """A plain name's value, and its place unless it is a local variable."""
        if self.owner is None and name in self.names:
            return self.names[name], None
        holder = self.owner if self.owner is not None and name in vars(self.owner) else self.home
        live = some_of([vars(holder).get(name, vars(builtins).get(name, MISSING))])
        # At a top level the name may have meant something else before, as in a loop.
        return either([live, self.names[name]]) if name in self.names else live, StoreTarget(id(holder), name)

    def bind(self, name: str, value: Value, node: ast.AST, constant: Any = MISSING) -> None:
        if name in self.declared_global:
            self.store(self.home, name, value.origins, node, constant)
            return
        if self.owner is not None:
            self.store(self.owner, name, value.origins, node)
        # Which branch was taken is not known, so a name may be anything that it was ever bound to.
        self.names[name] = either([self.names[name], value]) if name in self.names else value

    def store(self, holder: Any, name: Any, origins: Origins, node: Any, constant: Any = MISSING) -> None:
        if type(holder) in (Display, Method) or (holder is not None and type(holder) in ATOMS):
            return
        if name is MISSING or (type(name) is not str and walk.is_a(holder, walk.COLLECTIONS)):
            name = ANY
        site = self.file, node.lineno, node.col_offset
        module = vars(self.home).get("__name__", "")
        self.stores.append(Store(holder, name, origins | self.conditions, site, module, self.by_user, constant))
