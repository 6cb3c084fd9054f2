"""The files that `record=` leaves for `envherd replay`. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import json
import operator
import os
import pickle
import platform
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import cloudpickle

from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure

FORMAT = 2
_MAGIC = b"envherd record\n"
# What the header of every format has.
_HEADER: dict[str, Any] = {
    "kind": str,
    "failure": str,
    "raised": bool,
    "timeout": int | float | None,
    "python": str,
    "path": list,
    "folder": str,
    "size": int,
}


def cause(failure: Failure) -> str:
    """What is the same in two failures of one kind: the exception's class, or else "crashed" or "hung"."""
    return failure.kind.value if failure.raised is None else failure.raised.types[0]


def write(
    folder: str | os.PathLike[str], failure: Failure, kind: str, body: dict[str, Any], settings: bytes | None
) -> str:
    """The file is its owner's alone, and is there whole or not at all. Returns its path."""
    header = {
        "format": FORMAT,
        "kind": kind,
        "failure": messages.headline(failure),
        "raised": failure.raised is not None,
        "cause": cause(failure),
        "timeout": failure.limit,
        "python": platform.python_version(),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "folder": os.getcwd(),
    }
    data = pickle.dumps({"registry": _registry(), "settings": settings, "body": cloudpickle.dumps(body)}, 4)
    prefix = f".{time.strftime('%Y%m%d-%H%M%S')}-worker{failure.worker}-"
    descriptor, partial = tempfile.mkstemp(".partial", prefix, folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(_MAGIC + json.dumps({**header, "size": len(data)}).encode() + b"\n" + data)
            file.flush()
            os.fsync(descriptor)
        path = os.path.join(folder, os.path.basename(partial)[1:].removesuffix(".partial") + ".envherd")
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
    return path


def _registry() -> dict[str, bytes]:
    """The Gymnasium envs that are not Gymnasium's own."""
    found = {}
    for name, spec in list(getattr(sys.modules.get("gymnasium"), "registry", {}).items()):
        try:
            if not str(spec.entry_point).startswith("gymnasium."):
                found[name] = cloudpickle.dumps(spec)
        except Exception:  # if it is the one in question, the replay says that it is not registered
            continue
    return found


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bytes]:
    """The header, and the pickle that follows it. This runs none of the file's code."""
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{path} is no file that record= or `envherd check` has written, or was changed as text")
        try:
            header = json.loads(file.readline(1 << 20))
            version = operator.index(header["format"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} is damaged: its header cannot be read") from None
        if version > FORMAT:
            raise ValueError(f"{path} has format {version}, and this envherd reads up to {FORMAT}. Upgrade envherd.")
        wrong = [key for key, kind in _HEADER.items() if key not in header or not isinstance(header[key], kind)]
        if not wrong and not all(isinstance(entry, str) for entry in header["path"]):
            wrong = ["path"]
        if wrong:
            raise ValueError(f"{path} is damaged: its header has no valid {wrong[0]!r}")
        data = file.read()
    size = header["size"]
    if len(data) != size:
        raise ValueError(f"{path} is damaged: it should hold {size:,} bytes after its header, and holds {len(data):,}")
    return header, data


def annotate(
    failure: Failure,
    folder: str | os.PathLike[str] | None,
    settings: bytes | None,
    describe: Callable[[], tuple[str, dict[str, Any]]],
) -> Failure:
    """Record a failure as the kind and body that `describe` gives, and have its message name the file or the option."""
    if folder is None:
        note = "To be able to run it again, pass record= a folder." if failure.raised is None else ""
    else:
        try:
            note = f"To run it again: envherd replay {shlex.quote(write(folder, failure, *describe(), settings))}"
        except Exception as error:  # the failure itself matters more
            note = f"It could not be recorded: {error}"
    return dataclasses.replace(failure, note="\n  ".join(filter(None, (failure.note, note))))
