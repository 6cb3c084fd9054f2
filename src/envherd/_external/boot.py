"""The text that turns a bare interpreter into a monitor, and then another into a server."""

from __future__ import annotations

import base64
import functools
import importlib.util
import json
import zlib
from typing import Any

# `ssh` hands its arguments to a shell, and other commands do not. This program works both ways. After a shell has
# removed its quotes, it is `exec(input())` and a comment. As it stands, it is a string and then `exec(input())`.
ARGUMENTS = ["-c", r"""'exec(input())#\'';exec(input())#'"""]

_MONITOR = "envherd._runtime.system.monitor"
# Each comes after those that it imports.
_FAR = ("frames", "spaces", "codec", "values", "making", "generators", "checksums", "service", "server")

# The modules get names of their own, for the far side may have an envherd too. They keep their files' names, by which
# a report leaves out their frames. The working folder goes from the path, where it could hide the standard library.
_LOADER = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json
modules, arguments = json.loads(%r)
for name, file, source in modules:
    module = sys.modules["_" + name] = type(sys)("_" + name)
    exec(compile(source.replace("from envherd.", "from _envherd."), file, "exec"), vars(module))
module.main(*arguments)
"""
# Any Python can read this line, and so say that it is too old.
_LINE = (
    "__import__('sys').exit('envherd needs Python 3.8 or later here, and this is ' + __import__('sys').version) "
    "if __import__('sys').version_info < (3, 8) "
    "else eval(compile(__import__('zlib').decompress(__import__('binascii').a2b_base64('%s')), '<frozen>', 'exec'))\n"
)


def _line(names: list[str], *arguments: object) -> str:
    """One line of Python that loads these modules, and calls the last one's `main`."""
    modules = []
    for name in names:
        spec: Any = importlib.util.find_spec(name)
        modules.append((name, spec.origin, spec.loader.get_source(name)))
    program = _LOADER % json.dumps([modules, arguments])
    return _LINE % base64.b64encode(zlib.compress(program.encode(), 1)).decode()


@functools.cache
def _server_line() -> str:
    return _line([_MONITOR, *(f"envherd._external.far.{name}" for name in _FAR)])


def first_line(settings: dict[str, Any]) -> bytes:
    """For the stdin of an interpreter that was given `ARGUMENTS`."""
    return _line([_MONITOR], {**settings, "server": _server_line()}).encode()
