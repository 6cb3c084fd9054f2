"""What becomes of a value that the codec does not take. These run only after it has refused a message."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping
from typing import Any, Callable

from envherd._external.far.codec import MAPPINGS, MAX_DEPTH, SEQUENCES, Encoder, Unsendable, np

# Takes a value, its name and why it is refused. Returns what is sent in its place, or raises.
Substitute = Callable[[Any, str, str], Any]
_ADVICE = (
    "Only None, numbers, text, bytes, NumPy's arrays, spaces and containers of these can go from one Python to another."
)


def _refuse(value: Any, name: str, why: str) -> Any:
    raise TypeError(f"{name} {why}. {_ADVICE}")


def _note(value: Any, name: str, why: str) -> str:
    return f"<not sent: it {why}>"


def _plain_form(value: Any) -> Any:
    """The built-in value or the array that it declares itself to be, as an IntEnum or `gym`'s LazyFrames does."""
    if isinstance(value, Mapping):
        return dict(value)
    for base, convert in (int, int.__int__), (float, float.__float__), (str, str.__str__), (tuple, tuple), (list, list):
        if isinstance(value, base):
            return convert(value)  # type: ignore[arg-type, operator, unused-ignore]
    if np is not None and hasattr(type(value), "__array__") and not hasattr(type(value), "mask"):
        with contextlib.suppress(Exception):  # a tensor on a GPU
            return np.asarray(value)
    return value


def _replaced(value: Any, name: str, substitute: Substitute, loosely: bool, within: tuple[int, ...] = ()) -> Any:
    """`within` are the ids of the containers around it."""
    try:
        # As deep as it will lie in its message.
        Encoder().encode(_nested(value, len(within) + 3))
        return value
    except Unsendable as error:
        why = str(error)
    if id(value) in within or len(within) >= MAX_DEPTH - 4:
        return substitute(value, name, why)
    within = (*within, id(value))
    plain = _plain_form(value) if loosely and type(value) not in (*MAPPINGS, *SEQUENCES) else value
    kind: Any = type(plain)

    def part(each: Any, label: str) -> Any:
        return _replaced(each, label, substitute, loosely, within)

    if kind in MAPPINGS:
        return kind((part(key, f"a key of {name}"), part(each, f"{name}[{key!r:.60}]")) for key, each in plain.items())
    if kind in SEQUENCES or kind is collections.deque:
        return kind(part(each, f"{name}[{place}]") for place, each in enumerate(plain))
    return substitute(value, name, why) if plain is value else part(plain, name)


def _nested(value: Any, depth: int) -> Any:
    return _nested([value], depth - 1) if depth else value


def check(value: Any, name: str) -> None:
    """Raises a TypeError that names the part which cannot be sent."""
    _replaced(value, name, _refuse, loosely=False)


def as_data(value: Any, name: str) -> Any:
    """For an observation, an action or a reward, of which only the content counts."""
    return _replaced(value, name, _refuse, loosely=True)


def with_notes(info: Any) -> Any:
    """For an info, which is never worth a failed step."""
    return _replaced(info, "", _note, loosely=True)
