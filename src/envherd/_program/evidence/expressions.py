"""Works out what an expression may stand for, by following its names through the live objects."""

from __future__ import annotations

import abc
import ast
import os
from typing import Any

from envherd._program.evidence import lookup
from envherd._program.evidence.scope import CodeBody
from envherd._program.evidence.stores import (
    UNKNOWN,
    Display,
    Method,
    Origin,
    Origins,
    Parameter,
    StoreTarget,
    Value,
    Variable,
    either,
    some_of,
)
from envherd._program.rules import ANY
from envherd._program.walk import MISSING

_NONE: Origins = frozenset()


class Expressions(abc.ABC):
    """The part of the reader that reads expressions.

    Attributes:
        dependence: for what a top level has computed from its process or from variables, those origins.
    """

    dependence: dict[StoreTarget, Origins]

    @abc.abstractmethod
    def call(self, node: ast.Call, scope: CodeBody, for_effect: bool = False) -> Value: ...

    @abc.abstractmethod
    def follow(
        self, callee: Any, arguments: list[Value], keywords: dict[Any, Value], scope: CodeBody
    ) -> Value | None: ...

    def evaluate(self, node: Any, scope: CodeBody) -> Value:
        match node:
            case ast.Constant():
                return Value((node.value,))
            case ast.Name():
                value, place = scope.look_up(node.id)
                return value if place is None else Value(value.objects, value.origins | self._read([place], scope))
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value, scope), node.attr, scope)
            case ast.Subscript():
                return self.item(self.evaluate(node.value, scope), self.evaluate(node.slice, scope), scope)
            case ast.Call():
                return self.call(node, scope)
            case ast.Compare(ops=[ast.In() | ast.NotIn()]):
                key = self.evaluate(node.left, scope)
                return Value((), self.item(self.evaluate(node.comparators[0], scope), key, scope).origins)
            case ast.Tuple() | ast.List() | ast.Set():
                parts = either(self.evaluate(each, scope) for each in node.elts)
                made = _NONE if isinstance(node, ast.Tuple) else {Origin.MADE}
                return Value((Display(parts.objects),), parts.origins | made)
            case ast.Dict():
                keys = tuple(self.evaluate(each, scope).constant if each else MISSING for each in node.keys)
                parts = either(self.evaluate(each, scope) for each in node.values)
                display = Display(parts.objects, None if MISSING in keys else keys)
                return Value((display,), parts.origins | {Origin.MADE})
            case ast.NamedExpr():
                value = self.evaluate(node.value, scope)
                scope.bind(node.target.id, value, node)
                return value
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.Lambda():
                self.define(node, scope)
                return UNKNOWN
        parts = either(self.evaluate(each, scope) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return parts if isinstance(node, ast.BoolOp | ast.IfExp | ast.Await) else Value((), parts.origins)

    @abc.abstractmethod
    def define(self, node: Any, scope: CodeBody, cls: type | None = None) -> None: ...

    def _comprehension(self, node: Any, scope: CodeBody) -> Value:
        for loop in node.generators:
            self.assign(loop.target, self.element(self.evaluate(loop.iter, scope)), scope)
        results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        parts = either(self.evaluate(each, scope) for each in results)
        return Value((Display(parts.objects),), parts.origins | {Origin.MADE})

    def _read(self, places: list[StoreTarget], scope: CodeBody) -> Origins:
        scope.reads += places
        return _NONE.union(places, *(self.dependence.get(place, ()) for place in places))

    def attribute(self, base: Value, name: str, scope: CodeBody) -> Value:
        found = []
        for holder in base.objects:
            each = lookup.attribute(holder, name)
            if type(each) is Method and type(each.function) is property:
                found.append(self.follow(Method(each.function.fget, each.receiver), [], {}, scope) or UNKNOWN)
            else:
                found.append(Value((each,)))
        places = [StoreTarget(id(holder), name) for holder in base.objects]
        return either([*found, Value((), base.origins | self._read(places, scope))])

    def item(self, base: Value, key: Value, scope: CodeBody) -> Value:
        name = key.constant
        origins = base.origins | key.origins
        if any(holder is os.environ for holder in base.objects):
            return Value((), origins | {Variable(str(name))})
        places = [StoreTarget(id(holder), ANY if name is MISSING else name) for holder in base.objects]
        found = (each for holder in base.objects for each in lookup.item(holder, name))
        return some_of(found, origins | self._read(places, scope))

    def element(self, whole: Value) -> Value:
        return some_of((each for holder in whole.objects for each in lookup.elements(holder)), whole.origins)

    def assign(self, target: Any, value: Value, scope: CodeBody, constant: Any = MISSING) -> None:
        """`constant` is the value, if the statement itself spells it out."""
        match target:
            case ast.Name():
                scope.bind(target.id, value, target, constant)
            case ast.Attribute():
                base = self.evaluate(target.value, scope)
                for holder in base.objects:
                    setter = lookup.attribute(holder, target.attr)
                    if type(setter) is Method and type(setter.function) is property:
                        self.follow(Method(setter.function.fset, holder), [value], {}, scope)
                    scope.store(holder, target.attr, value.origins, target, constant)
                if not base.objects and scope.by_user:
                    scope.store(None, target.attr, value.origins, target)
            case ast.Subscript():
                key = self.evaluate(target.slice, scope)
                self.change(target.value, self.evaluate(target.value, scope), key, value, scope, constant)
            case ast.Tuple() | ast.List():
                for part in target.elts:
                    self.assign(part, either([value, self.element(value)]), scope)
            case ast.Starred():
                self.assign(target.value, value, scope)

    def change(
        self, node: Any, base: Value, key: Value, value: Value, scope: CodeBody, constant: Any = MISSING
    ) -> None:
        """Note a change of an item of what the expression `node` stands for."""
        origins = value.origins
        if Origin.MADE in origins:  # what is made from its key alone is a cache's entry, and nobody's choice
            origins -= {each for each in key.origins if type(each) is Parameter}
        for holder in base.objects:
            scope.store(holder, key.constant, origins, node, constant)
        while isinstance(node, ast.Subscript):
            node = node.value
        if not base.objects and scope.by_user and isinstance(node, ast.Attribute):
            scope.store(None, node.attr, origins, node)
