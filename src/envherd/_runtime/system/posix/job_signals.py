"""Signals that a scheduler sends to a whole job. While the caller handles one, its helpers and workers stay."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

from envherd._runtime.system.interface import CALLER_VARIABLE
from envherd._runtime.system.posix import linux

assert sys.platform != "win32"

SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGXCPU)


def _caller_handles(number: int, described: str) -> bool:
    """Whether it did when it started the workers, or does now, which only Linux says.

    What it does now is not enough: its handler may have run already, and have put the default back.
    """
    pid, *handled = map(int, described.split() or ["0"])
    return number in handled or (pid != 0 and number in (linux.handled_signals(pid) or ()))


def die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def follow_caller(otherwise: Callable[[int], object] = die, always: Callable[[], bool] | None = None) -> None:
    """Do nothing on each of the signals that the caller handles, and call `otherwise` on the rest.

    While `always()` is true, as in a worker that is closing, `otherwise` is called on all of them.

    They are caught and not ignored, for a simulator would inherit an ignored SIGTERM, and its env could not end it.
    """
    owner = os.getpid()
    described = os.environ.get(CALLER_VARIABLE, "")

    def handle(number: int, _: object) -> None:
        if os.getpid() != owner:
            die(number)
        elif (always is not None and always()) or not _caller_handles(number, described):
            otherwise(number)

    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)
            signal.siginterrupt(number, False)
