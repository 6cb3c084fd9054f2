"""Turns items and weights into bytes: a pickle, with the large arrays and tensors beside it, uncopied.

The layout is a header, the sizes of the large buffers, the pickle, then each buffer at an aligned offset.
"""

from __future__ import annotations

import copyreg
import mmap
import pickle
import struct
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from envherd._runtime.ipc.channel import Buffer, Payload
from envherd._runtime.serialization import classes, instances, pickling
from envherd._runtime.serialization.unpicklable import find_unpicklable

_HEADER = struct.Struct("<qqq")  # the weights' version, the pickle's size, the count of buffers
_LARGE = 1 << 15
_ALIGNMENT = 64
_PLAIN_DTYPES = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIlLqQefdFD"}
_SCALARS = {np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64}
# What only the runtime's slower pickler gets right: it sends code by value where it must.
_CODE = {FunctionType, ModuleType, *cloudpickle.Pickler.dispatch_table.maps[0]}
_MAX_CLASSES = 1000


def _tensor(shape: tuple[int, ...], dtype: str, data: Any) -> Any:
    return (sys.modules.get("torch") or __import__("torch")).from_numpy(np.ndarray(shape, dtype, data))


def _finish_tensor(tensor: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    tensor = tensor.view(dtype).reshape(shape) if tensor.numel() else tensor.new_empty(shape, dtype=dtype)
    return tensor.detach().requires_grad_(requires_grad)


_BY_NAME = {id(each) for each in (np.ndarray, _tensor, _finish_tensor, pickle.loads, *_SCALARS)}


def _array_parts(array: Any, dtype: str) -> tuple[tuple[int, ...], str, Any]:
    """The arguments of `np.ndarray` that make a writable copy of `array`."""
    if array.nbytes < _LARGE:
        return array.shape, dtype, bytearray(array.data)
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = array.copy()
    return array.shape, dtype, pickle.PickleBuffer(array)


def _reduce_tensor(tensor: Any) -> Any:
    """A copy on the CPU that is part of no graph. As in torch's own pickles, a leaf goes on needing grad."""
    if tensor.__dict__:
        return _reduce_rare_tensor(tensor)
    try:
        array = tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        torch = sys.modules["torch"]
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            return _reduce_rare_tensor(tensor)
        # A dtype that NumPy lacks goes as bytes.
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        data = torch.empty(len(flat), dtype=flat.dtype).copy_(flat).view(torch.uint8)
    else:
        if not (tensor.requires_grad and tensor.is_leaf):
            return _tensor, _array_parts(array, _PLAIN_DTYPES[array.dtype])
        data = tensor.detach()
    return _finish_tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.requires_grad and tensor.is_leaf)


def _reduce_rare_tensor(tensor: Any) -> Any:
    if (tensor.is_cpu or tensor.is_meta) and tensor.is_leaf:
        return NotImplemented
    if isinstance(tensor, sys.modules["torch"].nn.Parameter):  # it pickles its data as a plain tensor
        return NotImplemented
    return (tensor.detach() if tensor.is_meta else tensor.detach().cpu()).__reduce_ex__(5)


def _set_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


def _reduce_with_grad(tensor: Any) -> Any:
    is_plain = type(tensor) is sys.modules["torch"].Tensor
    reduced = _reduce_tensor(tensor) if is_plain else _reduce_rare_tensor(tensor)
    make, arguments = tensor.__reduce_ex__(5) if reduced is NotImplemented else reduced
    return make, arguments, tensor.grad, None, None, _set_grad


