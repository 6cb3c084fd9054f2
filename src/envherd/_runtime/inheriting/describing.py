"""In the caller: makes the node of one value, with the pickles that rebuild it."""

from __future__ import annotations

import functools
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from envherd._program import description, walk
from envherd._program.evidence.verdicts import Evidence, is_users_code
from envherd._program.rules import ObjectKey, Rule
from envherd._runtime import system
from envherd._runtime.inheriting.places import LEAST_ADDRESS
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import InheritOnly, Sharing, TooLarge
from envherd._runtime.worker.inherit import nodes
from envherd._runtime.worker.inherit.nodes import Node, Payload
from envherd._runtime.worker.randomness.seeding import seed_sequence

_MAX_DEPTH = 8
_MAX_NODES = 5000
# What the workers' code does not name travels only up to a size: more if the program has had a hand in it.
_MAX_SIZE = 1 << 18
_MAX_SIZE_IF_SET = 1 << 25
# Each object inside a value is pickled by itself too, in case it alone differs. That stops after so many bytes.
_MAX_INNER_BYTES = 1 << 22


class Subject(NamedTuple):
    """The attribute that is being described. `used` says that the workers' code names it."""

    label: str
    rule: Rule
    by_user: bool
    used: bool

    @property
    def max_size(self) -> int | None:
        if not self.rule.carry:
            return _MAX_SIZE
        if self.used or (self.rule.chosen and not self.by_user):
            return None
        return _MAX_SIZE_IF_SET if self.rule.named else _MAX_SIZE


