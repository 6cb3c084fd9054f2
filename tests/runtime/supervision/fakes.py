"""A back end with no processes, whose workers do what a test tells them."""

import pickle
from collections import deque

from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc import channel, status
from envherd._runtime.serialization.exceptions import Raised
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.system.interface import StackDump


class FakeProcess:
    pid, fed, last_sent, disconnected = 4242, 0, 0, False

    def __init__(self, backend=None):
        self.backend, self.inbox, self.received = backend, {}, []
        self.status = status.Status(memoryview(bytearray(status.SIZE)))

    def send(self, kind, request_id, payload):
        if kind == channel.SETUP:
            self.backend.events.append((self, channel.READY, b""))
        else:
            self.received.append(request_id)

    def drain(self):
        return False

    def answer(self, request_id, payload=b"done", kind=channel.REPLY):
        self.inbox[request_id], self.status.words[status.DONE] = (kind, payload), request_id

    def fail(self, request_id, error):
        self.answer(request_id, pickle.dumps(Raised.capture(error, self.status.place())), channel.ERROR)

    def die(self):
        self.backend.events.append((self, channel.DIED, Death(3)))


class FakeBackend:
    """Each wait runs the next of `script`, in place of blocking."""

    shares_memory = False

    def __init__(self):
        self.events, self.stopped, self.script = deque(), [], deque()

    def spawn(self, index, after, *rest):
        return FakeProcess(self)

    def block(self, processes, timeout, polled):
        if self.script:
            self.script.popleft()()

    def stop(self, process, grace):
        self.stopped.append(process)

    def stack_dumps(self, processes):
        return [StackDump('Thread 0x1:\n  File "sim.py", line 7 in step\n') for _ in processes]

    def cores(self):
        return 2

    def __getattr__(self, name):
        return lambda *_: None


def ready_worker(index=0):
    worker = WorkerHandle(index, f"env {index}", b"")
    worker.process, worker.ready = FakeProcess(), True
    worker.inbox = worker.process.inbox
    return worker
