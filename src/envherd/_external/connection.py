"""The owner's end of one far process: starts it, sends it requests, waits for its replies, and ends it.

There is one request at a time, so one block of shared memory serves both ways. A call that Ctrl-C has cut short
leaves its reply on the way. Replies carry their request's number, and the next call first waits that one out.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import uuid
from collections.abc import Mapping
from time import monotonic
from typing import Any, NoReturn

import gymnasium
import psutil

from envherd._external import boot, failures
from envherd._external.events import Events
from envherd._external.far.codec import Decoder, Encoder
from envherd._external.far.frames import Damaged, frame, take_frame
from envherd._external.interpreter import Interpreter, default_variables
from envherd._runtime import system
from envherd._runtime.serialization.exceptions import Frame
from envherd._runtime.system import monitor
from envherd._runtime.system.command import Command
from envherd._runtime.system.interface import STDOUT
from envherd._runtime.system.interrupts import uninterrupted
from envherd.errors import WorkerCrashed, WorkerTimeout

# After so many seconds a call counts as slow, and the far stack is fetched.
_SLOW = 0.1
# The least and the most seconds between two such fetches.
_FIRST_PAUSE = 0.025
_LAST_PAUSE = 0.5
# The seconds that the env's `close` may take, and then its exit handlers.
_CLOSE_WAIT = 30.0
_EXIT_WAIT = 5.0
# A write of so many bytes to a pipe is never cut short.
_ATOMIC = 512
_MIN_BLOCK = 1 << 16
_STARTING = "its start"
_FORKED = (
    "This ExternalEnv was made before its process forked, and only the process that made it can use it. Make it inside "
    "the env factory: `lambda: envherd.ExternalEnv(...)`, not `lambda: env`."
)


class Connection:
    """Starts the command. Call `greet` next. `name` is what reports call the env."""

    def __init__(self, name: str, interpreter: Interpreter, variables: Mapping[str, str]) -> None:
        self.name = name
        self._interpreter = interpreter
        self._variables = dict(variables)
        self._token = f"envherd-{uuid.uuid4().hex}:"
        self._encoder = Encoder()
        self._decoder = Decoder(lambda: gymnasium.spaces)
        self._lock = threading.RLock()
        self._stage = _STARTING
        self._asked = 0
        self._answered = 0
        # The class and the text of the error that each call raises, once the far process is of no more use.
        self._refusal: tuple[type[Exception], str] | None = None
        self._is_direct = False
        # A message that wants more bytes of shared memory than this leads to the offer of a larger block.
        self._room: float = 0
        # The bytes that were wanted, while the far side has yet to answer such an offer. Otherwise 0.
        self._offered = 0
        arguments = [*interpreter.arguments, *boot.ARGUMENTS]
        self._command = Command(arguments, interpreter.variables(variables), interpreter.is_local)
        self._command.on_fork = functools.partial(setattr, self, "_refusal", (RuntimeError, _FORKED))
        self._pipe = self._command.stdout
        self._events = Events(self._command.stderr, self._token.encode())

    def __str__(self) -> str:
        pid = f", pid {self._events.pid}" if self._events.pid else ""
        return f"the external env {self.name} ({self._interpreter}{pid})"

    def greet(self) -> None:
        """Send the monitor's code, and wait until it runs. What comes before its token is the command's own output."""
        settings = {
            "token": self._token,
            "inherited": self._command.inherited,
            "variables": self._variables,
            "default_variables": default_variables(),
        }
        with contextlib.suppress(OSError):  # if it has ended, its exit code and its output say why
            monitor.write_all(self._command.stdin.fileno(), boot.first_line(settings))
        token = self._token.encode()
        pipe = self._pipe
        while not (rest := pipe.data.partition(token)[2]) and not pipe.ended:
            if not pipe.read(_SLOW) and self._command.exit_code() is not None:
                break
        self._events.print(STDOUT, bytes(pipe.data.partition(token)[0]))
        if not rest:
            self._crashed()
        self._is_direct = rest[:1] == b"1"
        pipe.data[:] = rest[1:]

    @property
    def is_descendant(self) -> bool:
        """Whether the far process descends from this one, as it does not behind `ssh` or `docker`."""
        if self._is_direct or self._interpreter.is_local:
            return True
        with contextlib.suppress(psutil.Error):
            return self._events.pid in system.machine.descendants(self._command.pid)
        return False

    # Calls

    def call(self, stage: str, *request: Any) -> Any:
        """`request` is a method of the far `Server`, and its arguments. `stage` is worded to follow "during".

        Raises Unsendable before anything is sent.
        """
        with self._lock:
            if self._refusal is not None:
                raise self._refusal[0](self._refusal[1])
            self._stage = stage
            if self._answered != self._asked:
                self._exchange(self._encoder.encode(("ping",)))
            if (wanted := self._offered or max(self._decoder.wanted, self._encoder.wanted)) > self._room:
                self._share(wanted)
            return self._exchange(self._encoder.encode(request))

    def _exchange(self, body: bytes, deadline: float | None = None) -> Any:
        self._asked += 1
        self._send(frame(self._asked, body))
        try:
            reply = self._receive(_SLOW)
            if reply is None:
                reply = self._wait_long(deadline)
            self._answered = self._asked
            return self._result(self._decoder.decode(reply))
        except Damaged as damage:
            advice = "Its command must pass stdin and stdout on unchanged, and write nothing else to stdout."
            problem = f"{self} was ended during {self._stage}, for it sent a reply that {damage}.\n  {advice}"
        self._fail(WorkerCrashed, problem)

    def _result(self, reply: Any) -> Any:
        if type(reply) is not tuple or len(reply) != 2:
            raise Damaged("holds no result")
        if reply[0] is True:
            return reply[1]
        try:
            error = failures.exception(reply[1], f"Raised in {self} during {self._stage}.")
        except Exception:
            raise Damaged("holds neither a result nor an exception") from None
        raise error

    def _send(self, data: bytes) -> None:
        try:
            if self._is_direct:
                monitor.write_all(self._command.requests.fileno(), data)
            else:
                monitor.write_all(self._command.stdin.fileno(), monitor.LENGTH.pack(len(data)) + data)
        except OSError:
            pass  # it has ended, which the wait for its reply finds
        except BaseException:
            if len(data) > _ATOMIC:
                self._refusal = WorkerCrashed, f"{self} was interrupted while it was sent a request. Make a new one."
                self._end(0)
            raise

    def _receive(self, seconds: float) -> bytes | None:
        """The reply to the last request. None if nothing comes for so long."""
        pipe = self._pipe
        while True:
            if pipe.data and (taken := take_frame(pipe.data)):
                if taken[0] == self._asked:
                    return taken[1]
                if not self._answered < taken[0] < self._asked:
                    raise Damaged("was not asked for")
            elif pipe.ended:
                self._crashed()
            elif not pipe.read(seconds):
                return None

    def _wait_long(self, deadline: float | None) -> bytes:
        began = monotonic()
        self._events.tails.stack = b""
        found: bytes | list[Frame] = []
        while not isinstance(found, bytes):
            found = failures.within(found, functools.partial(self._watch, found, began, deadline))
        return found

    def _watch(self, shown: list[Frame], began: float, deadline: float | None) -> bytes | list[Frame]:
        """Wait for the reply, or until the env's frames are no longer those `shown`."""
        tails = self._events.tails
        stacks = b""
        while True:
            if tails.stack == stacks:  # it has stopped growing, so it is whole
                frames = failures.frames_in(stacks.decode(errors="replace"))
                if frames and frames != shown:
                    return frames
                tails.stack = b""
                if deadline is not None and monotonic() > deadline:
                    headline = f"{self} was killed after {_CLOSE_WAIT:g} seconds without an answer during {self._stage}"
                    stack = "".join(f'File "{file}", line {line} in {name}\n' for file, line, name in shown)
                    self._fail(WorkerTimeout, failures.report(headline, stack, tails.texts()[1], ""))
                with contextlib.suppress(OSError):
                    os.write(self._command.stdin.fileno(), monitor.LENGTH.pack(0))
            stacks = tails.stack
            # A process that the command has started may hold the pipe open after its end.
            has_ended = self._events.ending is not None or self._command.exit_code() is not None
            reply = self._receive(min(_LAST_PAUSE, max(_FIRST_PAUSE, (monotonic() - began) / 40)))
            if reply is not None:
                return reply
            if has_ended:
                self._crashed()

    def _share(self, wanted: int) -> None:
        """Offer a larger block. If it cannot be had or reached, large arrays go on through the pipe.

        After Ctrl-C in here, the next call offers the same block again.
        """
        size = max(_MIN_BLOCK, 1 << (wanted - 1).bit_length())
        file = self._command.memory
        try:
            file.reserve(size, size)  # each size has a place of its own, and so never overlaps a smaller one
            block = file.map(size, size)
        except OSError:
            self._room = float("inf")
            return
        block[:16] = proof = os.urandom(16)
        request = Encoder().encode(("share", self._command.memory_name, size, size, proof))
        self._offered = wanted
        is_shared = self._exchange(request) is True
        unused = self._encoder.memory if is_shared else block
        with uninterrupted():
            if is_shared:
                self._encoder.memory = self._decoder.memory = block
            self._room = size if is_shared else float("inf")
            self._offered = 0
        if unused is not None:
            file.discard(len(unused), unused)

    # Ending

    def _crashed(self) -> NoReturn:
        self._command.exit_code(monitor.GRACE)  # the monitor has yet to say what happened
        code = self._end(2 * monitor.GRACE)
        stacks, output = self._events.tails.texts()
        if self._events.ending is not None:
            what, advice = failures.describe_ending(self._events.ending)
        elif self._events.pid is None:
            what = f"did not start: its command {system.describe_exit(code)[0]}"
            advice = (
                "python= must start Python 3.8 or later, and pass its stdin and stdout on, as `docker run -i` does."
            )
        elif self._interpreter.is_local:
            what, advice = system.describe_exit(code)
        else:
            what = f"was lost: its command {system.describe_exit(code)[0]}"
            advice = ""
        headline = f"{self} {what}" + ("" if self._stage == _STARTING else f" during {self._stage}")
        self._fail(WorkerCrashed, failures.report(headline, failures.fatal_part(stacks), output, advice))

    def _fail(self, kind: type[Exception], text: str) -> NoReturn:
        self._refusal = kind, text
        self._end(2 * monitor.GRACE)
        raise kind(text) from None

    def _end(self, patience: float) -> int:
        """Hang up, which makes the monitor end everything, and kill a command that stays. Returns its exit code."""
        command = self._command
        command.hang_up()
        try:
            command.exit_code(patience)
        finally:
            command.kill()
            command.release()
        code = command.exit_code(_EXIT_WAIT)
        if self._events.thread is not threading.current_thread():  # the garbage collector may run there
            self._events.thread.join(monitor.GRACE)
        return -9 if code is None else code

    def close(self) -> None:
        """An env that is still busy with a call gets only the monitor's grace."""
        if self._refusal is not None:
            return
        is_idle = self._lock.acquire(blocking=False)
        try:
            if is_idle and self._answered == self._asked and self._stage != _STARTING:
                self._stage = "close"
                self._exchange(self._encoder.encode(("close",)), monotonic() + _CLOSE_WAIT)
                self._send(frame(self._asked + 1, self._encoder.encode(("leave",))))
                self._command.exit_code(_EXIT_WAIT)
        finally:
            self._refusal = gymnasium.error.ClosedEnvironmentError, f"{self} is closed"
            self._end(2 * monitor.GRACE)
            if is_idle:
                self._lock.release()
