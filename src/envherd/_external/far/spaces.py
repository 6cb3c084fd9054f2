"""Spaces as plain data, so that each side has them in its own Gymnasium or `gym`."""

from __future__ import annotations

import sys
from typing import Any, Callable

from envherd._external.far.frames import Damaged

LIBRARIES = ("gymnasium", "gym")

# For each class, the arguments that make an equal one. Old releases lack some attributes.
_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda space: {"low": space.low, "high": space.high, "shape": space.shape, "dtype": space.dtype.name},
    "Discrete": lambda space: {"n": int(space.n), **_start(space), **_dtype(space)},
    "MultiDiscrete": lambda space: {"nvec": space.nvec, **_start(space), **_dtype(space)},
    "MultiBinary": lambda space: {"n": space.n},
    "Text": lambda space: {
        "max_length": space.max_length,
        "min_length": space.min_length,
        "charset": "".join(getattr(space, "character_list", None) or sorted(space.charset)),
    },
    "Tuple": lambda space: {"spaces": tuple(space.spaces)},
    "OneOf": lambda space: {"spaces": tuple(space.spaces)},
    "Dict": lambda space: {"spaces": list(space.spaces.items())},  # the keys of a dict would be sorted
    "Sequence": lambda space: {"space": space.feature_space, **({"stack": True} if getattr(space, "stack", 0) else {})},
    "Graph": lambda space: {"node_space": space.node_space, "edge_space": space.edge_space},
    "GraphInstance": lambda graph: dict(graph._asdict()),
}
# An integer Box does not show in its bounds that they were infinite.
_BOUNDED = ("bounded_below", "bounded_above")


def _start(space: Any) -> dict[str, Any]:
    start: Any = getattr(space, "start", 0)
    return {"start": start} if (start.any() if hasattr(start, "any") else start) else {}


def _dtype(space: Any) -> dict[str, Any]:
    return {} if space.dtype.name == "int64" else {"dtype": space.dtype.name}


def describe_space(value: Any) -> tuple[str, dict[str, Any], dict[str, Any]] | None:
    """Its class, its arguments and its other attributes. None for what is none of the libraries' spaces."""
    for base in type(value).__mro__:
        if base.__name__ in _ARGUMENTS and base.__module__.partition(".")[0] in LIBRARIES:
            attributes = {name: getattr(value, name) for name in _BOUNDED if hasattr(value, name)}
            return base.__name__, _ARGUMENTS[base.__name__](value), attributes
    return None


def build_space(library: Any, kind: str, arguments: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """`library` is a module `spaces`."""
    if kind not in _ARGUMENTS:
        raise ValueError(f"{kind!r:.60} is no kind of space")
    if kind == "Box" and not arguments["low"].shape == arguments["high"].shape == tuple(arguments["shape"]):
        raise ValueError("a Box's bounds do not have its shape")  # it would make them, however large
    try:
        space = getattr(library, kind)(**arguments)
    except (AttributeError, TypeError) as error:  # an old release lacks the class, or one of its arguments
        package = library.__name__.partition(".")[0]
        release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}"
        raise Damaged(f"holds a {kind} space, which {release} cannot make ({error!s:.300})") from None
    for name in _BOUNDED:
        if name in attributes:
            setattr(space, name, attributes[name])
    return space
