"""In the caller: describes the attributes of its modules and their classes, for workers to compare with their own."""

from __future__ import annotations

import enum
import pickle
import sys
from collections import OrderedDict
from types import BuiltinFunctionType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.importable import attribute, is_installed, is_users
from envherd._runtime.serialization.preload import home_of
from envherd._runtime.serialization.sharing import InheritOnly, Sharing, TooLarge
from envherd._runtime.worker.inherit import accessors, nodes
from envherd._runtime.worker.inherit.nodes import Node, Payload
from envherd._runtime.worker.inherit.reach import Reach, parts_of

# Never looked at: the runtime stands on these, or they describe the caller's console or tools, or have an adapter.
_SKIPPED = frozenset(
    """envherd __main__ __mp_main__ sys os posix nt importlib logging warnings threading multiprocessing signal socket
    selectors pickle cloudpickle psutil gc atexit faulthandler site sitecustomize gin absl loguru ray pytest _pytest
    pluggy xdist execnet coverage IPython ipykernel jupyter_client jedi parso traitlets zmq tornado debugpy pydevd
    spyder_kernels comm jupyter_core prompt_toolkit pip setuptools pkg_resources
    distutils _distutils_hack threadpoolctl""".split()  # noqa: SIM905
)
# Large, and full of caches and of handles to native state. Only the user's patches to them are carried, as they are
# for the standard library. `libraries` has their settings.
INFRASTRUCTURE = sys.stdlib_module_names | frozenset(
    """numpy torch torchgen functorch torchvision torchaudio triton scipy pandas pyarrow sklearn skimage matplotlib
    mpl_toolkits PIL cv2 sympy mpmath networkx jax jaxlib flax optax tensorflow keras tensorboard numba llvmlite google
    grpc h5py wandb mlflow transformers pydantic pydantic_core rich pygments typer click tqdm requests urllib3 yaml
    dateutil pytz packaging pyparsing OpenGL glfw pygame pyglet imageio moviepy hydra omegaconf antlr4 sqlalchemy
    typing_extensions six attr attrs cffi pycparser jinja2 tensordict torchrl hypothesis Box2D""".split()  # noqa: SIM905
)
_CARRIED_ELSEWHERE = {"gymnasium.envs.registration", "gymnasium.envs", "gymnasium"}
_FUNCTIONS = frozenset({FunctionType, classmethod, staticmethod, property})
_MAX_DEPTH = 8
# A value that the workers' code does not name is described only if it is small.
_MAX_SIZE, _MAX_NODES = 1 << 18, 5000
# Smaller still in an installed package, unless the program assigns it: some hold whole interpreters.
_MAX_LIBRARY_SIZE, _MAX_LIBRARY_NODES = 1 << 13, 100


