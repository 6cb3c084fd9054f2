"""Finds where a freshly imported module differs from the caller's, and rebuilds the caller's values."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from envherd._program import accessors, walk
from envherd._program.rules import LEAVE, Path, Rule
from envherd._program.walk import MISSING
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import LARGE, Sharing
from envherd._runtime.worker.inherit import nodes
from envherd._runtime.worker.inherit.applying.slots import AttributeSlot, Contents, Element, Hidden, Item, Order
from envherd._runtime.worker.inherit.nodes import Node

# The configs of these libraries pickle in ways of their own, and keep all their state in their `__dict__`.
_CONFIG_LIBRARIES = ("omegaconf.", "ml_collections.", "pydantic", "yacs.")


@dataclasses.dataclass(eq=False)
class Change:
    """One difference.

    Attributes:
        label: how the user would write the place.
        fresh: what the worker had there.
        node: the caller's value; None if the caller has removed it.
        key: the key of a new item, if that must be rebuilt too.
        in_doubt: the worker has a value of the same type, and the two cannot be compared.
    """

    module: str
    label: str
    path: Path
    slot: AttributeSlot
    fresh: Any
    node: Node | None
    key: Node | None = None
    in_doubt: bool = False
    rule: Rule = LEAVE

    def within(self, step: Any, label: str, slot: AttributeSlot, fresh: Any, node: Node | None) -> Change:
        return Change(self.module, self.label + label, (*self.path, step), slot, fresh, node)


class ChangeFinder:
    """Keeps what is one object in the caller one object in this process."""

    def __init__(self) -> None:
        # By their ids in the caller: the objects here that stand for them.
        self._counterparts: dict[int, Any] = {}
        # The other way round, by their ids here.
        self._owners: dict[int, int] = {}

    # Rebuilding

    def payloads(self, change: Change) -> list[nodes.Payload | None]:
        """All that rebuilding the value loads. None stands for a part that cannot be rebuilt."""
        return [*self._payloads(change.node), *self._payloads(change.key)]

    def _payloads(self, node: Node | None) -> Iterator[nodes.Payload | None]:
        if node is None or node.kind == nodes.PLAIN or node.identity in self._counterparts:
            return
        if node.kind != nodes.CONTAINER:
            yield node.payload
            return
        for key, part in node.items or ():
            yield from self._payloads(key if isinstance(key, Node) else None)
            yield from self._payloads(part)

    def build(self, node: Node) -> Any:
        """The caller's value, in this process."""
        if node.identity in self._counterparts:
            return self._counterparts[node.identity]
        if node.kind == nodes.PLAIN:
            value = node.signature
        elif node.kind == nodes.CONTAINER:
            kind = nodes.CONTAINERS[node.signature.partition(".")[2]]
            pairs = [(self._key(key), self.build(part)) for key, part in node.items or ()]
            value = dict(pairs) if kind is dict else kind(part for _, part in pairs)
        else:
            assert node.payload is not None
            value = pickling.loads_outdated(node.payload.data)
        return self._counterparts.setdefault(node.identity, value) if node.identity else value

    def _key(self, key: Any) -> Any:
        return self.build(key) if isinstance(key, Node) else key

    def still_to_make(self, change: Change) -> list[Change]:
        """A change as it stands now. An import may have added the same item meanwhile, or a part of it."""
        if change.key is not None:
            change.slot.key = self.build(change.key)
            change.key = None
        now = change.slot.get()
        if type(change.slot) is Item and change.fresh is MISSING and now is not MISSING:
            return list(self._compare(dataclasses.replace(change, fresh=now)))
        if type(change.slot) in (AttributeSlot, Item, Contents):
            change.fresh = now
        return [change]

    def make(self, change: Change) -> None:
        node = change.node
        fresh = change.fresh
        if node is None:
            change.slot.set(MISSING)
        elif (
            node.kind == nodes.VALUE and node.signature == nodes.type_name(fresh) and type(change.slot) is not Contents
        ):
            change.slot.set(self._in_place_of(fresh, node))
        else:
            change.slot.set(self.build(node))

    def _in_place_of(self, fresh: Any, node: Node) -> Any:
        """Other modules may hold the worker's object, so it stays if it is equal, or is a config."""
        if node.identity in self._counterparts:
            return self._counterparts[node.identity]
        value = self.build(node._replace(identity=0))
        if not nodes.type_name(value).startswith(_CONFIG_LIBRARIES):
            value = fresh if nodes.equal(fresh, value) else value
        elif self._owners.setdefault(id(fresh), node.identity) == node.identity:
            object.__getattribute__(fresh, "__dict__").update(object.__getattribute__(value, "__dict__"))
            value = fresh
        return self._counterparts.setdefault(node.identity, value)

    # Comparing

    def in_module(self, name: str, module: Any, theirs: dict[str, Node]) -> Iterator[Change]:
        whole = Change(name, name, (), AttributeSlot(None), module, None)
        for key, node in theirs.items():
            with contextlib.suppress(Exception):  # the caller's comparison finds what this leaves behind
                yield from self._in_attributes(whole, {key: node})

    def _in_attributes(self, whole: Change, theirs: dict[str, Node]) -> Iterator[Change]:
        """The differences in the attributes of a module, class, function or object."""
        for name, node in theirs.items():
            slot = AttributeSlot(whole.fresh, name.removesuffix(accessors.BEHIND))
            change = whole.within(slot.key, f".{name}", slot, slot.get(), node)
            if slot.key != name:
                yield from self._behind(change, node)
            elif node.kind != nodes.DELETED:
                yield from self._compare(change)
            elif change.fresh is not MISSING:
                yield dataclasses.replace(change, node=None)

    def _behind(self, accessor: Change, node: Node) -> Iterator[Change]:
        fresh, write = accessors.locate(accessor.fresh)
        yield from self._compare(accessor.within(accessors.BEHIND, "", Hidden(None, write=write), fresh, node))

    def _in_dict(self, whole: Change, items: list[tuple[Any, Node]]) -> Iterator[Change]:
        ours = whole.fresh
        by_pickle = {_pickled(key): key for key in dict.keys(ours) if not walk.is_plain(key)}
        unseen = dict.fromkeys(key for key in dict.keys(ours) if walk.is_plain(key))
        for key, node in items:
            if not isinstance(key, Node):
                unseen.pop(key, None)
                slot = Item(ours, key)
                yield from self._compare(whole.within(key, f"[{key!r}]", slot, slot.get(), node))
            elif key.payload is not None and key.payload.data in by_pickle:
                slot = Item(ours, by_pickle[key.payload.data])
                yield from self._compare(whole.within(key.signature, "[...]", slot, slot.get(), node))
            else:
                yield dataclasses.replace(whole.within(key.signature, "[...]", Item(ours), MISSING, node), key=key)
        for key in unseen:
            yield whole.within(key, f"[{key!r}]", Item(ours, key), dict.get(ours, key), None)
        keys = [key for key, _ in items if not isinstance(key, Node)]
        kept = [key for key in Order(ours).get() if walk.is_plain(key) and key not in unseen]
        if len(keys) == len(items) and keys != kept:
            yield dataclasses.replace(whole, slot=Order(ours), fresh=kept, node=Node(nodes.PLAIN, keys))

    def _in_code(self, change: Change, node: Node) -> Iterator[Change]:
        fresh = change.fresh
        if nodes.kind_of(fresh) != nodes.CODE or nodes.code_signature(fresh) != node.signature:
            yield change
            return
        if node.identity:
            self._counterparts.setdefault(node.identity, fresh)
        yield from self._in_attributes(change, node.attributes or {})
        for key, part in node.items or ():  # what `singledispatch` has registered
            slot = Hidden(fresh)
            slot.write = functools.partial(_register, slot)
            yield dataclasses.replace(change.within("registry", ".registry", slot, MISSING, part), key=key)

    def _compare(self, change: Change) -> Iterator[Change]:
        """`change` itself if the value must be replaced; otherwise the changes within it."""
        fresh = change.fresh
        node = change.node
        assert node is not None
        if node.kind == nodes.CODE:
            yield from self._in_code(change, node)
            return
        if (nodes.type_name(node.signature) if node.kind == nodes.PLAIN else node.signature) != nodes.type_name(fresh):
            yield from self._replacement(change, node)
            return
        is_fixed = type(fresh) in (tuple, frozenset)
        if node.identity and not is_fixed and node.kind not in (nodes.VALUE, nodes.GENERATOR):
            known = self._counterparts.get(node.identity, MISSING)
            if known is fresh:  # it has been compared under another name
                return
            if known is not MISSING or self._owners.setdefault(id(fresh), node.identity) != node.identity:
                yield change  # the caller has bound one of two names for it to something else
                return
            self._counterparts[node.identity] = fresh
        if node.kind == nodes.PLAIN and type(fresh) is dict:
            yield from self._in_dict(change, [(key, Node(nodes.PLAIN, part)) for key, part in node.signature.items()])
        elif node.kind == nodes.OBJECT or (node.kind == nodes.CONTAINER and type(fresh) is dict):
            if node.items is not None:
                yield from self._in_dict(change, node.items)
            yield from self._in_attributes(change, node.attributes or {})
        elif node.kind == nodes.CONTAINER and type(fresh) in (list, tuple) and len(fresh) == len(node.items or ()):
            yield from self._in_sequence(change, node)
        elif node.kind not in (nodes.PLAIN, nodes.CONTAINER) and node.payload is None:
            yield dataclasses.replace(change, in_doubt=True)
        elif _is_same(fresh, node):
            return
        elif type(fresh) in (list, set, dict):
            yield dataclasses.replace(change, slot=Contents(fresh), fresh=fresh.copy(), node=node._replace(identity=0))
        else:
            yield change

    def _replacement(self, change: Change, node: Node) -> Iterator[Change]:
        """A value of another type. A dict of which some items cannot travel still brings the others."""
        if node.kind != nodes.CONTAINER or node.signature != "builtins.dict" or None not in self.payloads(change):
            yield change
            return
        empty: dict[Any, Any] = {}
        self._counterparts[node.identity] = empty
        yield change
        yield from self._in_dict(dataclasses.replace(change, fresh=empty), node.items or [])

    def _in_sequence(self, change: Change, node: Node) -> Iterator[Change]:
        fresh = change.fresh
        for place, part in node.items or ():
            slot = Element(fresh, place)
            within = list(self._compare(change.within(place, f"[{place}]", slot, fresh[place], part)))
            if type(fresh) is tuple and any(each.slot is slot and not each.in_doubt for each in within):
                yield change
                return
            yield from within