class SettingsDescriber:
    """Describes each object once.

    Attributes:
        packed: what the nodes refer to, which must live as long as they do.
        inherit_only: the first setting that workers use and that only a snapshot can give them.
    """

    def __init__(self, local: bool) -> None:
        self._local = local
        self.packed: list[pickling.PickledCode] = []
        self.inherit_only = ""
        # Each node is kept with its object, so that the id stays that object's.
        self._seen: dict[tuple[object, ...], tuple[Any, Node]] = {}
        # The ids of the objects that are or hold a resource.
        self._resources: set[int] = set()

    def describe(self, value: Any, subject: Subject, evidence: Evidence) -> Node:
        self._subject = subject
        self._evidence = evidence
        self._whole = value
        self._nodes_left = _MAX_NODES
        self._bytes_left = _MAX_INNER_BYTES
        try:
            return self._describe(value, _MAX_DEPTH)
        except Exception:  # a proxy that will not be looked at, or something that another thread is changing
            return Node(nodes.RESOURCE, nodes.type_name(value))

    @functools.cached_property
    def _addresses(self) -> list[range]:
        return system.machine.mapped_addresses()

    def _is_address(self, value: object) -> bool:
        return type(value) is int and value >= LEAST_ADDRESS and any(value in each for each in self._addresses)

    def _describe(self, value: Any, depth: int) -> Node:
        subject = self._subject
        key = id(value), subject.max_size, subject.rule.assigned
        if key in self._seen:
            return self._seen[key][1]
        kind = nodes.kind_of(value, self._is_address)
        name = nodes.type_name(value)
        if kind == nodes.PLAIN:
            return Node(kind, value, identity=id(value) if type(value) in (dict, list, set) else 0)
        self._nodes_left -= 1
        if kind in (nodes.CONTAINER, nodes.OBJECT) and (not depth or self._nodes_left < 0):
            kind = nodes.VALUE if subject.max_size != _MAX_SIZE else nodes.RESOURCE
        self._seen[key] = value, Node(nodes.RESOURCE, name, identity=id(value))  # in case it holds itself
        signature = nodes.code_signature(value) if kind == nodes.CODE else name
        attributes = self._attributes(value, kind, depth - 1)
        node = Node(kind, signature, attributes, self._items(value, kind, depth - 1), identity=id(value))
        parts = [*(attributes or {}).values(), *(part for _, part in node.items or ())]
        if (
            kind == nodes.RESOURCE
            or description.holds_resource(value)
            or any(p.identity in self._resources for p in parts)
        ):
            self._resources.add(id(value))
        if kind != nodes.CONTAINER:
            node = self._with_payload(value, node)
        self._seen[key] = value, node
        return node

    def _attributes(self, value: Any, kind: int, depth: int) -> dict[str, Node] | None:
        written = [name for name in self._evidence.names_written(value) if type(name) is str]
        if kind == nodes.OBJECT:
            own = walk.attributes(value)
            gone = [] if isinstance(value, dict) else [name for name in written if name not in own]
            found = dict.fromkeys(gone, Node(nodes.DELETED, None))
            return found | {key: self._describe(part, depth) for key, part in own.items() if not nodes.is_ignored(part)}
        if type(value) is not FunctionType:
            return None
        # A function's own `__dict__` also has what its decorators keep there.
        names = [name for name in vars(value) if name in written or self._evidence.is_written_unseen(name)]
        names += (name for name in ("__defaults__", "__kwdefaults__") if self._subject.by_user or name in written)
        parts = {name: getattr(value, name) for name in names if name != "__wrapped__"}
        return {name: self._describe(part, depth) for name, part in parts.items() if part is not None}

    def _items(self, value: Any, kind: int, depth: int) -> list[tuple[Any, Node]] | None:
        if kind in (nodes.CONTAINER, nodes.OBJECT) and isinstance(value, dict):
            pairs = walk.items(value)
        elif kind == nodes.CONTAINER:
            pairs = list(enumerate(value))
        elif type(value) is FunctionType and isinstance(table := vars(value).get("registry"), MappingProxyType):
            pairs = [pair for pair in table.items() if any(map(is_users_code, pair))]  # of `singledispatch`
        else:
            return None
        return [(self._key(key), self._describe(part, depth)) for key, part in pairs]

    def _key(self, key: Any) -> Any:
        return key if walk.is_plain(key) else self._with_payload(key, Node(nodes.VALUE, ObjectKey(id(key))))

    def _with_payload(self, value: Any, node: Node) -> Node:
        subject = self._subject
        if nodes.is_ignored(value) or type(value) is int:
            return node
        if node.kind == nodes.GENERATOR and not self._is_seeded(value):
            return node
        # A copy of what holds a resource is sent only if the script put it there. Trying shows what is shared.
        holds_resource = id(value) in self._resources
        if holds_resource and not (subject.rule.assigned or subject.used):
            return node
        if node.kind == nodes.OBJECT and value is not self._whole and self._bytes_left < 0:
            return node
        rules = Sharing(self._local, max_size=subject.max_size)
        wraps = type(value) is FunctionType and value.__code__.co_name != value.__name__ and subject.rule.chosen
        packed = pickling.pack(value, subject.label, rules, by_value=value if wraps else None)
        if node.kind == nodes.OBJECT:
            self._bytes_left -= len(packed.data) or _MAX_SIZE
        if packed.problem is None and not rules.connected:
            if holds_resource and not subject.rule.assigned:
                return node
            if rules.stored:
                self.packed.append(packed)
            return node._replace(payload=Payload.of(packed))
        if isinstance(packed.problem, TooLarge):
            return node
        shared = rules.connected or isinstance(packed.problem, InheritOnly)
        if subject.used and (shared or subject.rule.assigned):
            self.inherit_only = self.inherit_only or subject.label
        return node

    def _is_seeded(self, generator: Any) -> bool:
        """An unseeded generator must differ between workers. System entropy has 128 bits, and a seed far fewer."""
        is_chosen = self._subject.rule.chosen
        sequence = seed_sequence(getattr(generator, "bit_generator", None))
        if not isinstance(sequence, np.random.SeedSequence):
            return is_chosen
        return not isinstance(sequence.entropy, int) or sequence.entropy < 1 << (64 if is_chosen else 20)
