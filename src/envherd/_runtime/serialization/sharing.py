"""What code captures that must not simply be copied into its pickle.

A large array is stored once, and each load maps it copy-on-write. What the program shares between processes stays
connected where it can, and otherwise raises `InheritOnly`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import pickle
import sys
import uuid
import weakref
from collections.abc import Collection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from envherd._runtime import system
from envherd._runtime.system import limits

LARGE = 1 << 20
_OBJECT_SIZE = 32
# The modules whose objects are made to be shared between processes.
_PRIMITIVES = tuple(f"multiprocessing.{name}" for name in ("queues", "synchronize", "sharedctypes", "heap"))
_HANDLES = tuple(f"multiprocessing.{name}" for name in ("connection", "managers", "shared_memory"))
_CTYPES = ctypes.Array.__base__

_stored: weakref.WeakValueDictionary[object, StoredArray] = weakref.WeakValueDictionary()
# In a worker: the name and the addresses of each stored array that it has loaded.
_maps: weakref.WeakKeyDictionary[mmap.mmap, tuple[str, range]] = weakref.WeakKeyDictionary()
# In a worker: by their ids in the caller, the objects that came with a snapshot, and those of the pickle being loaded.
inherited: dict[int, Any] = {}
_connected: dict[int, Any] = {}
# By id: what pickles refer to that only this process and its snapshots load. Each entry lasts as long as a pickle does.
_lent: weakref.WeakKeyDictionary[object, dict[int, Any]] = weakref.WeakKeyDictionary()


class InheritOnly(pickle.PicklingError):
    """A pickle of this object would be a copy that is no longer shared."""


class TooLarge(pickle.PicklingError):
    """A value has passed the size that it was allowed."""


class PrivateMap(mmap.mmap):
    """Tells a worker's own workers that these arrays are not shared."""


class _Layout(NamedTuple):
    """How an array lies in the bytes of another. It travels as a plain tuple."""

    shape: tuple[int, ...]
    dtype: Any
    offset: int
    strides: tuple[int, ...] | None
    writeable: bool


def _map(name: str, size: int, token: str) -> NDArray[np.uint8]:
    mapping = system.SharedFile.open(name, size, PrivateMap)
    array = np.frombuffer(mapping, np.uint8)
    _maps[mapping] = name, range(array.ctypes.data, array.ctypes.data + size)
    return array


def as_stored(array: NDArray[Any]) -> NDArray[Any] | None:
    """For an array that was loaded from a stored one: the same entries as they are stored, which take no memory."""
    address = array.ctypes.data
    for name, addresses in list(_maps.values()):
        if address in addresses:
            with contextlib.suppress(OSError, ValueError):  # the caller may have let go of it
                mapping = system.SharedFile.open(name, len(addresses), PrivateMap)
                return np.ndarray(array.shape, array.dtype, mapping, address - addresses.start, array.strides)
    return None


class StoredArray:
    """One copy of an array's bytes, which pickles as a reference to them. It is written by `fill`."""

    def __init__(self, source: NDArray[Any]) -> None:
        self._source: NDArray[Any] | None = source
        self._file = system.SharedFile(source.nbytes)
        self.size = source.nbytes
        self._token = uuid.uuid4().hex  # a name can come again, for other bytes

    def fill(self) -> None:
        if self._source is not None:
            limits.check_shared_memory(self.size)
            try:
                self._memory = self._file.writable()
            except OSError as error:
                raise limits.shared_memory_refused(self.size, error) from error
            order: Any = "F" if self._source.flags.fnc else "C"
            np.ndarray(self._source.shape, self._source.dtype, self._memory, order=order)[...] = self._source
            self._source = None

    def holds(self, array: NDArray[Any]) -> bool:
        """Whether an array that lies where the source did is still the same."""
        if self._source is not None:
            return True
        ours = np.frombuffer(self._memory, np.uint8)
        theirs = array.ravel("A").view(np.uint8)
        return all(np.array_equal(ours[at : at + LARGE], theirs[at : at + LARGE]) for at in range(0, len(ours), LARGE))

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, (self._file.name, self.size, self._token)


