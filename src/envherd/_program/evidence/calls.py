"""Follows a call into the function that it leads to, to learn what that stores and returns."""

from __future__ import annotations

import abc
import ast
import dataclasses
import functools
import importlib
import os
import sys
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

from envherd._program import accessors, description, walk
from envherd._program.code import MUTATORS
from envherd._program.evidence import known_calls, lookup, syntax
from envherd._program.evidence.expressions import Expressions
from envherd._program.evidence.scope import CodeBody
from envherd._program.evidence.stores import (
    UNKNOWN,
    Display,
    FunctionKey,
    Given,
    Instance,
    Method,
    Origin,
    Origins,
    Parameter,
    Store,
    Value,
    either,
    some_of,
)
from envherd._program.reach import Reach, functions_in
from envherd._program.rules import ANY, ObjectKey
from envherd._program.walk import MISSING

_MADE = Value((), frozenset({Origin.MADE}))


class Summary(NamedTuple):
    """What one function does, in terms of its parameters. One that `is_idle` shows nothing, and counts as unread."""

    stores: list[Store]
    result: Value
    has_effects: bool
    is_idle: bool = False


class CallReader(Expressions):
    """The part of the reader that reads calls.

    Attributes:
        passed_by_workers: the functions to which the workers' own code passes arguments.
        packages: the top-level packages that the user's code imports or calls.
        instances: by a class's id, the stand-in for its instances. Findings that are kept refer to these.
    """

    instances: ClassVar[dict[int, Instance]] = {}

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.passed_by_workers: set[FunctionKey] = set()
        self.packages: set[str] = set()

    def instance(self, cls: type) -> Instance:
        """The one stand-in for a class's instances. It goes by id, for a metaclass may hash as it likes."""
        return self.instances.setdefault(id(cls), Instance(cls))

    @abc.abstractmethod
    def definition(self, function: FunctionType, scope: CodeBody) -> syntax.Function | None:
        """A function's syntax, if it is to be followed from `scope`."""

    @abc.abstractmethod
    def summarize(self, function: FunctionType, node: syntax.Function, given: dict[str, Value], depth: int) -> Summary:
        """Read a function whose parameters may be those objects."""

    def call(self, node: ast.Call, scope: CodeBody, for_effect: bool = False) -> Value:
        """`for_effect` says that the call is a statement of its own."""
        receiver = None
        if isinstance(node.func, ast.Attribute):
            receiver = self.evaluate(node.func.value, scope)
            callee = self.attribute(receiver, node.func.attr, scope)
        else:
            callee = self.evaluate(node.func, scope)
        arguments = [self.evaluate(each, scope) for each in node.args]
        keywords = {each.arg: self.evaluate(each.value, scope) for each in node.keywords}
        if any(isinstance(each, ast.Starred) for each in node.args):
            keywords[None] = either([*arguments, keywords.get(None, UNKNOWN)])
        passed = either([*arguments, *keywords.values()])
        for function in callee.objects:
            if (result := self._builtin(function, node, arguments, passed, scope)) is not None:
                return result
        if scope.by_user:
            self._note_patch(node, arguments, passed, scope)
        results = [self.follow(each, arguments, keywords, scope, for_effect) for each in callee.objects]
        if any(results):
            return either(filter(None, results))
        if receiver is not None and (result := self._method(node, receiver, arguments, keywords, scope)) is not None:
            return result
        if for_effect and not any(map(known_calls.only_reports, callee.objects)):
            self._note_unseen_work(node, either([receiver or UNKNOWN, passed]), scope)
        origins = (callee.origins | passed.origins | {Origin.MADE}) - {Origin.HANDLE}
        origins |= {origin for each in callee.objects if (origin := known_calls.origin_of_result(each))}
        return Value((), origins)

    def _builtin(
        self, function: Any, node: ast.Call, given: list[Value], passed: Value, scope: CodeBody
    ) -> Value | None:
        first, second, *_ = *given, UNKNOWN, UNKNOWN
        name = second.constant
        if function is setattr or function is delattr or function is object.__setattr__:
            for holder in first.objects:
                scope.store(holder, name, either(given[2:]).origins, node)
            if not first.objects and scope.by_user and name is not MISSING:
                scope.store(None, name, passed.origins, node)
            return UNKNOWN
        if function is getattr or function is hasattr:
            return self.attribute(first, name, scope) if type(name) is str else self.item(first, second, scope)
        if function is vars or function is globals:
            return first if given else Value((scope.home,))
        if function is os.getenv:
            return self.item(Value((os.environ,)), first, scope)
        if function is importlib.import_module or function is __import__:
            self.packages.add(str(first.constant).partition(".")[0])
            return some_of([sys.modules.get(first.constant)])
        if function is type and len(given) == 1:
            return self.attribute(first, "__class__", scope)
        if function is super:
            selves = next(iter(scope.names.values()), UNKNOWN).objects
            return some_of(_Super(each, scope.function) for each in selves)
        return Value((), passed.origins) if known_calls.only_converts(function) else None

    def _note_patch(self, node: ast.Call, arguments: list[Value], passed: Value, scope: CodeBody) -> None:
        """A call that is handed a place, as `mock.patch` and `monkeypatch.setattr` are, may write to it."""
        first, second, *_ = *arguments, UNKNOWN, UNKNOWN
        holders, name = first.objects, second.constant
        if type(first.constant) is str and "." in first.constant:
            module, _, name = first.constant.rpartition(".")
            outer, _, cls = module.rpartition(".")
            holders = (sys.modules.get(module) or walk.namespace(sys.modules.get(outer)).get(cls),)
        for holder in holders if type(name) is str else ():
            if walk.is_a(holder, ModuleType | type | dict) and lookup.attribute(holder, name) is not MISSING:
                scope.store(holder, name, passed.origins, node)

    def _method(
        self, node: Any, receiver: Value, arguments: list[Value], keywords: dict[Any, Value], scope: CodeBody
    ) -> Value | None:
        """The methods of Python's containers. None for any other."""
        name = node.func.attr
        first = arguments[0] if arguments else UNKNOWN
        passed = either([*arguments, *keywords.values()])
        if name in ("values", "items"):
            return receiver
        if name == "get":
            return self.item(receiver, first, scope)
        if name not in MUTATORS and name not in known_calls.SEEDERS:
            return None
        if any(walk.is_a(each, ModuleType) for each in receiver.objects) and name not in ("update", "setdefault"):
            return None  # a module's function, such as `os.remove`
        keys = [first] if name in ("setdefault", "pop") else [UNKNOWN]
        if name == "update":
            keys = [Value((key,)) for key in _keys_of(arguments, keywords) or ()] or keys
        before = len(scope.stores)
        for key in keys:
            self.change(node.func.value, receiver, key, passed, scope)
        if name != "setdefault":
            return Value((), receiver.origins)
        found = self.item(receiver, first, scope)
        self.guard(scope, before, found.origins, has_effects=False)
        return found

    @abc.abstractmethod
    def guard(self, scope: CodeBody, start: int, tested: Origins, has_effects: bool) -> None:
        """The scope's stores from `start` on are made only under a test, which depends on `tested`."""

    def _note_unseen_work(self, node: ast.Call, passed: Value, scope: CodeBody) -> None:
        """What cannot be followed, and is called for its effect, may change any data that the user's code hands it."""
        scope.has_effects = True
        for holder in passed.objects if scope.by_user else ():
            if not walk.is_a(holder, (*description.CODE_TYPES, *description.GENERATORS, Instance)):
                scope.store(holder, MISSING, passed.origins, node)

    def follow(
        self, callee: Any, arguments: list[Value], keywords: dict[Any, Value], scope: CodeBody, for_effect: bool = False
    ) -> Value | None:
        """Add what a call stores to `scope`, and give its result. None if it cannot be followed."""
        callee = lookup.as_method(callee)
        if walk.is_a(callee, type):
            return self._construct(callee, arguments, keywords, scope)
        if type(callee) is Method:
            return self.follow(callee.function, [Value((callee.receiver,)), *arguments], keywords, scope, for_effect)
        if accessors.is_filled_getter(callee):
            return some_of([callee()])
        if type(callee) is functools.partial:
            fixed = [some_of([each]) for each in callee.args]
            return self.follow(callee.func, [*fixed, *arguments], keywords, scope, for_effect)
        if type(wrapped := walk.namespace(callee).get("__wrapped__")) is FunctionType:
            return self.follow(wrapped, arguments, keywords, scope, for_effect)
        if type(callee) is not FunctionType:
            method = lookup.attribute(callee, "__call__") if callee is not None else None
            is_method = type(method) is Method and type(method.function) is FunctionType
            return self.follow(method, arguments, keywords, scope) if is_method else None
        return self._enter(callee, arguments, keywords, scope, for_effect)

    def _construct(
        self, cls: type, arguments: list[Value], keywords: dict[Any, Value], scope: CodeBody
    ) -> Value | None:
        made = Value((self.instance(cls),))
        results = [made, _MADE, Value((), either([*arguments, *keywords.values()]).origins - {Origin.HANDLE})]
        for function in (walk.in_class(type(cls), "__call__"), new := lookup.attribute(cls, "__new__")):
            if type(function) is not FunctionType:
                continue
            found = self._enter(function, [Value((cls,)), *arguments], keywords, scope, constructs=cls) or UNKNOWN
            results.append(_instances_among(found, cls))
            for each in found.objects if function is new else ():
                if cls in type(each).__mro__:
                    self._initialize_again(each, arguments, keywords, scope)
        if type(function := lookup.attribute(cls, "__init__")) is FunctionType:
            self._enter(function, [made, *arguments], keywords, scope, constructs=cls, is_new=True)
        return either(results)

    def _initialize_again(self, held: Any, arguments: list[Value], keywords: dict[Any, Value], scope: CodeBody) -> None:
        """`__new__` may give an object that is there already. What `__init__` keeps of its arguments is then set."""
        function = lookup.attribute(type(held), "__init__")
        if type(function) is not FunctionType:
            return
        start = len(scope.stores)
        self._enter(function, [Value((held,)), *arguments], keywords, scope, constructs=type(held))
        given = [each for each in scope.stores[start:] if any(type(origin) is Given for origin in each.origins)]
        # The object's own code writes these, in whichever module that stands.
        scope.stores[start:] = (dataclasses.replace(each, by_user=False) for each in given if each.holder is held)

    def _enter(
        self,
        function: FunctionType,
        arguments: list[Value],
        keywords: dict[Any, Value],
        scope: CodeBody,
        for_effect: bool = False,
        constructs: type | None = None,
        is_new: bool = False,
    ) -> Value | None:
        """`constructs` is the class whose call has led here, and `is_new` says that this call makes a new object.

        Workers build their own new objects, so the program has chosen nothing by the arguments for one.
        """
        node = self.definition(function, scope)
        if node is None:
            return None
        key = function.__code__.co_filename, function.__code__.co_firstlineno
        given = _bind(node.args, arguments, keywords)
        summary = self.summarize(function, node, given, scope.depth)
        if summary.is_idle:
            return None
        from_outside = function.__globals__ is not vars(scope.home) or scope.home is sys.modules.get("__main__")
        mark: Origins = frozenset({Given(key)} if not is_new and scope.by_user and from_outside else ())
        receivers = [*node.args.posonlyargs, *node.args.args][:1] if constructs is not None else []
        choices = given.keys() - {each.arg for each in receivers}
        is_passed = any(type(each) is Parameter and each.name in choices for s in summary.stores for each in s.origins)
        if is_passed and scope.function in self.reach.lines:
            self.passed_by_workers.add(key)

        def outside(origins: Origins, mark: Origins) -> Origins:
            parameters = [each for each in origins if type(each) is Parameter]
            passed = [given[each.name].origins for each in parameters if each.name in given]
            marks = [mark for each in parameters if each.name in choices]
            return origins.difference(parameters).union(*passed, *marks)

        for store in summary.stores:
            origins = outside(store.origins, mark)
            guarded_here = store.guard is not None and store.guard.function == key
            if guarded_here and for_effect and scope.by_user and not self._is_asked_for(function):
                origins |= {Origin.UNASKED}
            through = function.__name__, *store.through
            name = ObjectKey(id(constructs)) if guarded_here and _is_entry_of(constructs, store) else store.name
            origins |= scope.conditions
            scope.stores.append(dataclasses.replace(store, name=name, origins=origins, through=through))
        scope.has_effects |= summary.has_effects
        return Value(summary.result.objects, outside(summary.result.origins, frozenset()))

    def _is_asked_for(self, function: FunctionType) -> bool:
        """Whether the workers' code, or another function of its module, may call a function."""
        name = function.__name__
        home = sys.modules.get(function.__module__)
        if name in self.reach.names or id(function) in self.reach.objects:
            return True
        if home is None or home is sys.modules.get("__main__"):
            return False
        return any(name in each.__code__.co_names for each, _ in functions_in(home) if each is not function)

    def attribute(self, base: Value, name: str, scope: CodeBody) -> Value:
        if not any(type(each) is _Super for each in base.objects):
            return super().attribute(base, name, scope)
        return some_of(each.method(name) for each in base.objects if type(each) is _Super)


