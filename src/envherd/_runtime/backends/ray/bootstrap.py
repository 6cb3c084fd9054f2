"""The Ray actor. It travels by value and imports only the standard library, as a node may lack envherd."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from typing import Any


def _is_here(file: str, size: int, changed: int) -> bool:
    try:
        found = os.stat(file)
    except OSError:
        return False
    return (found.st_size, found.st_mtime_ns) == (size, changed)


class EnvherdNode:
    """Takes on the caller's surroundings, as `shipping.describe` gives them, then passes calls to a `NodeServer`."""

    def survey(self, caller: dict[str, Any]) -> list[str]:
        """The roots of the caller's code that this node does not see as the caller does."""
        self._caller = caller
        self._copies = ""
        roots = caller["roots"].items()
        self._lacking = [root for root, files in roots if not all(_is_here(file, *files[file]) for file in files)]
        return self._lacking

    def _unpack(self, files: dict[str, bytes]) -> None:
        self._copies = tempfile.mkdtemp(prefix="envherd-code-")
        # Ray ends an actor without warning. This shell removes the copies once its input closes with us.
        self._cleaner = subprocess.Popen(
            ["sh", "-c", 'exec 3<&0; (read _ <&3; rm -rf "$0") &', self._copies],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._cleaner.wait()
        for file, data in files.items():
            os.makedirs(os.path.dirname(self._copies + file), exist_ok=True)
            with open(self._copies + file, "wb") as copy:
                copy.write(data)

    def _found(self, root: str) -> str:
        return self._copies + root if root in self._lacking else root

    def open(self, files: dict[str, bytes], runtime_env: dict[str, Any], arguments: tuple[Any, ...]) -> None:
        caller = self._caller
        if files:
            self._unpack(files)
        same_python = caller["prefix"] == sys.prefix
        path = [self._found(entry) for entry in caller["path"] if same_python or entry in caller["roots"]]
        path += [os.path.abspath(entry) for entry in sys.path if entry not in path]
        packages = {name: self._found(file) for name, file in caller["packages"].items()}
        given = runtime_env.get("env_vars", ())
        if "OMP_NUM_THREADS" not in given:  # Ray has set it, and it would outrank `threads_per_worker`
            os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update({name: value for name, value in caller["variables"].items() if name not in given})
        if "working_dir" not in runtime_env and os.path.isdir(caller["folder"]):
            os.chdir(caller["folder"])

        # The caller's own envherd, whichever one this node has.
        for name in [name for name in sys.modules if name.partition(".")[0] == "envherd"]:
            del sys.modules[name]
        spec: Any = importlib.util.spec_from_file_location("envherd", packages["envherd"])
        sys.modules["envherd"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["envherd"])
        node = importlib.import_module("envherd._runtime.backends.ray.node")
        self._node = node.NodeServer(path, packages, self._copies, *arguments)

    def exchange(self, batch: bytes, *published: bytes) -> bytes:
        report: bytes = self._node.exchange(batch, published)
        if self._node.closed and self._copies:
            shutil.rmtree(self._copies, ignore_errors=True)
        return report