def store(array: NDArray[Any]) -> StoredArray | None:
    """The stored copy of an array, or None if there can be none."""
    key = array.ctypes.data, array.shape, array.strides, array.itemsize
    found = _stored.get(key)
    if found is None or not found.holds(array):
        if len(_stored) >= system.SharedFile.room():
            return None
        found = _stored[key] = StoredArray(array)
    return found


def _view(data: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> NDArray[Any]:
    array: NDArray[Any] = np.ndarray(shape, dtype, data, offset, strides)
    array.flags.writeable = writeable
    return array


def _tensor(data: NDArray[np.uint8], dtype: Any, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    return sys.modules["torch"].from_numpy(data).view(dtype).as_strided(*layout).requires_grad_(requires_grad)


def _attach(name: str) -> Any:
    """A worker's own resource tracker would remove the segment when that worker ends."""
    from multiprocessing import resource_tracker, shared_memory
    from unittest import mock

    with mock.patch.object(resource_tracker, "register"):
        return shared_memory.SharedMemory(name)


def _find(key: int) -> Any:
    if key not in _connected and key not in inherited:
        raise pickle.UnpicklingError("this worker was to be forked from a snapshot of the program, which is gone")
    return _connected[key] if key in _connected else inherited[key]


def _load_connected(handles: bytes | str, data: bytes) -> Any:
    if isinstance(handles, str):
        raise pickle.UnpicklingError(handles)
    _connected.update(pickle.loads(handles))
    try:
        return pickle.loads(data)
    finally:
        _connected.clear()


class Call:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._parts = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts


def with_connected(connected: dict[int, Any], data: bytes) -> bytes:
    """A pickle that loads as `data` does, but only once: it brings a descriptor for each of `connected`."""
    handles: bytes | str
    try:
        handles = bytes(ForkingPickler.dumps(connected))
    except OSError as error:
        handles = f"a pipe or a shared tensor that this code uses is gone ({error}). Keep it open, for restarts."
    return pickle.dumps(Call(_load_connected, handles, data))


def inherited_reference(key: int) -> bytes:
    return pickle.dumps(Call(_find, key))


def lend(obj: object, owner: object) -> None:
    """For as long as `owner` lives, `reduce_lent(obj)` loads as `obj`."""
    _lent.setdefault(owner, {})[id(obj)] = obj


def _find_lent(key: int) -> Any:
    return next(objects[key] for objects in list(_lent.values()) if key in objects)


def reduce_lent(obj: object) -> tuple[Any, ...]:
    return _find_lent, (id(obj),)


class Sharing:
    """Decides for one pickle.

    Attributes:
        stored, connected: what the pickle refers to, and so must outlive it.
    """

    def __init__(self, local: bool, inherited: Collection[int] = (), max_size: int | None = None) -> None:
        """`local` says that the workers are on this machine, and `inherited` has the ids of what they have already."""
        self._local = local
        self._inherited = inherited
        self.max_size = max_size
        self._count = 0
        self.stored: list[StoredArray] = []
        self.connected: dict[int, Any] = {}

    @functools.cached_property
    def _shared_addresses(self) -> list[range]:
        return system.machine.shared_addresses()

    def _is_shared(self, address: int) -> bool:
        return any(address in addresses for addresses in self._shared_addresses)

    def reduce(self, obj: Any) -> Any:
        """As `reducer_override`."""
        self._count += 1
        self._check_size(_OBJECT_SIZE * self._count)  # the pickler writes only now and then
        if id(obj) in self._inherited:
            return _find, (id(obj),)
        if isinstance(obj, np.ndarray):
            return self._reduce_array(obj)
        if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None):
            return self._reduce_tensor(obj)
        if type(obj) is memoryview and self._lies_in_shared_memory(np.asarray(obj)):
            raise InheritOnly("it lies in shared memory")
        if isinstance(obj, mmap.mmap) or (isinstance(obj, _CTYPES) and self._is_shared_ctype(obj)):  # type: ignore[arg-type]
            raise InheritOnly("it lies in shared memory")
        homes = [getattr(kind, "__module__", "") for kind in type(obj).__mro__]
        if any(home in _PRIMITIVES for home in homes):
            raise InheritOnly("it can be shared only by inheritance")
        if any(home in _HANDLES for home in homes):
            self._require_local()
            if "multiprocessing.connection" in homes:
                return self._connect(obj)
            if type(obj).__name__ == "SharedMemory":
                return _attach, (obj.name,)
        return NotImplemented

    def _is_shared_ctype(self, obj: Any) -> bool:
        return hasattr(obj, "_wrapper") or (not obj._b_needsfree_ and self._is_shared(ctypes.addressof(obj)))

    def _require_local(self) -> None:
        if not self._local:
            raise InheritOnly("it is shared only with processes on this machine")

    def _connect(self, obj: Any) -> Any:
        self.connected[id(obj)] = obj
        return _find, (id(obj),)

    def _check_size(self, size: int) -> None:
        if self.max_size is not None and size > self.max_size:
            raise TooLarge(f"it holds {size:,} bytes")

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        offset = array.ctypes.data - root.ctypes.data
        layout = _Layout(array.shape, array.dtype, offset, array.strides, array.flags.writeable)
        if isinstance(root, np.memmap) and root.filename and root.mode != "c" and (self._local or root.mode == "r"):
            if self._local and Path(root.filename).is_file():
                opening = root.filename, np.uint8, "r" if root.mode == "r" else "r+", root.offset, root.nbytes
                return _memmap, (isinstance(array, np.memmap), opening, tuple(layout))
        elif root.base is not None and self._lies_in_shared_memory(root):
            raise InheritOnly("it lies in shared memory")
        self._check_size(array.nbytes)
        if (
            array.nbytes < LARGE
            or array.dtype.hasobject
            or not self._local
            or type(array) not in (np.ndarray, np.memmap)
        ):
            return NotImplemented
        # Large slices of one array share its one copy.
        if not ((root.flags.c_contiguous or root.flags.f_contiguous) and 16 * array.nbytes >= root.nbytes):
            strides = array.strides if array.flags.f_contiguous else None
            root = array
            layout = layout._replace(offset=0, strides=strides)
        if (stored := store(root)) is None:
            return NotImplemented
        self.stored.append(stored)
        return _view, (stored, *layout)

    def _lies_in_shared_memory(self, root: NDArray[Any]) -> bool:
        owner = root.base.obj if isinstance(root.base, memoryview) else root.base
        if isinstance(owner, mmap.mmap):
            private = isinstance(owner, PrivateMap) or getattr(root, "mode", "") == "c"
            return not private and not memoryview(owner).readonly
        return not isinstance(owner, bytes | bytearray) and (
            hasattr(owner, "_wrapper") or self._is_shared(root.ctypes.data)
        )

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        self._check_size(tensor.numel() * tensor.element_size())
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented
        if tensor.is_shared():
            self._require_local()
            return self._connect(tensor)
        storage = tensor.untyped_storage()
        self._check_size(storage.nbytes())
        if not storage.resizable() and self._is_shared(storage.data_ptr()):
            raise InheritOnly("it lies in shared memory")
        if storage.nbytes() < LARGE or not tensor.is_leaf or vars(tensor) or tensor.is_conj() or tensor.is_neg():
            return NotImplemented
        data = np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)
        data.base.owner = storage  # type: ignore[union-attr]  # `Tensor.numpy` would keep the storage from ever growing
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _tensor, (data, tensor.dtype, layout, tensor.requires_grad)


def _memmap(as_memmap: bool, opening: tuple[Any, ...], layout: tuple[Any, ...]) -> NDArray[Any]:
    whole = np.memmap(*opening)
    shape, dtype, offset, strides, _ = layout
    view = np.ndarray.__new__(np.memmap if as_memmap else np.ndarray, shape, dtype, whole, offset, strides)
    if as_memmap:
        view.__array_finalize__(whole)  # so that `flush` and `filename` work
    return view
