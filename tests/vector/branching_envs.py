"""Envs and plans for the tests of `branch`. Workers import this module too."""

import importlib
import mmap
import os
import queue
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from multiprocessing import shared_memory

import gymnasium as gym
import numpy as np
from support import hang, hang_holding_the_gil, note, segfault

from envherd import worker_info

WEATHER = [np.random.default_rng(seed) for seed in (20, 21)]  # for each env


def make(name, package="gymnasium"):
    importlib.import_module(package)
    return gym.make(name)


def play(env, actions):
    """Each step's results but its info, until the episode ends."""
    steps = []
    for action in actions:
        steps.append(env.step(action)[:4])
        if any(steps[-1][2:]):
            break
    return steps


class Noisy(gym.Env):
    """Each entry of an observation comes from a generator of another kind, or in another place."""

    observation_space = gym.spaces.Box(0, 1, (8,), np.float64)

    def __init__(self):
        self.action_space = gym.spaces.Box(0, 1, (1,), np.float64, seed=0)
        self.parts = {"old": [np.random.RandomState(1)], "python": random.Random(2)}
        self.parent = np.random.SeedSequence(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(8), {}

    def step(self, action):
        child = np.random.default_rng(self.parent.spawn(1)[0])
        weather = WEATHER[worker_info().env_index]
        sources = self.np_random, random, np.random, self.parts["old"][0], self.parts["python"], child, weather
        return np.array([*(each.random() for each in sources), self.action_space.sample()[0]]), 0.0, False, False, {}


class Counter(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(100)
    count = 0

    def reset(self, *, seed=None, options=None):
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}

    def run(self, function):
        return function(self)


class Keeper(Counter):
    """Keeps its count in every kind of file and shared memory. Its reward says that they all agree."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "tape").write_bytes(bytes(range(100)))
        (folder / "count").write_text("0")
        self.tape = open(folder / "tape", "rb", buffering=0)  # noqa: SIM115
        self.log = open(folder / "log", "w")  # noqa: SIM115
        self.scratch = open(folder / "scratch", "w+b", buffering=0)  # noqa: SIM115
        self.table = np.memmap(folder / "table", np.uint8, "w+", shape=1)
        self.segment = shared_memory.SharedMemory(create=True, size=1)
        self.memories = [self.table, self.segment.buf, mmap.mmap(-1, 1)]
        self.temporary = tempfile.TemporaryDirectory(dir=folder)

    def step(self, action):
        self.count += 1
        print(self.count, file=self.log, flush=self.count % 2 == 0)
        self.scratch.write(b"x")
        with open(self.folder / "diary", "a") as diary:
            diary.write("x")
        (self.folder / "count").write_text(str(int((self.folder / "count").read_text()) + 1))
        for memory in self.memories:
            memory[0] += 1
        counts = {
            self.tape.read(1)[0] + 1,
            os.pread(self.scratch.fileno(), 100, 0).count(b"x"),
            len((self.folder / "diary").read_text()),
            int((self.folder / "count").read_text()),
            *(int(memory[0]) for memory in self.memories),
        }
        return self.count, float(counts == {self.count}), False, False, {}

    def close(self):
        self.memories.clear()
        self.segment.close()
        self.segment.unlink()


def misbehave(env, plan):
    if plan == "raise":
        raise KeyError("no such lever")
    if plan == "warn":
        warnings.warn("the lever is loose", stacklevel=1)
    if plan in ("crash", "hang", "gil"):
        print("the lever is stuck", file=sys.stderr)
        {"crash": segfault, "hang": hang, "gil": hang_holding_the_gil}[plan]()
    if plan == "exit":
        os._exit(0)
    return threading.Lock() if plan == "lock" else env.step(0)[0]


def linger(env, folder):
    note(folder, os.getpid())
    hang()


# Each gives the env a part that cannot be copied, and leaves the way to take it away again in `env.undo`.


def start_child(env):
    child = subprocess.Popen(["sleep", "600"])
    env.undo = lambda: (child.kill(), child.wait())


def connect(env):
    ends = socket.socketpair()
    env.undo = lambda: [each.close() for each in ends]


def open_device(env):
    ends = os.openpty()
    env.undo = lambda: [os.close(each) for each in ends]


def serve_by_thread(env):
    env.inbox = queue.Queue()
    threading.Thread(target=env.inbox.get, name="physics").start()
    env.undo = lambda: (vars(env).pop("inbox").put(None), _await_threads())


def drive_by_thread(env):
    """The env holds nothing of the thread."""

    def drive():
        while not hasattr(env, "stopped"):
            time.sleep(0.005)

    threading.Thread(target=drive, name="clock").start()
    env.undo = lambda: (setattr(env, "stopped", True), _await_threads())


def start_native_thread(env):
    import ctypes

    libc, thread, mutex = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_create(ctypes.byref(thread), None, libc.pthread_mutex_lock, mutex)
    libc.pthread_setname_np(thread, b"solver")
    task = next(each for each in os.scandir("/proc/self/task") if "solver" in open(f"{each.path}/comm").read())  # noqa: SIM115

    def undo():
        libc.pthread_mutex_unlock(mutex)
        libc.pthread_join(thread, None)
        while os.path.exists(task.path):
            time.sleep(0.001)

    env.undo = undo


def _await_threads():
    for thread in threading.enumerate():
        if thread.name in ("physics", "clock"):
            thread.join()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(0.001)


class Reaching(Counter):
    """Does a deed in each step, and hides any error."""

    def step(self, deed):
        try:  # noqa: SIM105
            deed()
        except Exception:
            pass