class ItemEncoder(pickle.Pickler):
    """Encodes one value at a time."""

    def __init__(self, what: str, with_grads: bool = False) -> None:
        """`what` names the values in errors. `with_grads` sends each leaf tensor's `.grad` along."""
        self._chunks: list[bytes] = []
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(SimpleNamespace(write=self._chunks.append), 5, buffer_callback=self._buffers.append)
        self._what = what
        self._with_grads = with_grads
        # By id: the classes whose pickles only refer to them, and so cannot go out of date.
        self._classes: dict[int, tuple[type, Any]] = {}
        self._torch_tensor: type | None = None

    @property
    def saw_torch(self) -> bool:
        """Whether any value so far has held a tensor."""
        return self._torch_tensor is not None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is self._torch_tensor and not obj.requires_grad:
            return _reduce_tensor(obj)
        if kind is np.ndarray:
            dtype = _PLAIN_DTYPES.get(obj.dtype)
            if dtype is None or obj.dtype.metadata:
                return NotImplemented if obj.flags.writeable else obj.copy().__reduce_ex__(5)
            return np.ndarray, _array_parts(obj, dtype)
        if id(obj) in _BY_NAME:
            return NotImplemented
        if kind in _SCALARS:
            return kind, (obj.item(),)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(obj, torch.Tensor):
            self._torch_tensor = torch.Tensor
            if self._with_grads and obj.requires_grad and obj.is_leaf and obj.grad is not None:
                return _reduce_with_grad(obj)
            return _reduce_tensor(obj) if kind is torch.Tensor else _reduce_rare_tensor(obj)
        if isinstance(obj, type):
            return self._classes[id(obj)][1] if id(obj) in self._classes else self._reduce_class(obj)
        if kind in _CODE:
            return pickle.loads, (pickling.dumps(obj),)
        return NotImplemented if kind in copyreg.dispatch_table else instances.reduce_config(obj)

    def _reduce_class(self, cls: type) -> Any:
        reduced = pickle.loads, (pickling.dumps(cls, cls.__qualname__),)
        if classes.known_token(cls) is None or classes.reduce_received(cls):
            if len(self._classes) >= _MAX_CLASSES:
                self._classes.clear()
            self._classes[id(cls)] = cls, reduced
        return reduced

    def encode(self, value: object, version: int) -> list[Buffer]:
        """The bytes of `value`, in parts. They may be views of its arrays: use them before it changes."""
        chunks = self._chunks
        buffers = self._buffers
        try:
            self.dump(value)
            data = chunks[0] if len(chunks) == 1 else b"".join(chunks)
            header = _HEADER.pack(version, len(data), len(buffers))
            return _with_buffers(header, data, buffers) if buffers else [header, data]
        except MemoryError:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise pickle.PicklingError(find_unpicklable(value, self._what, cause, ItemEncoder("").dump)) from error
        finally:
            self.clear_memo()
            chunks.clear()
            buffers.clear()


def _with_buffers(header: bytes, data: bytes, buffers: list[pickle.PickleBuffer]) -> list[Buffer]:
    views = [buffer.raw() for buffer in buffers]
    parts: list[Buffer] = [header + struct.pack(f"<{len(views)}q", *map(len, views)), data]
    at = len(parts[0]) + len(data)
    for view in views:
        padding = -at % _ALIGNMENT
        parts += (bytes(padding), view) if padding else (view,)
        at += padding + len(view)
    return parts


def decode(payload: Payload | mmap.mmap, loads: Callable[..., Any] = pickle.loads) -> tuple[Any, int]:
    """The value and the version that were encoded. The value may keep `payload`, and write to it."""
    version, size, count = _HEADER.unpack_from(payload)
    view = memoryview(payload)
    if not count:
        return loads(view[_HEADER.size :]), version
    start = _HEADER.size + 8 * count
    at = start + size
    shared = isinstance(payload, mmap.mmap)  # all workers map it, so a copy would be a waste
    buffers: list[Buffer] = []
    for length in struct.unpack_from(f"<{count}q", payload, _HEADER.size):
        at += -at % _ALIGNMENT
        piece = view[at : at + length]
        # A view saves a copy, but whoever keeps it keeps the whole payload: so only for a large share of it.
        worth_a_view = shared or 4 * length >= len(view)
        buffers.append(piece if worth_a_view and not view.readonly else bytearray(piece))
        at += length
    return loads(view[start : start + size], buffers=buffers), version
