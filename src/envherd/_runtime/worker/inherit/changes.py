"""In a worker: finds where a freshly imported module differs from the caller's, and makes it the same."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import pickle
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import LARGE, Sharing
from envherd._runtime.worker.inherit import accessors, nodes
from envherd._runtime.worker.inherit.nodes import MISSING, Node

_NOT_IN_VARS = ("__defaults__", "__kwdefaults__", "__bases__")
# By their ids in the caller: the objects here that stand for them.
_counterparts: dict[int, Any] = {}
# The other way round, by their ids here.
_owners: dict[int, int] = {}


@dataclasses.dataclass(eq=False)
class Change:
    """One difference.

    Attributes:
        path: how the user would write it.
        names: the attributes and keys on that path.
        node: the caller's value; None if the caller has removed it.
        container: the dict, list or set that it adds to, if it does. An import may add the same again.
    """

    path: str
    names: tuple[Any, ...]
    fresh: Any
    node: Node | None
    assign: Callable[[Any], object]
    container: Any = None
    key: Any = MISSING

    def payloads(self) -> list[nodes.Payload | None]:
        """All that rebuilding the value loads. None stands for a part that cannot be rebuilt."""
        return [*_payloads(self.node), *_payloads(self.key if isinstance(self.key, Node) else None)]

    def apply(self) -> None:
        self.key = build(self.key) if isinstance(self.key, Node) else self.key
        self.assign(MISSING if self.node is None else build(self.node))

    def describe(self) -> str:
        theirs = "not set" if self.node is None else nodes.sketch(self.node)
        return f"{self.path} is {theirs} in your program, but {reprlib.repr(self.fresh)} in its workers"

    def withdraw(self) -> Callable[[], object]:
        """Take the addition out again. Returns what puts it back, beside whatever has been added meanwhile."""
        container, key = self.container, self.key
        if isinstance(container, dict):
            value = container.pop(key, MISSING)
            return lambda: value is MISSING or container.setdefault(key, value)
        held = list(container)
        _refill(container, self.fresh)
        return lambda: _refill(container, held + [part for part in container if not _among(part, held, self.fresh)])


def _among(part: Any, *others: Any) -> bool:
    return any(part is other or nodes.equal(part, other) for each in others for other in each)


def _refill(container: Any, parts: Any) -> None:
    parts = list(parts)
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(parts)


def _payloads(node: Node | None) -> Iterator[nodes.Payload | None]:
    if node is not None and node.kind != nodes.PLAIN and node.identity not in _counterparts:
        if node.kind != nodes.CONTAINER:
            yield node.payload
        for key, part in node.items or () if node.kind == nodes.CONTAINER else ():
            yield from (*_payloads(key if isinstance(key, Node) else None), *_payloads(part))


def build(node: Node) -> Any:
    """The caller's value, in this process."""
    if node.identity in _counterparts:
        return _counterparts[node.identity]
    if node.kind == nodes.PLAIN:
        value = node.signature
    elif node.kind == nodes.CONTAINER:
        pairs = [(build(key) if isinstance(key, Node) else key, build(part)) for key, part in node.items or ()]
        kind = nodes.CONTAINERS[node.signature.partition(".")[2]]
        value = dict(pairs) if kind is dict else kind(part for _, part in pairs)
    else:
        assert node.payload is not None
        value = pickle.loads(node.payload.data)
    return _counterparts.setdefault(node.identity, value) if node.identity else value


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(holder, type) else object  # so that a frozen holder takes it too
    if value is MISSING:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def _dict_type(holder: Any) -> Any:
    return next(kind for kind in type(holder).__mro__ if kind.__module__ in ("builtins", "collections"))


def _set_item(holder: Any, change: Change, value: Any) -> None:
    base = _dict_type(holder)
    if value is MISSING:
        base.pop(holder, change.key, None)
    else:
        base.__setitem__(holder, change.key, value)


def in_attributes(holder: Any, theirs: dict[str, Node], path: str, names: tuple[Any, ...] = ()) -> Iterator[Change]:
    """The differences in the attributes of a module, class, function or object."""
    ours = vars(holder) if isinstance(holder, type) else nodes.own_attributes(holder) or {}
    for name, node in theirs.items():
        if (accessor := name.removesuffix(accessors.SUFFIX)) != name:
            yield from _behind(ours.get(accessor), node, f"{path}.{name}", (*names, accessor))
            continue
        fresh = getattr(holder, name) if name in _NOT_IN_VARS else ours.get(name, MISSING)
        change = Change(f"{path}.{name}", (*names, name), fresh, node, functools.partial(_set_attribute, holder, name))
        if node.kind != nodes.DELETED:
            yield from _compare(change)
        elif fresh is not MISSING:
            yield dataclasses.replace(change, node=None)


def _behind(accessor: Any, node: Node, path: str, names: tuple[Any, ...]) -> Iterator[Change]:
    try:
        fresh, assign = accessors.locate(accessor)
    except Exception:  # the getter cannot run yet, or only the caller has it
        yield Change(path, names, None, node._replace(kind=nodes.RESOURCE, payload=None, identity=0), print)
    else:
        yield from _compare(Change(path, names, fresh, node, assign))


def _reorder(holder: Any, keys: list[Any]) -> None:
    base = _dict_type(holder)
    for key in keys:
        if dict.__contains__(holder, key):
            base.__setitem__(holder, key, base.pop(holder, key))


