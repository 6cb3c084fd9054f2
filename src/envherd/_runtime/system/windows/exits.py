"""Exit codes by name. A process that crashes on Windows exits with the NTSTATUS of its exception."""

from __future__ import annotations

import signal

from envherd._runtime.system.signals import CAUSES, describe_signal

# The C runtime ends a process with this code whatever the signal. Only `faulthandler` says which it was.
_AFTER_A_SIGNAL = 3
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}

_LIBRARY = "Activate the environment that it belongs to, or install the Visual C++ Redistributable."
_MEMORY = "Windows had no more memory to commit. Enlarge the paging file, or use fewer workers."

_STATUSES = {
    0x80000003: ("a breakpoint", "Native code stopped for a debugger, most often after a failed assertion."),
    0xC0000005: ("an access violation", "An access violation (a segfault) comes from native code that the env calls."),
    0xC0000006: ("an in-page error", "A mapped file could not be read, such as a library on a lost network drive."),
    0xC0000017: ("a lack of memory", _MEMORY),
    0xC000001D: ("an illegal instruction", CAUSES["SIGILL"]),
    0xC000007B: ("an invalid image", "A DLL is damaged, or was built for another architecture."),
    0xC0000094: ("a division by zero", CAUSES["SIGFPE"]),
    0xC00000FD: ("a stack overflow", "Native code recursed too deeply, or Python code past a raised recursion limit."),
    0xC000012D: ("the commit limit", _MEMORY),
    0xC0000135: ("a missing DLL", f"A DLL was not found. {_LIBRARY}"),
    0xC0000139: ("a missing entry point", f"The wrong version of a DLL was found. {_LIBRARY}"),
    0xC000013A: ("Ctrl-C", "Its console was closed, or was sent Ctrl-C or Ctrl-Break."),
    0xC0000142: ("a DLL that failed to start", "This often means too many processes on one desktop."),
    0xC0000374: ("heap corruption", "Native code wrote outside its memory, or freed it twice."),
    0xC0000409: ("a fast fail", CAUSES["SIGABRT"] + " A buffer overrun ends the same way."),
    0xE06D7363: ("a C++ exception", "Native code threw an exception that nothing caught."),
}


def code_or_signal(code: int, stack: str) -> int:
    """The exit code; or minus the signal, if what `faulthandler` wrote shows one behind it."""
    fatal = (number for words, number in _SIGNALS.items() if f"Fatal Python error: {words}" in stack)
    return next((-number for number in fatal), code) if code == _AFTER_A_SIGNAL else code


def describe_exit(code: int) -> tuple[str, str]:
    """What happened ("was killed by an access violation (0xC0000005)"), and the likely cause as a sentence."""
    if code < 0:
        return describe_signal(-code)
    if code in _STATUSES:
        name, cause = _STATUSES[code]
        return f"was killed by {name} (0x{code:08X})", cause
    if 0x80000000 <= code < 0xFFFF0000:
        return f"was killed by exception 0x{code:08X}", "It comes from native code that the env calls."
    cause = "Something called os._exit(), or exit() in native code; or another process, such as Task Manager, ended it."
    return f"exited with code {code - (1 << 32) if code >= 1 << 31 else code}", cause