def _is_users_code(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:
        file = value.__code__.co_filename
        made_by_a_library = file.startswith("<") and not is_users(sys.modules.get(value.__module__))
        return not is_installed(file) and not made_by_a_library
    if kind is classmethod or kind is staticmethod or kind is property:
        return any(type(part) is FunctionType and _is_users_code(part) for part in parts_of(value))
    return issubclass(kind, type) and is_users(sys.modules.get(home_of(value)))


class Capture:
    """Looks at every loaded module, as it is made.

    Attributes:
        modules: for each module that has any, the pickle of its attributes' nodes.
        packed: what those refer to, which must live as long as they do.
        inherit_only: the first setting that workers use and that only a snapshot can give them.
    """

    def __init__(self, reach: Reach, assigned: set[str], local: bool) -> None:
        self._reach, self._assigned, self._local = reach, assigned, local
        self._deleted = [name.removeprefix("del ") for name in assigned if name.startswith("del ")]
        self.packed: list[pickling.PickledCode] = []
        self.inherit_only = ""
        self.modules: dict[str, bytes] = {}
        self._seen: dict[tuple[int, bool], tuple[Any, Node]] = {}
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            if package in _SKIPPED or attribute(module, "__name__") != name or type(module) is not ModuleType:
                continue
            self._module, self._package, self._users = name, package, is_users(module)
            if self._users or package not in INFRASTRUCTURE:
                found = self._namespace(vars(module), name, 0)
            else:
                found = self._patches(vars(module), top=name == package and name != "builtins")
            if found:
                self.modules[name] = pickle.dumps(found, 5)

    def _patches(self, members: Any, top: bool, outer: bool = True) -> dict[str, Node]:
        """The user's functions and classes in a library, and at its top the aliases that old code needs: `np.float`."""
        found = {}
        for name, value in list(members.items()):
            kind = type(value)
            if kind not in _FUNCTIONS and not issubclass(kind, type):
                continue
            if kind is FunctionType and is_installed(value.__code__.co_filename):
                continue
            if issubclass(kind, type) and outer and home_of(value) == self._module:
                if patches := self._patches(vars(value), top=False, outer=False):
                    found[name] = Node(nodes.CODE, nodes.code_signature(value), patches)
                if value.__name__ == name:
                    continue
            if _is_users_code(value) or (top and issubclass(kind, type) and name in self._assigned):
                found[name] = self._start(value, name, self._module)
        return found

    def _namespace(self, members: Any, owner: str, depth: int) -> dict[str, Node]:
        """The attributes of a module or class, without the code that is where its file put it."""
        found = self._missing_from(members)
        for name, value in list(members.items()):
            kind = type(value)
            if not isinstance(name, str) or nodes.is_ignored(value):
                continue
            if issubclass(kind, type) and home_of(value) == self._module and value.__name__ == name:
                if depth < 3:
                    own = self._namespace(self._members(value), f"{owner}.{name}", depth + 1)
                    if "__bases__" in self._assigned:
                        own["__bases__"] = self._start(value.__bases__, "__bases__", f"{owner}.{name}")
                    found[name] = Node(nodes.CODE, nodes.code_signature(value), own)
            elif name[:2] == "__" == name[-2:] and not _is_users_code(value):
                continue
            elif not self._is_native(value, name, depth) and not (name == "registry" and owner in _CARRIED_ELSEWHERE):
                found[name] = self._start(value, name, owner)
                if self._users and self._wanted:
                    behind = accessors.read(value, self._assigned)
                    if behind is not nodes.MISSING:
                        found[name + accessors.SUFFIX] = self._start(behind, name, owner)
        return found

    def _members(self, cls: type) -> Any:
        """Of an enum, whose tables are the standard library's business, only what the program assigns."""
        if issubclass(cls, enum.Enum):
            return {name: value for name, value in vars(cls).items() if self._assigned & {name, f"del {name}"}}
        return vars(cls)

    def _missing_from(self, members: Any) -> dict[str, Node]:
        return {name: Node(nodes.DELETED, None) for name in self._deleted if name not in members}

    def _is_native(self, value: Any, name: str, depth: int) -> bool:
        kind = type(value)
        if kind is classmethod or kind is staticmethod or kind is property:
            value = next(iter(parts_of(value)))
            kind = type(value)
        if issubclass(kind, ModuleType):
            return name not in self._assigned
        if kind is FunctionType and "registry" in vars(value):
            return False
        if self._users or name in self._assigned or _is_users_code(value):
            return False
        if issubclass(kind, FunctionType | type):
            return depth > 0 or value.__name__ == name
        # A native method, or a member of a native enum.
        return kind is BuiltinFunctionType or hasattr(kind, "__get__") or (hasattr(kind, "__members__") and depth > 0)

    def _start(self, value: Any, name: str, owner: str) -> Node:
        reached = self._module in self._reach.modules or not self._users
        self._wanted = name in self._reach.names and reached
        self._own = self._users or name in self._assigned
        self._name, self._owner, self._nodes_left = (
            name,
            owner,
            _MAX_NODES if self._own or self._wanted else _MAX_LIBRARY_NODES,
        )
        try:
            return self._describe(value, _MAX_DEPTH)
        except Exception:  # a proxy that will not be looked at, or something that another thread is changing
            return Node(nodes.RESOURCE, nodes.type_name(value))

    def _describe(self, value: Any, depth: int) -> Node:
        if (id(value), self._wanted) in self._seen:
            return self._seen[id(value), self._wanted][1]
        kind, name = nodes.kind_of(value), nodes.type_name(value)
        if kind == nodes.PLAIN:
            return Node(kind, value, identity=id(value) if type(value) in (dict, list, set) else 0)
        self._nodes_left -= 1
        if kind in (nodes.CONTAINER, nodes.OBJECT) and (not depth or self._nodes_left < 0):
            kind = nodes.VALUE if self._wanted and self._own else nodes.RESOURCE
        self._seen[id(value), self._wanted] = (
            value,
            Node(nodes.RESOURCE, name, identity=id(value)),
        )  # if it holds itself
        attributes = items = None
        if kind in (nodes.CONTAINER, nodes.OBJECT):
            if isinstance(value, dict):
                pairs = list(OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value))
                items = [(self._key(key), self._describe(part, depth - 1)) for key, part in pairs]
            elif kind == nodes.CONTAINER:
                items = [(place, self._describe(part, depth - 1)) for place, part in enumerate(list(value))]
            own = nodes.own_attributes(value) or {}
            attributes = self._missing_from(own) | {
                key: self._describe(part, depth - 1) for key, part in own.items() if not nodes.is_ignored(part)
            }
        elif type(value) is FunctionType:
            defaults = {key: getattr(value, key) for key in ("__defaults__", "__kwdefaults__") if self._users}
            own = {key: part for key, part in defaults.items() if part}
            own |= {key: part for key, part in vars(value).items() if key in self._assigned and key[:2] != "__"}
            attributes = {key: self._describe(part, depth - 1) for key, part in own.items()}
            if isinstance(table := vars(value).get("registry"), MappingProxyType):  # of `singledispatch`
                added = [(cls, each) for cls, each in table.items() if _is_users_code(cls) or _is_users_code(each)]
                items = [(self._key(cls), self._describe(each, depth - 1)) for cls, each in added]
        parts = [*(attributes or {}).values(), *(part for _, part in items or ())]
        payload = None
        unseeded = kind == nodes.GENERATOR and not self._is_seeded(value)
        holds_resource = kind == nodes.RESOURCE or any(map(_holds_resource, parts))
        looked_at = self._name in self._assigned or (self._wanted and self._users)
        if kind != nodes.CONTAINER and not (unseeded or nodes.is_ignored(value) or (holds_resource and not looked_at)):
            payload = self._payload(value)
            payload = None if holds_resource and self._name not in self._assigned else payload
        signature = nodes.code_signature(value) if kind == nodes.CODE else name
        node = Node(kind, signature, attributes, items, payload, id(value))
        self._seen[id(value), self._wanted] = value, node
        return node

    def _key(self, key: Any) -> Any:
        return key if nodes.is_plain(key) else Node(nodes.VALUE, nodes.type_name(key), payload=self._payload(key))

    def _is_seeded(self, generator: Any) -> bool:
        """An unseeded generator must differ between workers. System entropy has 128 bits, and a seed far fewer."""
        sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
        if isinstance(sequence, np.random.SeedSequence):
            return (
                not isinstance(sequence.entropy, int)
                or sequence.entropy < 1 << 20
                or (sequence.entropy < 1 << 64 and self._name in self._assigned)
            )
        return self._name in self._assigned

    def _payload(self, value: Any) -> Payload | None:
        max_size = _MAX_SIZE if self._own else _MAX_LIBRARY_SIZE
        rules = Sharing(self._local, max_size=None if self._wanted and self._own else max_size)
        wraps = (
            type(value) is FunctionType and value.__code__.co_name != value.__name__ and self._name in self._assigned
        )
        packed = pickling.pack(value, self._name, rules, by_value=value if wraps else None)
        if packed.problem is None and not rules.connected:
            self.packed += [packed] * bool(rules.stored)
            return Payload(packed.data, tuple({home_of(item) for item in packed.code}))
        shared = rules.connected or isinstance(packed.problem, InheritOnly)
        assigned = self._name in self._assigned and not isinstance(packed.problem, TooLarge)
        if self._wanted and self._users and (shared or assigned):
            self.inherit_only = self.inherit_only or f"{self._owner}.{self._name}"
        return None


def _holds_resource(node: Node) -> bool:
    if node.kind == nodes.CONTAINER:
        return any(_holds_resource(part) for _, part in node.items or ())
    return node.kind == nodes.RESOURCE or (node.kind == nodes.OBJECT and node.payload is None)
