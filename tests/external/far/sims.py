"""Simulators for the far side. They need only NumPy, and run on Python 3.8."""

import collections
import ctypes
import enum
import faulthandler
import os
import random
import re
import subprocess
import sys
import time

import numpy as np

SIZE = 4096


class Odd(Exception):
    pass


class Level(enum.IntEnum):
    HARD = 2


class Lazy:
    def __array__(self, *arguments, **options):
        return np.ones(SIZE, np.float32)


class Plain:
    """It has no spaces and no seed, gives four values, and draws from the global generators."""

    def __init__(self, length=7, count_matters=False):
        self.length = length
        self.count_matters = count_matters
        self.episodes = 0
        self.scale = 1.0
        self.settings = type("Settings", (), {})()
        self.settings.wind = 0
        self.info = {}

    def observe(self):
        value = self.scale * (np.random.random() + random.random()) + self.episodes * self.count_matters
        return np.full(SIZE, value, np.float32)

    def reset(self):
        self.steps = 0
        self.episodes += 1
        return self.observe()

    def step(self, action):
        if action >= 100:
            self.fail(FAULTS[action - 100])
        self.steps += 1
        cut = {"TimeLimit.truncated": True} if self.steps == self.length else {}
        return self.observe(), float(action), bool(cut), {**cut, **self.info}

    def fail(self, how):
        print("contact buffer overflow")
        if how == "segfault":
            faulthandler._sigsegv()
        elif how == "exit":
            os._exit(7)
        elif how == "sleep":
            time.sleep(3600)
        elif how == "gil":
            re.match(r"(a+)+$", "a" * 200 + "b") if os.name == "nt" else ctypes.PyDLL(None).sleep(3600)
        raise {"key": KeyError("joint"), "odd": Odd("no grip"), "leave": SystemExit(3)}[how]

    def echo(self, value):
        return value

    def nap(self, seconds, value=None):
        time.sleep(seconds)
        return value

    def nap_in_c(self):
        return ctypes.PyDLL(None).usleep(800_000)

    def run(self, source):
        """The value that some statements leave in `result`."""
        scope = {**globals(), "self": self, "collections": collections, "result": None}
        exec(source, scope)
        return scope["result"]

    def pids(self):
        return [os.getpid(), os.getppid()]

    def start_simulator(self, own_session):
        command = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
        return subprocess.Popen(command, start_new_session=own_session).pid

    def close(self):
        if getattr(self, "farewell", None):
            open(self.farewell, "w").close()


FAULTS = ["segfault", "exit", "sleep", "gil", "key", "odd", "leave"]
