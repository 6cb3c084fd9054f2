"""What reading code yields: values as far as they are known, and the places that the code writes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

from envherd._program.walk import ATOMS, MISSING

# A function, as its file and first line.
FunctionKey = tuple[str, int]


class StoreTarget(NamedTuple):
    """An attribute or key of the object with this id. The name is `ANY` if the code does not spell it out."""

    holder: int
    name: Any


class Origin(enum.Enum):
    MADE = "a call or a display made it"
    HANDLE = "it is a descriptor, or what a native function returned"
    PROCESS = "it depends on which process this is"
    UNASKED = "the program called a guarded function for its effect, and nothing else calls that"


@dataclasses.dataclass(frozen=True, slots=True)
class Parameter:
    """It depends on this parameter of the function being read."""

    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Given:
    """It depends on an argument that the user's code passed to this function."""

    function: FunctionKey


@dataclasses.dataclass(frozen=True, slots=True)
class Variable:
    """It depends on this environment variable."""

    name: str


Origins = frozenset[StoreTarget | Origin | Parameter | Given | Variable]


class Value(NamedTuple):
    """What an expression may stand for, and what it depends on. An atom is among `objects` only if it is certain."""

    objects: tuple[Any, ...] = ()
    origins: Origins = frozenset()

    @property
    def constant(self) -> Any:
        is_constant = len(self.objects) == 1 and type(self.objects[0]) in ATOMS
        return self.objects[0] if is_constant else MISSING


UNKNOWN = Value()
# More than this many candidates say nothing, and would only cost time.
_MAX_OBJECTS = 32


def some_of(objects: Iterable[Any], origins: Origins = frozenset()) -> Value:
    distinct = {id(each): each for each in objects if type(each) not in ATOMS and each is not MISSING}
    return Value(tuple(distinct.values())[:_MAX_OBJECTS], origins)


def either(values: Iterable[Value]) -> Value:
    objects: list[Any] = []
    origins: Origins = frozenset()
    for value in values:
        objects += value.objects
        origins |= value.origins
    return some_of(objects, origins)


@dataclasses.dataclass(eq=False)
class Instance:
    """Stands for any instance of a class."""

    cls: type


@dataclasses.dataclass(eq=False)
class Display:
    """A container that the code spells out. `keys` are a dict's, if all are constants."""

    elements: tuple[Any, ...] = ()
    keys: tuple[Any, ...] | None = None


@dataclasses.dataclass(eq=False)
class Method:
    function: Any
    receiver: Any


@dataclasses.dataclass(eq=False)
class Guard:
    """Code that runs only while something is unset, and sets it: `if not started: ...; started = True`.

    Attributes:
        has_effects: it calls something whose work cannot be seen, and so cannot be carried.
    """

    function: FunctionKey
    tested: frozenset[StoreTarget]
    has_effects: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """One write to one place.

    Attributes:
        holder: the object written to; None if the code does not show which.
        site: the file, line and column of the statement.
        module: the module of that statement, and `by_user` whether that is the user's.
        constant: what it writes, if the statement spells that out.
        through: the names of the functions whose calls lead to it.
    """

    holder: Any
    name: Any
    origins: Origins
    site: tuple[str, int, int]
    module: str
    by_user: bool
    constant: Any = MISSING
    guard: Guard | None = None
    through: tuple[str, ...] = ()

    @property
    def place(self) -> StoreTarget:
        return StoreTarget(id(self.holder), self.name)


class Occasion(NamedTuple):
    """How the program comes to a store.

    Attributes:
        root: the module whose top level leads to it; `__main__` also for a function that is running now; and
            None for a function that may never have been called.
        after: the place, in the order of the program's imports, of the last module that came before it.
    """

    store: Store
    root: str | None
    after: int = -1
