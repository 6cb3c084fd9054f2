"""What `publish` does with weights: it checks their structure, and copies them, if it can on their own device."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from envherd._actors.codec import ItemEncoder, decode
from envherd._runtime.ipc.channel import Buffer
from envherd._runtime.serialization.arrays import is_instance, is_on_device


def structure(weights: Any) -> Any:
    """A list stays a list, a tuple or a mapping becomes a dict, and anything else its shape."""
    if isinstance(weights, list):
        return [structure(part) for part in weights]
    if isinstance(weights, Mapping | tuple):
        items = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        return {key: structure(part) for key, part in items}
    return tuple(getattr(weights, "shape", ()))


def check_structure(before: Any, now: Any, path: str = "weights") -> None:
    """Raise if two results of `structure` differ, other than in the length of a list."""
    if isinstance(before, tuple | None) or isinstance(now, tuple | None):
        if before != now:
            raise ValueError(
                f"the structure of the weights has changed: {path} was {_described(before)}, and is {_described(now)}"
            )
        return
    old, new = (dict(enumerate(each)) if isinstance(each, list) else each for each in (before, now))
    are_lists = isinstance(before, list) and isinstance(now, list)
    for key in range(min(len(old), len(new))) if are_lists else {**old, **new}:
        check_structure(old.get(key), new.get(key), f"{path}[{key!r}]")


def _described(part: Any) -> str:
    if part is None:
        return "missing"
    return f"of shape {part}" if isinstance(part, tuple) else f"a collection of {len(part)}"


def _clone(array: Any) -> Any:
    """A copy on the same device, which is part of no graph. As in torch's own pickles, a leaf goes on needing grad."""
    if not is_instance(array, "torch", "Tensor"):
        return array.copy()  # JAX's cannot be changed, but a learner may donate its memory
    clone = array.detach().clone()
    if is_instance(array, "torch.nn", "Parameter"):
        return sys.modules["torch.nn"].Parameter(clone, array.requires_grad)
    return clone.requires_grad_(array.requires_grad and array.is_leaf)


def address(tensor: Any) -> int:
    """Where a tensor's data lies. It is 0 for one that has no memory of its own, such as a sparse one."""
    with contextlib.suppress(RuntimeError):
        return int(tensor.data_ptr())
    return 0


@dataclasses.dataclass
class Encoded:
    """Some weights. Until `copy`, they share memory with the user's.

    Attributes:
        parts: their bytes, as `ItemEncoder` gives them.
        on_device: the arrays that were left out of those, by the ids under which the bytes refer to them.
        addresses: those of the user's tensors.
    """

    parts: Sequence[Buffer]
    on_device: dict[int, Any]
    addresses: set[int]

    def copy(self) -> Encoded:
        return Encoded([b"".join(self.parts)], {key: _clone(array) for key, array in self.on_device.items()}, set())

    def decode(self, shared: bool) -> Any:
        """New weights, from what `copy` returned.

        A device has little memory, so its arrays are copied again only if they are `shared` by several groups.
        """
        arrays = {key: _clone(array) for key, array in self.on_device.items()} if shared else self.on_device

        def loads(data: Any, buffers: Any = None) -> Any:
            return _Unpickler(data, buffers, arrays).load()

        return decode(bytes(self.parts[0]), loads)[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, buffers: Any, arrays: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._arrays = arrays

    def persistent_load(self, key: int) -> Any:
        return self._arrays[key]


class WeightsEncoder(ItemEncoder):
    def __init__(self, for_caller: bool) -> None:
        super().__init__("the weights")
        self._for_caller = for_caller
        self._on_device: dict[int, Any] = {}
        self._addresses: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        if not self._for_caller:
            return None
        if is_instance(value, "torch", "Tensor"):
            self._addresses.add(address(value))
        if is_on_device(value) or is_instance(value, "jax", "Array"):
            self._on_device[id(value)] = value
            return id(value)
        return None

    def encoded(self, weights: Any) -> Encoded:
        try:
            return Encoded(self.encode(weights, 0), self._on_device, self._addresses - {0})
        finally:
            self._on_device = {}
            self._addresses = set()
