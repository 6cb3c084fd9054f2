"""Reads statements in order, as if to run them, and notes each place that they may write. Nothing is run."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from envherd._program import walk
from envherd._program.evidence import lookup, syntax
from envherd._program.evidence.calls import CallReader, Summary
from envherd._program.evidence.scope import CodeBody
from envherd._program.evidence.stores import (
    UNKNOWN,
    Display,
    FunctionKey,
    Guard,
    Instance,
    Method,
    Origin,
    Origins,
    Parameter,
    Store,
    StoreTarget,
    Value,
    Variable,
    either,
    some_of,
)
from envherd._program.installed import is_installed
from envherd._program.reach import Reach
from envherd._program.rules import ANY
from envherd._program.traits import is_opaque
from envherd._program.walk import ATOMS, MISSING

# How many calls deep installed code is followed, and any code.
_MAX_INSTALLED_DEPTH = 3
_MAX_DEPTH = 10
_NOTHING = Summary([], UNKNOWN, has_effects=False)
_IDLE = Summary([], UNKNOWN, has_effects=True, is_idle=True)
# Installed functions that, given no live data, neither write nor return any; each with the least depth that it was
# read at. Most are so, and knowing them saves reading them again for each group of workers.
_idle: dict[CodeType, int] = {}


@dataclasses.dataclass(eq=False)
class Definition:
    """A function that reading came past, with the scope and the class around it."""

    node: syntax.Function
    outer: CodeBody
    cls: type | None


class Reader(CallReader):
    """Keeps what it has read for the span of one look at the program.

    Attributes:
        definitions: the user's functions that it has come past.
        imported: the modules that the import statements have named, in order, each with the number of stores that
            its top level had made by then.
        imported_by_user: the modules that the user's own import statements name.
    """

    def __init__(self, reach: Reach, running: set[FunctionKey], launchers: set[CodeType]) -> None:
        """Neither an opaque module's functions are followed, nor the `launchers`."""
        super().__init__(reach)
        self.dependence = {}
        self.definitions: dict[FunctionKey | ast.Lambda, Definition] = {}
        self.imported: list[tuple[CodeBody, str, int]] = []
        self.imported_by_user: set[str] = set()
        self._running = running
        self._launchers = launchers
        self._sources: dict[str, syntax.Source | None] = {}
        # Each summary is kept with the objects in its key, so that their ids stay theirs.
        self._summaries: dict[object, tuple[Summary, object]] = {}
        self._stack: list[syntax.Function] = []

    def source(self, file: str) -> syntax.Source | None:
        if file not in self._sources:
            text = syntax.text_of(file)
            self._sources[file] = syntax.of_text(text) if text else None
        return self._sources[file]

    # Functions

    def syntax_of(self, code: CodeType) -> syntax.Function | None:
        source = self.source(code.co_filename)
        return source.functions.get((code.co_firstlineno, code.co_name)) if source else None

    def definition(self, function: FunctionType, scope: CodeBody) -> syntax.Function | None:
        code = function.__code__
        module = str(function.__globals__.get("__name__"))
        if is_installed(code.co_filename):
            if is_opaque(module) or scope.depth >= _MAX_INSTALLED_DEPTH or code in self._launchers:
                return None
            if scope.by_user:
                self.packages.add(module.partition(".")[0])
        return self.syntax_of(code)

    def summarize(self, function: FunctionType, node: syntax.Function, given: dict[str, Value], depth: int) -> Summary:
        file = function.__code__.co_filename
        by_user = not is_installed(file)
        depth += not by_user
        key = id(function), depth, *((name, *map(id, value.objects)) for name, value in given.items())
        is_plain_call = not by_user and not any(map(_has_live_data, given.values()))
        if is_plain_call and depth >= _idle.get(function.__code__, _MAX_DEPTH):
            return _IDLE
        if key in self._summaries:
            return self._summaries[key][0]
        # A function may call itself once, as one that merges nested dicts does.
        if self._stack.count(node) > 1 or len(self._stack) >= _MAX_DEPTH:
            return _NOTHING
        scope = CodeBody(_home_of(function), file, by_user, depth=depth)
        closure = {name: some_of([held]) for name, held in walk.closure(function).items()}
        summary = self.read_function(node, scope, given, closure)
        self._summaries[key] = summary, (function, given)
        writes = any(type(each.holder) is not Instance or each.guard for each in summary.stores)
        if is_plain_call and not closure and not writes and not _has_live_data(summary.result):
            _idle[function.__code__] = depth
            return _IDLE
        return summary

    def read_function(
        self, node: syntax.Function, scope: CodeBody, given: dict[str, Value], closure: dict[str, Value]
    ) -> Summary:
        scope.function = scope.file, syntax.first_line(node)
        signature = node.args
        for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs, signature.vararg, signature.kwarg):
            if each is not None:
                scope.names[each.arg] = Value(given.get(each.arg, UNKNOWN).objects, frozenset({Parameter(each.arg)}))
        if given and any(type(each) is Instance for each in next(iter(given.values())).objects):
            first = next(iter(given))
            scope.names[first] = Value(given[first].objects)  # `self` is nobody's choice
        for name, value in closure.items():
            scope.names.setdefault(name, Value(value.objects))
        self._stack.append(node)
        try:
            if isinstance(node, ast.Lambda):
                scope.results.append(self.evaluate(node.body, scope))
            else:
                self.read(node.body, scope)
        finally:
            self._stack.pop()
        distinct = {(each.place, each.site, each.origins, each.guard is None): each for each in scope.stores}
        return Summary(list(distinct.values()), either(scope.results), scope.has_effects)

    def define(self, node: Any, scope: CodeBody, cls: type | None = None) -> None:
        if scope.by_user:
            key = node if isinstance(node, ast.Lambda) else (scope.file, syntax.first_line(node))
            self.definitions.setdefault(key, Definition(node, scope, cls))

    # Statements

    def read(self, statements: Sequence[ast.stmt], scope: CodeBody) -> None:
        # After `if test: return`, the rest of the block runs only under the opposite test.
        with contextlib.ExitStack() as rest:
            for statement in statements:
                if not isinstance(statement, ast.If):
                    self._statement(statement, scope)
                    continue
                tested = self._test(statement.test, scope)
                for branch in (statement.body, statement.orelse):
                    with self._under(tested, scope):
                        self.read(branch, scope)
                if isinstance(statement.body[-1], ast.Return | ast.Continue):
                    rest.enter_context(self._under(tested, scope))

    def _test(self, node: ast.expr, scope: CodeBody) -> Origins:
        """What a test depends on. One of a container as a whole, as in `if not TABLE:`, depends on all its items."""
        match node:
            case ast.UnaryOp():
                return self._test(node.operand, scope)
            case ast.BoolOp():
                return frozenset().union(*(self._test(each, scope) for each in node.values))
            case ast.Compare(left=ast.Call(func=ast.Name(id="len"), args=[inner])):
                return self._test(inner, scope)
        value = self.evaluate(node, scope)
        return value.origins | {
            StoreTarget(id(each), ANY) for each in value.objects if walk.is_a(each, dict | list | set)
        }

    @contextlib.contextmanager
    def _under(self, tested: Origins, scope: CodeBody) -> Iterator[None]:
        start = len(scope.stores)
        conditions = scope.conditions
        had_effects = scope.has_effects
        scope.conditions |= _dependence(tested) if scope.owner is not None else frozenset()
        scope.has_effects = False
        yield
        self.guard(scope, start, tested, scope.has_effects)
        scope.conditions = conditions
        scope.has_effects |= had_effects

    def guard(self, scope: CodeBody, start: int, tested: Origins, has_effects: bool) -> None:
        # Nothing will run a top level again, nor the function that is making the workers.
        if start == len(scope.stores) or scope.function is None or scope.function in self._running:
            return
        places = frozenset(each for each in tested if type(each) is StoreTarget)
        compares_argument = any(type(each) is Parameter for each in tested)

        def sets_what_is_tested(store: Store) -> bool:
            if not is_among(store.place, places):
                return False
            if Origin.MADE in store.origins:
                return True
            # A flag stands for the work beside it. `if level != LEVEL: LEVEL = level` is a setter, and no flag.
            is_setter = compares_argument and any(type(each) is Parameter for each in store.origins)
            return not is_setter and (has_effects or any(Origin.MADE in each.origins for each in within))

        within = scope.stores[start:]
        if any(map(sets_what_is_tested, within)):
            guard = Guard(scope.function, places, has_effects)
            scope.stores[start:] = (each if each.guard else dataclasses.replace(each, guard=guard) for each in within)

    def _statement(self, node: Any, scope: CodeBody) -> None:
        match node:
            case ast.Expr(value=ast.Call() as call):
                self.call(call, scope, for_effect=True)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                self._assignment(node, scope)
            case ast.AugAssign():
                before = self.evaluate(node.target, scope)
                value = Value((), before.origins | self.evaluate(node.value, scope).origins)
                self.assign(node.target, value, scope)
                for holder in before.objects:  # a list or an array changes in place
                    scope.store(holder, MISSING, value.origins, node)
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, UNKNOWN, scope)
            case ast.Return(value=ast.expr() as result):
                scope.results.append(self.evaluate(result, scope))
            case ast.Global():
                scope.declared_global.update(node.names)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.define(node, scope, scope.owner if walk.is_a(scope.owner, type) else None)
                self._decorate(node, scope)
            case ast.ClassDef():
                self._class(node, scope)
            case ast.For() | ast.AsyncFor():
                self.assign(node.target, self.element(self.evaluate(node.iter, scope)), scope)
                self.read([*node.body, *node.orelse], scope)
            case ast.With() | ast.AsyncWith():
                for each in node.items:
                    self.assign(each.optional_vars, self.evaluate(each.context_expr, scope), scope)
                self.read(node.body, scope)
            case ast.Try():
                start = len(scope.reads)
                self.read(node.body, scope)
                tried = frozenset(scope.reads[start:])
                for handler in node.handlers:  # `except KeyError:` tests what was tried
                    with self._under(tried, scope):
                        self.read(handler.body, scope)
                self.read([*node.orelse, *node.finalbody], scope)
            case _:
                for part in ast.iter_child_nodes(node):
                    if isinstance(part, ast.expr):
                        self.evaluate(part, scope)
                    elif isinstance(part, ast.stmt | ast.match_case | ast.ExceptHandler):
                        self.read([part], scope)  # type: ignore[list-item]

    def _assignment(self, node: Any, scope: CodeBody) -> None:
        start = len(scope.stores)
        for target in getattr(node, "targets", None) or [node.target]:
            pairs = [(target, node.value)]
            if type(target) is type(node.value) is ast.Tuple and len(target.elts) == len(node.value.elts):
                pairs = list(zip(target.elts, node.value.elts, strict=True))
            for part, expression in pairs:
                constant = expression.value if isinstance(expression, ast.Constant) else MISSING
                self.assign(part, self.evaluate(expression, scope), scope, constant)
        if isinstance(node.value, ast.BoolOp | ast.IfExp):  # `engine = engine or start()`
            test = node.value.test if isinstance(node.value, ast.IfExp) else node.value.values[0]
            self.guard(scope, start, self._test(test, scope), has_effects=False)
        for store in scope.stores[start:] if scope.owner is not None else ():
            if depends := _dependence(store.origins):
                self.dependence[store.place] = depends

    def _import(self, node: ast.Import | ast.ImportFrom, scope: CodeBody) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                names = [alias.name]
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                value = some_of([sys.modules.get(bound)])
            else:
                try:
                    name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope.home.__package__)
                except ImportError:
                    continue
                names = [name, f"{name}.{alias.name}"]
                bound = alias.name
                value = self.attribute(some_of([sys.modules.get(name)]), alias.name, scope)
            scope.bind(alias.asname or bound, value, node)
            self.imported += ((scope, name, len(scope.stores)) for name in names)
            if scope.by_user:
                self.packages.add(names[0].partition(".")[0])
                self.imported_by_user.update(names)
            if scope.owner is not None and (depends := _dependence(value.origins)):
                self.dependence[StoreTarget(id(scope.owner), alias.asname or bound)] = depends

    def _decorate(self, node: Any, scope: CodeBody) -> None:
        defined = scope.look_up(node.name)[0]
        for decorator in node.decorator_list:
            for each in self.evaluate(decorator, scope).objects:
                self.follow(each, [defined], {}, scope)
            if isinstance(decorator, ast.Call):
                self._read_inner_functions(self.evaluate(decorator.func, scope), scope)

    def _read_inner_functions(self, maker: Value, scope: CodeBody) -> None:
        """`@register("name")` does its work in a function that `register` defines and returns."""
        for each in map(lookup.as_method, maker.objects):
            function = each.function if type(each) is Method else each
            node = self.definition(function, scope) if type(function) is FunctionType else None
            if node is None or isinstance(node, ast.Lambda):
                continue
            closure = {}
            if type(each) is Method and node.args.args:
                closure[node.args.args[0].arg] = Value((each.receiver,))
            file = function.__code__.co_filename
            for inner in node.body:
                if isinstance(inner, ast.FunctionDef):
                    within = CodeBody(_home_of(function), file, not is_installed(file), depth=scope.depth + 1)
                    stores = self.read_function(inner, within, {}, closure).stores
                    scope.stores += (dataclasses.replace(store, through=(function.__name__,)) for store in stores)

    def _class(self, node: ast.ClassDef, scope: CodeBody) -> None:
        classes = [each for each in scope.look_up(node.name)[0].objects if walk.is_a(each, type)]
        # A class that is local to a function is gone, or not yet made. Its bases show as much.
        bases = either(self.evaluate(each, scope) for each in node.bases).objects
        cls = next((each for each in (*classes, *bases) if walk.is_a(each, type)), None)
        body = CodeBody(scope.home, scope.file, scope.by_user, classes[0] if classes else None, depth=scope.depth)
        body.names.update(scope.names if scope.owner is None else ())
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                self.define(statement, body, cls or object)
        self.read(node.body, body)
        scope.stores += body.stores
        if cls is not None:  # these are how a class comes into a registry
            hooks = [vars(base).get("__init_subclass__") for base in cls.__mro__]
            hooks = [each.__func__ for each in hooks if type(each) is classmethod]
            for hook in (*hooks, lookup.attribute(type(cls), "__new__"), lookup.attribute(type(cls), "__init__")):
                if type(hook) is FunctionType:
                    self.follow(hook, [Value((cls,))], {}, scope)
        self._decorate(node, scope)


def is_among(place: StoreTarget, tested: frozenset[StoreTarget]) -> bool:
    if place.name is ANY:
        return any(each.holder == place.holder for each in tested)
    return place in tested or StoreTarget(place.holder, ANY) in tested


def _has_live_data(value: Value) -> bool:
    """Whether a value may be an object that the program really has, and that could be written to."""
    for each in value.objects:
        if type(each) is Display:
            if _has_live_data(Value(each.elements)):
                return True
        elif type(each) not in ATOMS and type(each) not in (Instance, FunctionType):
            return True
    return False


def _dependence(origins: Origins) -> Origins:
    return frozenset(each for each in origins if each is Origin.PROCESS or type(each) is Variable)


def _home_of(function: FunctionType) -> ModuleType:
    module = sys.modules.get(str(function.__globals__.get("__name__")))
    if module is None or walk.namespace(module) is not function.__globals__:  # it was loaded by path, or by `exec`
        module = ModuleType("")
        vars(module).update(function.__globals__)
    return module
