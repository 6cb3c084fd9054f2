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

from envherd._runtime.serialization.importable import attribute, is_users
from envherd._runtime.worker.inherit.reach import assigned_in_text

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


class _KeptLoader(importlib.machinery.SourceFileLoader):
    text = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


@dataclasses.dataclass
class Sources:
    """The files as of the start of one group.

    Attributes:
        edited: the modules whose files have changed since the caller imported them. An edit is not a setting.
        doubtful: those whose files were written while the program ran, perhaps before the import and perhaps after.
        assigned: if there are any such, the attribute names that any of the files assigns; with "*" if any may be.
        kept: by file, its stamp and its compressed text.
    """

    started: int
    edited: set[str] = dataclasses.field(default_factory=set)
    doubtful: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)
    kept: dict[str, tuple[Stamp, bytes]] = dataclasses.field(default_factory=dict)

    @classmethod
    def capture(cls) -> Sources:
        import psutil

        sources, room, born = cls(time.time_ns()), _MAX_KEPT, psutil.Process().create_time() - 1
        for name, module in list(sys.modules.items()):
            file, spec = attribute(module, "__file__"), attribute(module, "__spec__")
            if not isinstance(file, str) or not file.endswith(".py") or not is_users(module) or name == "__main__":
                continue
            if (stamp := _stamp(file)) is None:
                continue
            if name not in _first_seen or _first_seen[name][0] is not spec:
                _first_seen[name] = spec, stamp
            compiled = _compiled_from(module, stamp) if stamp[0] / 1e9 > born else True
            if _first_seen[name][1] != stamp or compiled is False:
                sources.edited.add(name)
            elif compiled is None:
                sources.doubtful.add(name)
            if stamp[1] < room:
                with contextlib.suppress(OSError):
                    sources.kept[file], room = (stamp, zlib.compress(Path(file).read_bytes(), 1)), room - stamp[1]
        for _, text in sources.kept.values() if sources.doubtful else ():
            sources.assigned |= assigned_in_text(zlib.decompress(text).decode(errors="replace"))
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
