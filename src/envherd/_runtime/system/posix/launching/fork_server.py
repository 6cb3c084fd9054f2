"""The fork server: a child of the reaper that imports the heavy modules once, and forks the workers.

The reaper does not do this itself, because an import can crash, hang or start threads, and the reaper
must still be there to say so and to clean up.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import selectors
import sys

assert sys.platform != "win32"

from envherd._runtime.system.interface import IMPORTS_VARIABLE, WORKER_MODULE
from envherd._runtime.system.posix import job_signals, linux
from envherd._runtime.system.posix.launching.children import Signals
from envherd._runtime.system.posix.launching.link import Link


def prepare(link: Link, preload: list[str]) -> None:
    """Import the modules. If that makes forking unsafe, tell the reaper, and exit."""
    linux.die_with_parent()
    files = linux.open_files()
    gc.disable()
    for entry in (WORKER_MODULE, "numpy.random", *preload):
        name, _, argument = entry.partition(":")
        with contextlib.suppress(Exception):  # a worker that needs the module will report why
            module = importlib.import_module(name)
            if argument:
                module.prepare(argument)
    if hazard := linux.fork_hazard(files):
        link.send(("hazard", hazard))
        os._exit(0)


def run(link: Link, memory: int, marker: str) -> str | None:
    """Serve the reaper. Returns a ticket in each forked worker, and None here once the reaper is gone."""
    gc.freeze()  # or each worker's collector would write to, and so copy, every page
    gc.enable()
    # No signal to the whole job may end the fork server, for its workers would die with it. The reaper ends it.
    job_signals.follow_caller(lambda _: None)
    with contextlib.closing(Signals()) as signals:
        selector = selectors.PollSelector()
        selector.register(link.socket, selectors.EVENT_READ)
        selector.register(signals.socket, selectors.EVENT_READ)
        _tell(link, "ready")
        while link.open:
            selector.select()
            for pid, code in signals.reap():
                _tell(link, "ended", pid, code)
            for process_id, channel, variables in link.receive():
                descriptors = [link.descriptors.popleft() for _ in range(5)]
                try:
                    pid = os.fork()
                except OSError as error:
                    _tell(link, "refused", process_id, str(error))
                else:
                    if pid == 0:
                        kept = _become_worker(link, descriptors, variables)
                        os.environ[marker] = str(process_id)
                        return json.dumps([channel, [memory, *kept]])
                    _tell(link, "forked", process_id, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
    return None


def _tell(link: Link, *message: object) -> None:
    try:
        link.send(message)
    except OSError:
        link.open = False


def _become_worker(link: Link, descriptors: list[int], variables: dict[str, str] | None) -> list[int]:
    """Returns the descriptors for the worker's ticket."""
    link.socket.close()
    os.setpgid(0, 0)
    if variables is not None:  # this is a snapshot, which did not start with them
        os.environ.clear()
        os.environ.update(variables)
        *_, place, added = json.loads(variables[IMPORTS_VARIABLE])
        sys.path[place:place] = added
    wakeup, stdout, stderr, log, stack = descriptors
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (stdout, stderr, *link.descriptors):
        os.close(descriptor)
    return [wakeup, log, stack]