@dataclasses.dataclass(eq=False)
class _Super:
    """What `super()` gives in a method."""

    receiver: Any
    function: FunctionKey | None

    def method(self, name: str) -> Any:
        receiver = self.receiver
        cls = receiver.cls if type(receiver) is Instance else receiver
        bases = iter((cls if walk.is_a(cls, type) else type(cls)).__mro__)
        # Each base is looked at once: first for the method that is being read, and then for the next of that name.
        for base in bases:
            if any(self._is_being_read(_function_of(each)) for each in list(vars(base).values())):
                break
        found = next((vars(base)[name] for base in bases if name in vars(base)), None)
        return Method(_function_of(found), receiver)

    def _is_being_read(self, function: Any) -> bool:
        if type(function) is not FunctionType:
            return False
        return (function.__code__.co_filename, function.__code__.co_firstlineno) == self.function


def _instances_among(value: Value, cls: type) -> Value:
    """Narrow what `cls()` may return to the instances of `cls`, if there are any.

    A singleton's `return _instances[cls]` is read as any entry of that table, which has other classes' too.
    """
    own = [each for each in value.objects if cls in type(each).__mro__]
    return Value(tuple(own), value.origins) if own else value


def _is_entry_of(cls: type | None, store: Store) -> bool:
    """Whether a store fills a table that has an entry for this class."""
    is_table = cls is not None and store.name is ANY and walk.is_a(store.holder, dict)
    return is_table and any(key is cls for key in dict.keys(store.holder))


