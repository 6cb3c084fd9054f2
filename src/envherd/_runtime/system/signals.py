"""Deaths by a signal, in words. The C runtime of Windows has the fatal ones too."""

from __future__ import annotations

import signal

CAUSES = {
    "SIGSEGV": "A segfault comes from native code that the env calls.",
    "SIGBUS": "A bus error comes from native code, or from a mapped file whose disk is full.",
    "SIGABRT": "Native code called abort(), most often after a failed assertion or a C++ exception.",
    "SIGFPE": "Native code divided an integer by zero.",
    "SIGILL": "A native library was built for a newer processor than this one.",
    "SIGKILL": "SIGKILL comes from another process, or from the kernel when memory runs out.",
    "SIGTERM": "Another process, such as a job scheduler, told it to end.",
    "SIGXCPU": "It used up its processor time: see `ulimit -t`.",
}


def describe_signal(number: int | str) -> tuple[str, str]:
    """What happened ("was killed by SIGSEGV"), and the likely cause as a sentence. It takes a signal's name too."""
    try:
        name = number if isinstance(number, str) else signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return f"was killed by {name}", CAUSES.get(name, "Another process sent that signal.")
