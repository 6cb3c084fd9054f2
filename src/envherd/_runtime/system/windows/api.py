"""The calls into Windows that the standard library does not make public, with their constants."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR, UINT, WORD
from typing import Any

assert sys.platform == "win32"

INFINITE = 0xFFFFFFFF
_INVALID_HANDLE = HANDLE(-1).value

# Our own instance: the prototypes below must not change those that other libraries set on `ctypes.windll`.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _declare(name: str, returns: Any, *takes: Any, checked: bool = True) -> Any:
    """A function of kernel32. If it is `checked`, a result that means failure raises OSError."""

    def check(result: Any, *_: Any) -> Any:
        if not result or result == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    function = kernel32[name]
    function.restype = returns
    function.argtypes = takes
    if checked:
        function.errcheck = check
    return function


CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
CreateEvent = _declare("CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)
SetEvent = _declare("SetEvent", BOOL, HANDLE)
ResetEvent = _declare("ResetEvent", BOOL, HANDLE)
WaitForMultipleObjects = _declare("WaitForMultipleObjects", DWORD, DWORD, c_void_p, BOOL, DWORD, checked=False)
RegisterWait = _declare("RegisterWaitForSingleObject", BOOL, c_void_p, HANDLE, c_void_p, c_void_p, DWORD, DWORD)

CreateNamedPipe = _declare("CreateNamedPipeW", HANDLE, LPCWSTR, *[DWORD] * 6, c_void_p)
CreateFile = _declare("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
ReadFile = _declare("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, checked=False)
GetOverlappedResult = _declare("GetOverlappedResult", BOOL, HANDLE, c_void_p, c_void_p, BOOL, checked=False)
CancelIo = _declare("CancelIoEx", BOOL, HANDLE, c_void_p, checked=False)

CreateJob = _declare("CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
SetJobInformation = _declare("SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
QueryJobInformation = _declare("QueryInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
TerminateJob = _declare("TerminateJobObject", BOOL, HANDLE, UINT, checked=False)

InitializeAttributes = _declare(
    "InitializeProcThreadAttributeList", BOOL, c_void_p, DWORD, DWORD, c_void_p, checked=False
)
UpdateAttribute = _declare(
    "UpdateProcThreadAttribute", BOOL, c_void_p, DWORD, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
DeleteAttributes = _declare("DeleteProcThreadAttributeList", None, c_void_p, checked=False)
CreateProcess = _declare(
    "CreateProcessW", BOOL, LPCWSTR, LPWSTR, c_void_p, c_void_p, BOOL, DWORD, c_void_p, LPCWSTR, c_void_p, c_void_p
)
GetExitCode = _declare("GetExitCodeProcess", BOOL, HANDLE, c_void_p)
SuspendThread = _declare("SuspendThread", DWORD, HANDLE, checked=False)
ResumeThread = _declare("ResumeThread", DWORD, HANDLE, checked=False)

SetErrorMode = _declare("SetErrorMode", UINT, UINT, checked=False)
GetMemoryStatus = _declare("GlobalMemoryStatusEx", BOOL, c_void_p)


def wait(handles: list[int], seconds: float | None) -> int | None:
    """The first of at most 64 handles that is signalled; None if none is in time."""
    milliseconds = INFINITE if seconds is None else max(0, int(seconds * 1000 + 0.999))
    place: int = WaitForMultipleObjects(len(handles), (HANDLE * len(handles))(*handles), False, milliseconds)
    if place == INFINITE:
        raise ctypes.WinError(ctypes.get_last_error())
    return handles[place] if place < len(handles) else None


class Overlapped(ctypes.Structure):
    _fields_ = [("status", c_size_t), ("count", c_size_t), ("offset", c_uint64), ("event", HANDLE)]


class StartupInfo(ctypes.Structure):
    """STARTUPINFOEXW."""

    _fields_ = [
        ("size", DWORD),
        ("names", LPWSTR * 3),
        ("window", DWORD * 7),
        ("flags", DWORD),
        ("show", WORD * 2),
        ("reserved", c_void_p),
        ("standard_handles", HANDLE * 3),
        ("attributes", c_void_p),
    ]


class ProcessInformation(ctypes.Structure):
    _fields_ = [("process", HANDLE), ("thread", HANDLE), ("pid", DWORD), ("thread_id", DWORD)]


class JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    KIND = 9
    _fields_ = [
        ("times", c_uint64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
        ("io", c_uint64 * 6),
        ("memory", c_size_t * 4),
    ]


class JobAccounts(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    KIND = 1
    _fields_ = [("times", c_uint64 * 4), ("faults", DWORD), ("total", DWORD), ("active", DWORD), ("ended", DWORD)]


class MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = [
        ("size", DWORD),
        ("load", DWORD),
        ("physical", c_uint64 * 2),
        ("commit_limit", c_uint64),
        ("commit_left", c_uint64),
        ("virtual", c_uint64 * 3),
    ]
