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

from envherd._runtime.system.interface import WORKER_MODULE
from envherd._runtime.system.posix import job_signals, linux
from envherd._runtime.system.posix.children import Signals
from envherd._runtime.system.posix.link import Link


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


def run(link: Link, memory: int, marker: str) -> str:
    """Serve the reaper. Returns only in a forked worker, with that worker's ticket."""
    link.send(("ready",))
    gc.freeze()  # or each worker's collector would write to, and so copy, every page
    gc.enable()
    signals = Signals()
    job_signals.follow_caller(lambda _: None)  # its death would be the workers' too, and the reaper ends it
    selector = selectors.PollSelector()
    selector.register(link.socket, selectors.EVENT_READ)
    selector.register(signals.socket, selectors.EVENT_READ)
    while link.open:
        selector.select()
        for pid, code in signals.reap():
            link.send(("ended", pid, code))
        for process_id, channel, variables in link.receive():
            descriptors = [link.descriptors.popleft() for _ in range(5)]
            try:
                pid = os.fork()
            except OSError as error:
                link.send(("refused", process_id, str(error)))
            else:
                if pid == 0:
                    signals.close()
                    link.socket.close()
                    os.setpgid(0, 0)
                    if variables is not None:
                        os.environ.clear()
                        os.environ.update(variables)
                    os.environ[marker] = str(process_id)
                    wakeup, stdout, stderr, log, stack = descriptors
                    os.dup2(stdout, 1)
                    os.dup2(stderr, 2)
                    for descriptor in (stdout, stderr, *link.descriptors):
                        os.close(descriptor)
                    return json.dumps([channel, [memory, wakeup, log, stack]])
                link.send(("forked", process_id, pid))
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)