def _register(slot: Hidden, function: Any) -> None:
    slot.holder.register(slot.key, function)


def _pickled(value: Any) -> bytes | None:
    packed = pickling.pack(value, "", Sharing(local=False))
    return None if packed.problem else packed.data


def _is_same(fresh: Any, node: Node) -> bool:
    if node.kind == nodes.PLAIN:
        return nodes.equal(fresh, node.signature)
    if node.kind == nodes.CONTAINER:
        theirs = [_member_of_node(part) for _, part in node.items or ()]
        return len(fresh) == len(theirs) and set(filter(None, theirs)) <= set(map(_member, fresh))
    assert node.payload is not None
    large = hasattr(type(fresh), "nbytes") and fresh.nbytes >= LARGE
    return not large and _pickled(fresh) == node.payload.data


def _member(value: Any) -> str:
    """What tells one member of a set from another. It equals `_member_of_node` for the same value."""
    kind = nodes.kind_of(value)
    if kind == nodes.CONTAINER:
        parts = [_member(part) for part in value]
        return repr(parts if type(value) is tuple else sorted(parts))
    if kind in (nodes.PLAIN, nodes.CODE):
        return repr(value if kind == nodes.PLAIN else nodes.code_signature(value))
    return repr(_pickled(value))


def _member_of_node(node: Node) -> str | None:
    """None if a part of it has no pickle."""
    if node.kind == nodes.CONTAINER:
        parts = [_member_of_node(part) for _, part in node.items or ()]
        known = list(filter(None, parts))
        return repr(known if node.signature == "builtins.tuple" else sorted(known)) if known == parts else None
    if node.kind in (nodes.PLAIN, nodes.CODE):
        return repr(node.signature)
    return repr(node.payload.data) if node.payload else None
