"""Reads the whole program: its script or notebook, the user's modules, and the functions that are running."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from envherd._program import program_thread, walk
from envherd._program.code import nested
from envherd._program.evidence import findings, syntax
from envherd._program.evidence.findings import ModuleFindings
from envherd._program.evidence.outline import outline, root_of
from envherd._program.evidence.reader import Definition, Reader
from envherd._program.evidence.scope import CodeBody
from envherd._program.evidence.stores import Instance, Occasion, Value
from envherd._program.installed import is_installed, launchers
from envherd._program.modules import attribute, is_users
from envherd._program.reach import Reach, functions_in
from envherd._program.traits import is_opaque

SCRIPT = "__main__"


class ProgramWrites:
    """All that the program's code may have written.

    Attributes:
        by_holder: by an object's id, and then by name, the occasions on which that place is written.
        by_name: the same for attributes of objects that the code does not show.
        packages, imported_by_user: see `CallReader` and `Reader`.
    """

    def __init__(self, reach: Reach, modules: dict[str, ModuleType], order: dict[str, int]) -> None:
        """`order` has each module's place in the order in which the imports ended."""
        self._modules = modules
        self._order = order
        self.by_holder: dict[int, dict[Any, list[Occasion]]] = {}
        self.by_name: dict[str, list[Occasion]] = collections.defaultdict(list)
        self.packages: set[str] = set()
        self.imported_by_user: set[str] = set()
        self._read_modules: set[str] = set()
        self._read_functions: set[FunctionType] = set()
        self._stored: dict[str, set[str]] = {}
        self._last_import = -1
        whole_stack = program_thread.running_code()
        stack = _programs_part(whole_stack, modules)
        self._running = {(code.co_filename, code.co_firstlineno) for code in stack if code.co_name != "<module>"}
        self.reader = Reader(reach, self._running, launchers(whole_stack))
        # What is found in these depends on this group of workers, and so is not kept for the next.
        self._files_in_use = {file for file, _ in (*self._running, *reach.lines)}
        for name, module in modules.items():
            if is_users(module):
                self.read_module(name)
        with self._gathering():
            self._read_script(stack)

    def read_module(self, name: str) -> None:
        """Its top level, and its functions if it is the user's."""
        module = self._modules[name]
        file = str(attribute(module, "__file__"))
        if name in self._read_modules or not file.endswith(".py"):
            return
        self._read_modules.add(name)

        def read() -> None:
            if source := self.reader.source(file):
                self._read_body(source.body, module, file, name)

        self._read_or_recall(name, module, read)

    def _read_or_recall(self, key: object, module: ModuleType, read: Callable[[], None]) -> None:
        is_in_use = attribute(module, "__file__") in self._files_in_use
        fingerprint = findings.fingerprint(module, self._order[module.__name__])
        if not is_in_use and (found := findings.recall(key, fingerprint, self._running)):
            self._take(found)
            return
        with self._gathering() as found:
            read()
        if not is_in_use:
            findings.keep(key, fingerprint, found)

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[ModuleFindings]:
        """Gathers what the block reads, and what the functions that it comes past may do."""
        reader = self.reader
        found = self._found = ModuleFindings()
        reader.packages = found.packages
        reader.imported_by_user = found.imported_by_user
        reader.definitions.clear()
        known = len(reader.dependence)
        yield found
        self._read_definitions()
        found.dependence.update(itertools.islice(reader.dependence.items(), known, None))
        self._take(found)

    def _take(self, found: ModuleFindings) -> None:
        self.packages |= found.packages
        self.imported_by_user |= found.imported_by_user
        self.reader.dependence.update(found.dependence)
        for occasion in found.occasions:
            store = occasion.store
            if store.holder is None:
                self.by_name[store.name].append(occasion)
            else:
                self.by_holder.setdefault(id(store.holder), {}).setdefault(store.name, []).append(occasion)

    def _read_script(self, stack: list[CodeType]) -> None:
        main = sys.modules.get(SCRIPT)
        if main is None:
            return
        for text in _typed_texts(main):
            if source := syntax.of_text(text):
                self._read_body(source.body, main, f"<text {hash(text)}>", SCRIPT)
        top_levels = {code.co_filename: code for code in reversed(stack) if code.co_name == "<module>"}
        if is_users(main) and isinstance(file := attribute(main, "__file__"), str):
            top_levels.setdefault(file, compile("", file, "exec"))
        homes = {attribute(each, "__file__"): each for each in self._modules.values()}
        for file, code in top_levels.items():
            source = self.reader.source(file)
            self._read_body(source.body if source else syntax.of_bytecode(code), homes.get(file, main), file, SCRIPT)
        # The functions that no top level above defines: those of earlier cells, and those without a source.
        own = (each.__code__ for each, _ in functions_in(main) if not is_installed(each.__code__.co_filename))
        for code in [*own, *stack]:
            if code.co_name == "<module>":
                continue
            home = homes.get(code.co_filename, main)
            if self.reader.source(code.co_filename) is None:
                self._read_body(syntax.of_bytecode(code), home, code.co_filename, SCRIPT)
            elif node := self.reader.syntax_of(code):
                self.reader.define(node, CodeBody(home, code.co_filename, by_user=True))

    def _read_body(self, body: Sequence[ast.stmt], module: ModuleType, file: str, root: str) -> None:
        scope = CodeBody(module, file, by_user=root == SCRIPT or not is_installed(file), owner=module)
        self.reader.imported.clear()
        for statement in _without_main_guard(body, root):
            with contextlib.suppress(RuntimeError):  # too deep, or another thread is changing a dict
                self.reader.read([statement], scope)
        last = self._note(scope, root, self._last_import if root == SCRIPT else -1)
        if root == SCRIPT:
            self._last_import = last

    def _note(self, scope: CodeBody, root: str | None, after: int) -> int:
        """Keep a scope's stores. Returns the place of the last module that it imports."""
        imports = collections.deque(each for each in self.reader.imported if each[0] is scope)
        for count, store in enumerate(scope.stores):
            while imports and imports[0][2] <= count:
                after = max(after, self._order.get(imports.popleft()[1], -1))
            self._found.occasions.append(Occasion(store, root, after if root else -1))
        return max([after, *(self._order.get(name, -1) for _, name, _ in imports)])

    def _read_definitions(self) -> None:
        """Any of the user's functions may have been called, by a framework or in a way that cannot be followed."""
        done: set[object] = set()
        while waiting := [key for key in self.reader.definitions if key not in done]:
            done.update(waiting)
            for key in waiting:
                definition = self.reader.definitions[key]
                if key in self._running:
                    self._read_definition(definition, SCRIPT)
                else:
                    self._read_if_telling(definition)

    def _read_if_telling(self, definition: Definition) -> None:
        """Most functions neither write nor guard anything that outlasts them. Of those, only the commands are read."""
        node = definition.node
        outer = definition.outer
        found = outline(node)
        space = vars(outer.home)
        is_workers = (outer.file, syntax.first_line(node)) in self.reader.reach.lines
        writes = any(name in space or (outer.owner is None and name in outer.names) for name in found.written)
        may_write_its_class = definition.cls is not None and outer.owner is not None and found.written
        may_write_an_import = found.imports and (found.written or found.stored or found.commands)
        guards = not found.tested.isdisjoint(self._stored_in(outer.file))
        if is_workers or writes or guards or may_write_its_class or may_write_an_import:
            self._read_definition(definition, None)
            return
        scope = CodeBody(outer.home, outer.file, outer.by_user)
        for call in found.commands:
            if any(root_of(each) in space for each in (call, *call.args[:1])):
                with contextlib.suppress(RuntimeError):
                    self.reader.call(call, scope, for_effect=True)
        self._note(scope, None, -1)
        for inner in found.inner:
            self.reader.define(inner, scope)

    def _stored_in(self, file: str) -> set[str]:
        """The globals and attributes that the functions of a file assign."""
        if file not in self._stored:
            source = self.reader.source(file)
            functions = source.functions.values() if source else ()
            self._stored[file] = {name for each in functions for name in outline(each).stored}
        return self._stored[file]

    def _read_definition(self, definition: Definition, root: str | None) -> None:
        node = definition.node
        outer = definition.outer
        cls = definition.cls
        scope = CodeBody(outer.home, outer.file, outer.by_user)
        given = {}
        decorators = {getattr(each, "id", "") for each in getattr(node, "decorator_list", ())}
        if cls is not None and node.args.args and "staticmethod" not in decorators:
            receiver: type | Instance = cls if "classmethod" in decorators else self.reader.instance(cls)
            given[node.args.args[0].arg] = Value((receiver,))
        self.reader.imported.clear()
        with contextlib.suppress(RuntimeError):
            self.reader.read_function(node, scope, given, outer.names if outer.owner is None else {})
        self._note(scope, root, self._last_import if outer.home is sys.modules.get(SCRIPT) else -1)

    def read_functions_that_use(self, name: str, modules: Sequence[ModuleType]) -> None:
        """Read installed functions that no call has led to, for their guards."""
        for module in modules:
            for function, cls in _functions_by_word(module).get(name, ()):
                if function not in self._read_functions:
                    self._read_functions.add(function)
                    read = functools.partial(self._read_installed_function, function.__code__, module, cls)
                    self._read_or_recall(function, module, read)

    def _read_installed_function(self, code: CodeType, module: ModuleType, cls: type | None) -> None:
        if node := self.reader.syntax_of(code):
            self._read_definition(Definition(node, CodeBody(module, code.co_filename, False), cls), "")

    def functions_that_use(self, names: set[str], module: ModuleType) -> set[str]:
        """The names of a module's plain functions whose code has any of these names."""
        index = _functions_by_word(module)
        return {function.__name__ for name in names for function, cls in index.get(name, ()) if cls is None}