def _function_of(member: Any) -> Any:
    return walk.values(member)[0] if type(member) in (classmethod, staticmethod) else member


def _keys_of(arguments: list[Value], keywords: dict[Any, Value]) -> tuple[Any, ...] | None:
    """The keys that a call such as `update` is given, if all are known."""
    keys = [name for name in keywords if name is not None]
    for value in (*arguments, *(value for name, value in keywords.items() if name is None)):
        if len(value.objects) != 1 or type(value.objects[0]) is not Display or value.objects[0].keys is None:
            return None
        keys += value.objects[0].keys
    return tuple(keys)


def _bind(signature: ast.arguments, arguments: list[Value], keywords: dict[Any, Value]) -> dict[str, Value]:
    """The parameters that a call fills. The keyword None stands for `*` or `**`, which may fill any."""
    positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    named = [*positional, *(each.arg for each in signature.kwonlyargs)]
    given = dict.fromkeys(named, Value((), keywords[None].origins)) if None in keywords else {}
    given.update(zip(positional, arguments, strict=False))
    given.update((name, value) for name, value in keywords.items() if name in named)
    if signature.vararg and (rest := arguments[len(positional) :]):
        parts = either(rest)
        given[signature.vararg.arg] = Value((Display(parts.objects),), parts.origins)
    if signature.kwarg and (others := {name: value for name, value in keywords.items() if name not in named}):
        parts = either(others.values())
        given[signature.kwarg.arg] = Value((Display(parts.objects, _keys_of([], others)),), parts.origins)
    return given
