"""One worker process, from its start to its end, as the caller's thread for it sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import msvcrt
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator

from envherd._runtime.system.interface import LOG, STACK, STDERR, STDOUT, WORKER_MODULE, Ended, Started
from envherd._runtime.system.streams import Tails
from envherd._runtime.system.windows import api, exits, job, pipe

assert sys.platform == "win32"


@dataclasses.dataclass(frozen=True)
class ProcessSpec:
    """How to start a worker. `memory` is the name of the group's `MemoryFile`."""

    command: list[str]
    variables: dict[str, str]
    folder: str
    memory: str
    channel: tuple[int, int, int] = (0, 0, 0)
    pause: float = 0.0


class Child:
    """Starts a worker, reads its output, and kills it when its time is up. Every method may be called at any time.

    Each has a thread of its own, because one thread can wait on no more than 64 handles.
    """

    def __init__(
        self,
        process_id: int,
        spec: ProcessSpec,
        wakeup: socket.socket,
        after: Child | None,
        report: Callable[[Started | Ended], None],
        write: Callable[[int, int, bytes], None],
    ) -> None:
        self._process_id = process_id
        self._report = report
        self._write = write
        self._lock = threading.RLock()  # a finalizer may call in from any thread, this one too
        self._job: job.JobObject | None = None
        self._pipes: dict[int, pipe.Pipe] = {}
        self._events: list[int] = []
        self._kill_at: float | None = None
        self.tails = Tails()
        self.gone = threading.Event()
        self.thread = threading.Thread(
            target=self._live, args=(spec, wakeup, after), name=f"envherd-process-{process_id}", daemon=True
        )

    def _live(self, spec: ProcessSpec, wakeup: socket.socket, after: Child | None) -> None:
        code = None
        problem = "was stopped before it started"
        try:
            with wakeup:
                if after is not None:
                    after.gone.wait()
                end = time.monotonic() + spec.pause
                while time.monotonic() < end and self._kill_at is None:
                    time.sleep(0.02)
                running = self._start(spec, wakeup)
            if running is not None:
                code = self._watch(running)
                problem = ""
        except Exception as error:
            problem = f"could not be started: {error}".rstrip(".")
        finally:
            self._let_go()
            self.gone.set()
            stack, output = self.tails.texts()
            stack = stack.replace("Windows fatal", "Fatal")  # the word by which reports know a crash
            self._report(Ended(self._process_id, code and exits.code_or_signal(code, stack), stack, output, problem))

    def _start(self, spec: ProcessSpec, wakeup: socket.socket) -> job.JobObject | None:
        with self._lock, contextlib.ExitStack() as theirs:
            if self._kill_at is not None:
                return None
            self._events = [api.CreateEvent(None, False, False, None) for _ in range(3)]
            self._nudge, self._interrupt, self._stack_wanted = self._events
            reader, writer = os.pipe()
            theirs.callback(os.close, reader)
            stdin = theirs.enter_context(open(writer, "wb", buffering=0))
            for stream in (STDOUT, STDERR, LOG, STACK):
                self._pipes[stream] = pipe.Pipe()
                theirs.callback(api.CloseHandle, self._pipes[stream].writer)
            handles = [msvcrt.get_osfhandle(reader), *(each.writer for each in self._pipes.values())]
            handles += self._interrupt, self._stack_wanted
            ticket = json.dumps([spec.channel, spec.memory, handles[3:]])
            self._job = job.JobObject([*spec.command, WORKER_MODULE, ticket], spec.variables, spec.folder, handles)
            self._report(Started(self._process_id, self._job.pid))
            # A socket can only be shared with a process that exists. This much fits in the pipe unread.
            with contextlib.suppress(OSError):  # it has died already, and its exit code will say more
                stdin.write(wakeup.share(self._job.pid).hex().encode())
            return self._job

    def _watch(self, running: job.JobObject) -> int:
        handles = [running.process, self._nudge, *(each.event for each in self._pipes.values())]
        while True:
            left = None if self._kill_at is None else self._kill_at - time.monotonic()
            if left is not None and left <= 0:
                running.kill()
                left = None
            if api.wait(handles, left) == running.process:
                break
            self.read()
        code = running.exit_code()
        running.kill()
        running.await_end(0.5)
        return code

    def _let_go(self) -> None:
        with self._lock:
            self.read(everything=True)
            running = self._job
            self._job = None
            if running is not None:
                running.close()
            while self._events:
                api.CloseHandle(self._events.pop())
            while self._pipes:
                stream, each = self._pipes.popitem()
                each.close()
                if stream != STACK:
                    self._write(self._process_id, stream, b"")

    def read(self, everything: bool = False) -> None:
        """Take in what the process has written."""
        with self._lock:
            for stream, each in self._pipes.items():
                if data := each.read(everything).replace(b"\r\n", b"\n"):  # the caller's console adds its own
                    self.tails.note(stream, data)
                    if stream != STACK:
                        self._write(self._process_id, stream, data)

    def kill(self, grace: float) -> None:
        """Kill it, and all that it started, unless it ends within `grace` seconds."""
        with self._lock:
            at = time.monotonic() + grace
            self._kill_at = at if self._kill_at is None else min(at, self._kill_at)
            if self._job is not None:
                api.SetEvent(self._nudge)
                if not grace:
                    self._job.kill()

    def interrupt(self) -> None:
        with self._lock:
            if self._job is not None:
                api.SetEvent(self._interrupt)

    @contextlib.contextmanager
    def writing_stack(self) -> Iterator[None]:
        """Have it write its stack to `tails`. Its main thread is held still meanwhile, as a signal would hold it."""
        with self._lock:
            if self._job is not None:
                self.read()
                self.tails.stack = b""
                api.SuspendThread(self._job.main_thread)
                api.SetEvent(self._stack_wanted)
        try:
            yield
        finally:
            with self._lock:
                if self._job is not None:
                    api.ResetEvent(self._stack_wanted)  # a worker that is still starting must not answer later
                    self.tails.stack = b""
                    api.ResumeThread(self._job.main_thread)
