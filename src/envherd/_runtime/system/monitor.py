"""The monitor: the first process that an `ExternalEnv`'s command starts. It does there what the reaper does here.

It starts the server, which runs the env. It passes on the server's output, says how it ended, and ends it when the
owner hangs up. It runs no user code, so it can do so while the server hangs, and behind a command such as `ssh`,
which passes on neither signals nor the way a process died.

Its three standard streams are all that every command carries:

    stdin   from the owner: a length and so many bytes for the server. The length 0 asks for the server's stack.
    stdout  the token, 1 or 0 for whether the owner's descriptors have arrived, and then the server's replies.
    stderr  events, one a line: the token, a letter, and base64. Any other text there is the command's own.

This file is sent to the other Python as text. It must run on Python 3.8, with only the standard library.
"""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import json
import mmap
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
from typing import Any, Callable, NoReturn

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import select

LENGTH = struct.Struct("<I")
STDOUT, STDERR, STACK, STARTED, ENDED = b"o", b"e", b"s", b"p", b"x"
# A line of events stays below the size up to which a write to a pipe is never mixed with another's.
_EVENT_BYTES = 2048
# The seconds that the server has to close its env, once the owner is gone.
GRACE = 1.0
# If the thread that writes stacks is silent for so many seconds, native code holds the GIL.
_GIL_WAIT = 0.25
_F_SETSIG = 10
_PR_SET_CHILD_SUBREAPER = 36


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def _in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _has_arrived(number: int, device: int, inode: int) -> bool:
    """Whether a descriptor of the owner's has been inherited through the command."""
    try:
        facts = os.fstat(number)
    except OSError:
        return False
    return (facts.st_dev, facts.st_ino) == (device, inode)


def _adopt_orphans() -> None:
    """So that a simulator which leaves its process group can still be found."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _children() -> list[int]:
    """Those of this process, where there is a `/proc`."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc/self") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