def _in_dict(change: Change, items: list[tuple[Any, Node]]) -> Iterator[Change]:
    ours = change.fresh
    by_pickle = {_pickled(key): key for key in ours if not nodes.is_plain(key)}
    unseen = dict.fromkeys(key for key in ours if nodes.is_plain(key))

    def entry(key: Any, fresh: Any, node: Node | None) -> Change:
        found = Change(
            f"{change.path}[{'...' if isinstance(key, Node) else repr(key)}]",
            (*change.names, key),
            fresh,
            node,
            print,
            key=key,
        )
        found.assign, found.container = functools.partial(_set_item, ours, found), ours if fresh is MISSING else None
        return found

    for key, node in items:
        if isinstance(key, Node):
            key = by_pickle.get(key.payload and key.payload.data, key)
        fresh = MISSING if isinstance(key, Node) else dict.get(ours, key, MISSING)
        if fresh is not MISSING:
            unseen.pop(key, None)
        yield from _compare(entry(key, fresh, node))
    yield from (entry(key, ours[key], None) for key in unseen)
    keys = [key for key, _ in items if not isinstance(key, Node)]
    kept = [key for key in ours if nodes.is_plain(key) and key not in unseen]
    if len(keys) == len(items) and keys[: len(kept)] != kept:  # new keys go to the end by themselves
        order = Node(nodes.PLAIN, keys)
        yield Change(f"list({change.path})", change.names, kept, order, functools.partial(_reorder, ours))


def _pickled(value: Any) -> bytes | None:
    packed = pickling.pack(value, "", Sharing(local=False))
    return None if packed.problem else packed.data


def _compare(change: Change) -> Iterator[Change]:
    """`change` itself if the value must be replaced; otherwise the changes within it."""
    fresh, node = change.fresh, change.node
    assert node is not None
    if node.kind == nodes.CODE:
        if nodes.kind_of(fresh) != nodes.CODE or nodes.code_signature(fresh) != node.signature:
            yield change
            return
        if node.identity:
            _counterparts.setdefault(node.identity, fresh)
        yield from in_attributes(fresh, node.attributes or {}, change.path, change.names)
        for key, part in node.items or ():
            added = Change(f"{change.path}.registry", change.names, MISSING, part, print, key=key)
            added.assign = lambda function, added=added: fresh.register(added.key, function)  # type: ignore[misc]
            yield added
        return
    if (nodes.type_name(node.signature) if node.kind == nodes.PLAIN else node.signature) != nodes.type_name(fresh):
        yield change
        return
    if node.identity and type(fresh) is not tuple and node.kind not in (nodes.VALUE, nodes.GENERATOR):
        known = _counterparts.get(node.identity, MISSING)
        if known is fresh:  # it has been compared under another name
            return
        if known is not MISSING or _owners.setdefault(id(fresh), node.identity) != node.identity:
            yield change  # the caller has bound one of two names for it to something else
            return
        _counterparts[node.identity] = fresh
    if node.kind == nodes.PLAIN and type(fresh) is dict:
        yield from _in_dict(change, [(key, Node(nodes.PLAIN, value)) for key, value in node.signature.items()])
    elif node.kind == nodes.OBJECT or (node.kind == nodes.CONTAINER and type(fresh) is dict):
        yield from _in_dict(change, node.items) if node.items is not None else ()
        yield from in_attributes(fresh, node.attributes or {}, change.path, change.names)
    elif node.kind == nodes.CONTAINER and type(fresh) in (list, tuple) and len(fresh) == len(node.items or ()):
        for place, part in node.items or ():
            assign = functools.partial(operator.setitem, fresh, place)
            within = list(_compare(Change(f"{change.path}[{place}]", change.names, fresh[place], part, assign)))
            if type(fresh) is tuple and any(each.assign is assign for each in within):
                yield change
                return
            yield from within
    elif not _is_same(fresh, node):
        yield _in_place(change)


def _is_same(fresh: Any, node: Node) -> bool:
    if node.kind == nodes.PLAIN:
        return nodes.equal(fresh, node.signature)
    if node.kind == nodes.CONTAINER:
        signatures = {repr(part.signature) for _, part in node.items or ()}
        ours = {
            repr(nodes.code_signature(part) or (part if nodes.is_plain(part) else nodes.type_name(part)))
            for part in fresh
        }
        return len(fresh) == len(node.items or ()) and signatures == ours
    if node.payload is None:  # a lock or a handle, of which this process has its own
        return True
    large = hasattr(type(fresh), "nbytes") and fresh.nbytes >= LARGE
    return not large and _pickled(fresh) == node.payload.data


def _in_place(change: Change) -> Change:
    """Other modules may hold the same object, so it is changed where that can be done, and not replaced."""
    fresh, node, replace = change.fresh, change.node, change.assign
    assert node is not None
    change.node = node._replace(identity=0)
    if type(fresh) in (list, set) and node.kind != nodes.VALUE:
        change.fresh, change.container, change.assign = copy.copy(fresh), fresh, functools.partial(_refill, fresh)
    elif node.kind == nodes.VALUE:

        def assign(value: Any) -> None:
            if nodes.equal(fresh, value) and not _is_config(value):
                return
            if _is_config(value) and _owners.setdefault(id(fresh), node.identity) == node.identity:
                object.__getattribute__(fresh, "__dict__").update(object.__getattribute__(value, "__dict__"))
                value = fresh
            replace(_counterparts.setdefault(node.identity, value))

        change.assign = assign
    return change


def _is_config(value: Any) -> bool:
    return nodes.type_name(value).startswith(("omegaconf.", "ml_collections.", "pydantic", "yacs."))
