"""The user's source files: which were edited since the caller imported them, and their text as the job started."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.machinery
import os
import struct
import sys
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

from envherd._program.code import nested
from envherd._program.modules import attribute, is_users
from envherd._program.reach import functions_in

_MAX_KEPT = 8 << 20
Stamp = tuple[int, int]
# By module: its spec, which a reload replaces, and its file's stamp when envherd first saw it.
_first_seen: dict[str, tuple[object, Stamp]] = {}


def _stamp(file: str) -> Stamp | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


def _compiled_from(module: object, stamp: Stamp) -> bool | None:
    """Whether the module's bytecode file was made from the source as it is now; None if there is none."""
    try:
        with open(str(getattr(attribute(module, "__spec__"), "cached", None)), "rb") as file:
            flags, seconds, size = struct.unpack("<4xIII", file.read(16))
    except (OSError, struct.error):
        return None
    return None if flags else bool((seconds, size) == (stamp[0] // 10**9 % 2**32, stamp[1] % 2**32))


def _was_made_from(module: ModuleType, file: str, stamp: Stamp) -> bool:
    """Whether a module was made from its file as that is now. Without bytecode, only its functions can tell."""
    if not sys.dont_write_bytecode and (compiled := _compiled_from(module, stamp)) is not None:
        return compiled
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            now = set(nested(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    return all(each.__code__ in now for each, _ in functions_in(module) if each.__code__.co_filename == file)


class _KeptLoader(importlib.machinery.SourceFileLoader):
    text = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


@dataclasses.dataclass
class Sources:
    """The files as of the start of one group.

    Attributes:
        edited: the modules whose files have changed since the caller imported them. An edit is not a setting.
        kept: by file, its stamp and its compressed text.
    """

    started: int
    edited: set[str] = dataclasses.field(default_factory=set)
    kept: dict[str, tuple[Stamp, bytes]] = dataclasses.field(default_factory=dict)

    @classmethod
    def capture(cls) -> Sources:
        import psutil

        sources = cls(time.time_ns())
        room = _MAX_KEPT
        born = psutil.Process().create_time() - 1
        for name, module in list(sys.modules.items()):
            file = attribute(module, "__file__")
            spec = attribute(module, "__spec__")
            if not isinstance(file, str) or not file.endswith(".py") or not is_users(module) or name == "__main__":
                continue
            if (stamp := _stamp(file)) is None:
                continue
            if name not in _first_seen or _first_seen[name][0] is not spec:
                _first_seen[name] = spec, stamp
            written_since = stamp[0] / 1e9 > born
            if _first_seen[name][1] != stamp or (written_since and not _was_made_from(module, file, stamp)):
                sources.edited.add(name)
            if stamp[1] < room:
                with contextlib.suppress(OSError):
                    sources.kept[file] = stamp, zlib.compress(Path(file).read_bytes(), 1)
                    room -= stamp[1]
        return sources

    @contextlib.contextmanager
    def as_at_start(self, module: ModuleType) -> Iterator[None]:
        """An import listener: a file that has changed since the job started runs as it was, or else is named."""
        spec = module.__spec__
        file = spec.origin if spec is not None and spec.has_location else None
        if spec is not None and file is not None and (stamp := _stamp(file)) is not None:
            if file in self.kept and self.kept[file][0] != stamp:
                spec.loader = loader = _KeptLoader(spec.name, file)
                loader.text = zlib.decompress(self.kept[file][1])
            elif self.started < stamp[0] <= time.time_ns() and "envherd-code-" not in file:  # not Ray's copies
                text = f"envherd: {file} has changed since the job started, and a restarted worker runs the new code."
                warnings.warn_explicit(text, RuntimeWarning, file, 1)
        yield