class Monitor:
    """`settings` come from `envherd._external.connection`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._token: bytes = settings["token"].encode()
        self._telling = threading.Lock()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._stack_wanted = threading.Event()
        self._stack_came = threading.Event()
        inherited = {name: file[0] for name, file in settings["inherited"].items() if _has_arrived(*file)}
        sys.stdout.flush()
        write_all(1, self._token + (b"1" if "requests" in inherited else b"0"))

        requests, self._to_server = os.pipe()
        self._unread_asks, self._asks = os.pipe()
        stacks, to_stacks = os.pipe()
        lifeline, _ = os.pipe()  # the other end stays open until this process ends
        ends = {"requests": requests, "replies": os.dup(1), "stacks": to_stacks, "lifeline": lifeline, **inherited}
        self._server = server = self._start(settings, {**ends, "asks": self._unread_asks})
        for descriptor in {requests, *ends.values()}:
            os.close(descriptor)
        self._tell(STARTED, b"%d" % server.pid)
        assert server.stdin and server.stdout and server.stderr
        streams = {STDOUT: server.stdout.fileno(), STDERR: server.stderr.fileno(), STACK: stacks}
        self._pumps = [_in_thread(self._pump, *stream) for stream in streams.items()]
        with contextlib.suppress(OSError), server.stdin:  # if it has died, its exit code says why
            server.stdin.write(settings["server"].encode())

    @staticmethod
    def _start(settings: dict[str, Any], ends: dict[str, int]) -> subprocess.Popen[bytes]:
        """A new interpreter, and no fork: variables such as PYTHONPATH and LD_LIBRARY_PATH act only at a start."""
        options: dict[str, Any]
        if sys.platform == "win32":
            ends = {name: msvcrt.get_osfhandle(descriptor) for name, descriptor in ends.items()}
            for handle in ends.values():
                os.set_handle_inheritable(handle, True)
            options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(ends.values())})}
        else:
            options = {"pass_fds": list(ends.values()), "preexec_fn": os.setpgrp}
        flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
        # With -u, C code's output is not lost in a buffer at a crash either.
        command = [sys.executable, *flags, "-u", "-c", "exec(input())", json.dumps(ends)]
        variables = {**settings["default_variables"], **os.environ, **settings["variables"]}
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, **options)

    def _tell(self, kind: bytes, data: bytes) -> None:
        with self._telling, contextlib.suppress(OSError):
            write_all(2, self._token + kind + base64.b64encode(data) + b"\n")

    def _pump(self, kind: bytes, descriptor: int) -> None:
        while data := os.read(descriptor, _EVENT_BYTES):
            if kind == STACK:
                self._stack_came.set()
            self._tell(kind, data)

    def _hear_owner(self) -> None:
        """It never waits for the server, so it always sees the end of stdin."""
        with contextlib.suppress(OSError), open(0, "rb", closefd=False) as stdin:
            while len(header := stdin.read(LENGTH.size)) == LENGTH.size:
                if request := stdin.read(LENGTH.unpack(header)[0]):
                    self._requests.put(request)
                else:
                    self._stack_wanted.set()
        self._requests.put(b"")
        time.sleep(GRACE)
        self._kill()

    def _pass_on_requests(self) -> None:
        with contextlib.suppress(OSError):
            while request := self._requests.get():
                write_all(self._to_server, request)
        os.close(self._to_server)

    def _fetch_stacks(self) -> None:
        while self._stack_wanted.wait():
            self._stack_wanted.clear()
            self._stack_came.clear()
            os.write(self._asks, b"?")
            while not self._stack_came.wait(_GIL_WAIT):
                # The thread has read the question, so it waits for the GIL, and no frame can change under its eyes.
                if sys.platform != "win32" and not select.select([self._unread_asks], [], [], 0)[0]:
                    self._server.send_signal(signal.SIGURG)

    def _kill(self) -> None:
        """The server, and its process group."""
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._server.pid, signal.SIGKILL)
            elif self._server.returncode is None:
                subprocess.run(["taskkill", "/T", "/F", "/PID", str(self._server.pid)], input=b"", capture_output=True)
        self._server.kill()

    def _kill_orphans(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # which ends the loop once there is no child
                while True:
                    if not os.waitpid(-1, os.WNOHANG)[0]:
                        for pid in _children():
                            os.kill(pid, signal.SIGKILL)
                        time.sleep(0.002)

    def run(self) -> NoReturn:
        for job in (self._hear_owner, self._pass_on_requests, self._fetch_stacks):
            _in_thread(job)
        code = self._server.wait()
        self._kill()
        _in_thread(self._kill_orphans).join(GRACE)
        for pump in self._pumps:
            pump.join(GRACE)
        # The owner may be on a system whose signals have other numbers.
        names = {-int(each): each.name for each in signal.Signals}
        self._tell(ENDED, names.get(code, str(code)).encode())
        os._exit(0)


def main(settings: dict[str, Any]) -> NoReturn:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.setpgid(0, 0)  # which keeps the terminal's Ctrl-C away
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, no exit code could be read
    _adopt_orphans()
    Monitor(settings).run()


# In the server


def attach() -> dict[str, int]:
    """Pick up what the monitor has left for the server. Returns the descriptors by name."""
    ends: dict[str, int] = json.loads(sys.argv.pop())
    if sys.platform == "win32":
        ends = {name: msvcrt.open_osfhandle(handle, 0) for name, handle in ends.items()}
    for descriptor in ends.values():
        os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # When the monitor ends, even by SIGKILL, its end of this pipe closes, and the kernel kills our whole group.
        fcntl.fcntl(ends["lifeline"], fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(ends["lifeline"], _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(ends["lifeline"], fcntl.F_SETFL, os.O_ASYNC)
    faulthandler.enable(ends["stacks"])
    _in_thread(_write_stacks, ends["asks"], ends["stacks"])
    if sys.platform != "win32":
        faulthandler.register(signal.SIGURG, ends["stacks"])
        # Only the thread above takes that signal. In another, it would end a `poll` or a `sleep` early.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGURG])
        os.register_at_fork(after_in_child=lambda: _let_go(ends["requests"], ends["replies"]))
    return ends


def _let_go(*descriptors: int) -> None:
    """A child that the env forks must neither take a request nor answer one."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _write_stacks(asks: int, stacks: int) -> None:
    while os.read(asks, 4096):
        faulthandler.dump_traceback(stacks)
    if sys.platform != "win32":  # the monitor is gone
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def map_block(ends: dict[str, int], name: str, offset: int, size: int) -> mmap.mmap | None:
    """A block of the owner's `MemoryFile`, if that can be reached. On Windows it may be a new one of the same name."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        if sys.platform == "win32":
            return mmap.mmap(-1, size, tagname=f"{name}-{offset}")
        else:
            return mmap.mmap(ends["memory"], size, offset=offset)
    return None
