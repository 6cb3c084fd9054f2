"""The server: the process that runs the env. It answers one request at a time, until the owner hangs up.

A request is a name and its arguments. A reply is True and the result, or False and an exception as plain data.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import traceback
from typing import Any

from envherd._external.far.codec import Decoder, Encoder, Unsendable, type_name
from envherd._external.far.frames import Damaged, frame, take_frame
from envherd._external.far.making import PYTHON
from envherd._external.far.service import FarService
from envherd._external.far.spaces import LIBRARIES
from envherd._external.far.values import as_data, check, with_notes
from envherd._runtime.system.monitor import attach, map_block, write_all

_READ_BYTES = 1 << 16


def _spaces() -> Any:
    """Those of the library that the env uses."""
    library = next((each for each in LIBRARIES if each in sys.modules), None)
    if library is None:
        library = next((each for each in LIBRARIES if importlib.util.find_spec(each)), LIBRARIES[0])
    return importlib.import_module(f"{library}.spaces")


def _sendable(request: str, arguments: tuple[Any, ...], result: Any) -> Any:
    """In the place of a result that the codec has refused."""
    is_sequence = isinstance(result, (tuple, list))
    if request == "step" and is_sequence and len(result) in (4, 5):
        observation, *numbers, info = result
        numbers = [as_data(each, "the reward or a flag") for each in numbers]
        return (as_data(observation, "the observation"), *numbers, with_notes(info))
    if request == "reset" and is_sequence and len(result) == 2 and isinstance(result[1], dict):
        return as_data(result[0], "the observation"), with_notes(result[1])
    if request in ("step", "reset", "render"):
        return as_data(result, "the observation" if request == "reset" else f"the result of {request}")
    if request in ("get", "read"):
        check(result[0], f"the attribute {arguments[0]}")
    check(result, f"the result of {arguments[0] if request == 'call' else request}")
    return result


def _described(error: BaseException) -> dict[str, Any]:
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith("_envherd."):
        frames = frames.tb_next
    text = "<no text>"
    arguments = None
    with contextlib.suppress(Exception):
        text = str(error)
        Encoder().encode([[error.args]])
        arguments = error.args
    return {
        "type": type_name(error),
        "is_builtin": type(error).__module__ == "builtins",
        "text": text,
        "arguments": arguments,
        "traceback": "".join(traceback.format_exception(type(error), error, frames)).rstrip(),
        "frames": [(each.filename, each.lineno or 0, each.name) for each in traceback.extract_tb(frames)][::-1],
    }


class Server(FarService):
    def __init__(self, ends: dict[str, int]) -> None:
        super().__init__()
        self._ends = ends
        self._serving = True
        self._encoder = Encoder()
        self._decoder = Decoder(_spaces)

    def ping(self) -> None:
        """Its answer shows that all earlier requests are done."""

    def leave(self) -> None:
        """Stop serving, and let the interpreter run its exit handlers."""
        self._serving = False

    def share(self, name: str, offset: int, size: int, proof: bytes) -> bool:
        """Use a block of the owner's memory from now on, if this one begins as the owner's does."""
        memory = map_block(self._ends, name, offset, size)
        if memory is None or memory[: len(proof)] != proof:
            return False
        self._encoder.memory = self._decoder.memory = memory
        return True

    def _request(self, body: bytes) -> Any:
        """Its checksum was right, so what cannot be read is something that this Python lacks."""
        try:
            return self._decoder.decode(body)
        except Damaged as error:
            problem = f"what was sent to {PYTHON} {error}"
        raise TypeError(f"{problem}. Send it as plain data, or install there a release that has it.")

    def _answer(self, body: bytes) -> bytes:
        try:
            request, *arguments = self._request(body)
            result = getattr(self, request)(*arguments)
            with contextlib.suppress(Unsendable):
                return self._encoder.encode((True, result))
            return self._encoder.encode((True, _sendable(request, tuple(arguments), result)))
        except BaseException as error:
            return self._encoder.encode((False, _described(error)))

    def serve(self) -> None:
        requests = self._ends["requests"]
        replies = self._ends["replies"]
        data = bytearray()
        while self._serving and (chunk := os.read(requests, _READ_BYTES)):
            data += chunk
            while data and (taken := take_frame(data)):
                write_all(replies, frame(taken[0], self._answer(taken[1])))


def main() -> None:
    server = Server(attach())
    pid = os.getpid()
    with contextlib.suppress(BrokenPipeError):
        server.serve()
    if os.getpid() != pid:  # a child that the env has forked came back here
        os._exit(0)
    server.close()
