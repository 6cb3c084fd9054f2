"""Helpers that tests share. Workers import this module too."""

import _thread
import contextlib
import ctypes
import faulthandler
import os
import pathlib
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

ROOT = pathlib.Path(__file__).parents[1]


def samples_of(page):
    """The Python samples of a page of the manual, by its path in the repository."""
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def program_text(test_file, name):
    """The text of a file in the folder `programs` beside a test's file."""
    return (pathlib.Path(test_file).parent / "programs" / name).read_text("utf-8")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    """Waits for something that another process does. Returns the condition's value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.005)
    return value


def wait_until_gone(pids, seconds=15):
    """Fails if any of these processes lives on, after killing it."""
    try:
        wait_until(lambda: not any(map(is_alive, pids)), seconds)
    except AssertionError:
        left = []
        for pid in filter(is_alive, pids):
            with contextlib.suppress(psutil.Error):
                left.append((pid, psutil.Process(pid).cmdline()[:5]))
                psutil.Process(pid).kill()
        raise AssertionError(f"processes were left behind: {left}") from None


def report(error):
    """All that a user would read of an exception: its text, notes and causes."""
    parts = []
    while error is not None:
        parts += [str(error), *getattr(error, "__notes__", ())]
        error = error.__cause__
    return "\n".join(parts)


def segfault():
    faulthandler._sigsegv()


def hang():
    time.sleep(3600)


def hang_holding_the_gil():
    if os.name == "nt":
        re.match(r"(a+)+$", "a" * 200 + "b")
    while True:
        ctypes.PyDLL(None).sleep(3600)


def assert_same(ours, theirs, where="result"):
    """Equal in structure, type, dtype and value."""
    assert type(ours) is type(theirs) or isinstance(ours, dict), f"{where}: {ours!r} is not {theirs!r}"
    if isinstance(theirs, dict):
        assert set(ours) == set(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, tuple | list) or (isinstance(theirs, np.ndarray) and theirs.dtype == object):
        assert len(ours) == len(theirs), where
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        np.testing.assert_array_equal(ours, theirs, err_msg=where)
    else:
        assert ours == theirs, where


@contextlib.contextmanager
def ctrl_c_soon():
    """Presses Ctrl-C half a second into the block, which must then be waiting for something that does not come."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    press = threading.Timer(0.5, _thread.interrupt_main)
    try:
        press.start()
        yield
    finally:
        press.cancel()
        signal.signal(signal.SIGINT, handler)


def kill(pid):
    psutil.Process(pid).kill()
    wait_until_gone([pid])


def start_simulator(folder):
    """Starts a process that leaves its worker's session, and notes its pid in `folder`."""
    command = [getattr(sys, "_base_executable", sys.executable), "-S", "-c", "import time; time.sleep(600)"]
    simulator = subprocess.Popen(command, start_new_session=True)
    note(folder, simulator.pid)
    simulator.returncode = 0  # keeps Popen from warning that it still runs


def note(folder, name):
    """Leaves an empty file, for another process to see."""
    with open(os.path.join(folder, str(name)), "w"):
        pass
