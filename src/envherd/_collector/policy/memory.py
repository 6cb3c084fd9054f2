"""Finds what a policy remembers outside `keep`: its attributes and variables that change as it acts."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from envherd._program import reach, walk
from envherd._program.checksums import Checksum, Checksums
from envherd._program.description import is_global_generator
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.arrays import is_instance


@functools.cache
def _torch_bookkeeping() -> set[str]:
    return set(vars(sys.modules["torch"].nn.Module()))


def _is_closure(value: Any) -> bool:
    return isinstance(value, FunctionType) and "<locals>" in inspect.unwrap(value).__qualname__


def _members(holder: Any) -> dict[str, Any]:
    """A torch module's parameters are left out, for they come from the weights."""
    members = {str(part.key): part.value for part in walk.parts(holder)}
    if is_instance(holder, "torch.nn", "Module"):
        members = {name: value for name, value in members.items() if name not in _torch_bookkeeping()}
        members.update(holder.named_buffers(recurse=False))
        members.update(holder.named_children())
    elif isinstance(holder, FunctionType):
        if "__wrapped__" in members:  # the variables of a decorator, such as `torch.no_grad`, are not the policy's
            members = {**_members(members["__wrapped__"]), **walk.attributes(holder)}
            del members["__wrapped__"]
        else:
            used = {name: namespace[name] for namespace, name in reach.variables(holder) if name in namespace}
            members = {**used, **members}
    return {name: _receiver(value) for name, value in members.items()}


def _receiver(value: Any) -> Any:
    """A bound method stands for its object. Under NumPy 1, those of a generator are built-in methods."""
    is_bound = isinstance(value, MethodType) or (
        isinstance(value, BuiltinMethodType) and not is_global_generator(value.__self__)
    )
    return value.__self__ if is_bound else value


def unkept_values(holder: Any, keep: Collection[str], weights: Any) -> dict[str, Any]:
    """By dotted path, the data of a policy that is neither kept nor its weights."""
    seen = {id(holder)}

    def below(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in _members(owner).items():
            path = prefix + name
            if path in keep or id(value) in seen or (value is weights and value is not None):
                continue
            is_partly_kept = any(each.startswith(f"{path}.") for each in keep)
            if is_instance(value, "torch.nn", "Module") or _is_closure(value) or is_partly_kept:
                seen.add(id(value))
                yield from below(value, f"{path}.")
            elif not (inspect.isroutine(value) or isinstance(value, type | ModuleType)):
                yield path, value

    return dict(below(holder, ""))


def fingerprints(holder: Any, keep: Collection[str], weights: Any) -> dict[str, object]:
    """Of the unkept values, and of the classes and globals behind them. Each stays equal until its value changes."""
    found = {path: _fingerprint(value) for path, value in unkept_values(holder, keep, weights).items()}
    parameter = getattr(sys.modules.get("torch.nn"), "Parameter", ())
    members = _members(holder)
    own = {id(holder), id(weights), *map(id, members.values())}
    elsewhere = Checksums()
    elsewhere.meet(Checksum(holder, lambda value: value is weights or walk.is_a(value, parameter)).code.values())
    for name, checksum in elsewhere.take((), lambda value: id(value) in own or walk.is_a(value, parameter)).items():
        if type(holder) is not FunctionType or name.rpartition(".")[2] not in members:  # its own globals are members
            found[name] = checksum.number if checksum.is_whole else object()
    return found


def _fingerprint(value: Any) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    digest = pickling.digest(value)
    if isinstance(digest, bytes):
        return digest
    checksum = Checksum(value, lambda part: False)  # such as a generator, or a counter beside a lock
    return checksum.number if checksum.is_whole else object()


def advice(paths: Collection[str]) -> str:
    paths = sorted(paths)
    names = [path.rpartition(".")[2] if " " in path else path for path in paths]  # as for "the global train.STEPS"
    return (
        f"it changes {', '.join(paths)} as it acts. Make that an attribute of `act` if it is none, and add "
        f"{names!r} to keep="
    )