@functools.lru_cache(maxsize=1024)
def _functions_by_word(module: ModuleType) -> dict[str, list[tuple[FunctionType, type | None]]]:
    """An installed module's functions and methods, by each name that their code has."""
    index = collections.defaultdict(list)
    for function, cls in functions_in(module):
        for word in {word for code in nested(function.__code__) for word in code.co_names}:
            index[word].append((function, cls))
    return index


def _programs_part(stack: list[CodeType], modules: dict[str, ModuleType]) -> list[CodeType]:
    """The running code that is the program: the user's, and the installed code that runs below all of that.

    The latter may be the whole program, as for a command that pip has installed.
    """
    opaque = {attribute(each, "__file__") for name, each in modules.items() if is_opaque(name)}
    below = itertools.takewhile(lambda code: is_installed(code.co_filename), stack)
    readable = [code for code in below if code.co_filename not in opaque and not code.co_filename.startswith("<")]
    return readable + [code for code in stack if not is_installed(code.co_filename)]


def _without_main_guard(body: Sequence[ast.stmt], root: str) -> list[ast.stmt]:
    """What stands under `if __name__ == "__main__":` has run in the script, and nowhere else."""
    statements: list[ast.stmt] = []
    for statement in body:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
                statements += statement.body if root == SCRIPT else statement.orelse
            case _:
                statements.append(statement)
    return statements


def _typed_texts(main: ModuleType) -> list[str]:
    """Code that has run and left no file: a notebook's cells, the argument of `python -c`, and the prompt's lines."""
    cells = walk.namespace(main).get("_ih")
    if type(cells) is list:
        return [cell for cell in cells if type(cell) is str]
    if sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv) :][:1]
    history: Any = sys.modules.get("readline") if hasattr(sys, "ps1") else None
    count = history.get_current_history_length() if history else 0
    return [str(history.get_history_item(number + 1)).strip() for number in range(count)]
