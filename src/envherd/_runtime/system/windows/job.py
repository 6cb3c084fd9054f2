"""One process and all that it starts, held in a Job object that ends them when its handle closes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from ctypes import byref, sizeof
from ctypes.wintypes import DWORD, HANDLE

from envherd._runtime.system.windows import api

assert sys.platform == "win32"

_KILL_ON_CLOSE = 0x2000
_NO_CRASH_DIALOG = 0x400
_HANDLE_LIST = 0x20002
_JOB_LIST = 0x2000D
_UNICODE_ENVIRONMENT = 0x400
_EXTENDED_STARTUP_INFO = 0x80000
_NO_BUSY_CURSOR = 0x80


def _interpreter(executable: str) -> tuple[str, dict[str, str]]:
    """The program that really runs `executable`, and the variables that make it behave as that.

    A virtualenv's python.exe only starts the real one as its child, whose pid and handles we need.
    python.exe stands in for pythonw.exe so that simulators inherit its hidden console, and open none.
    """
    real = getattr(sys, "_base_executable", None) or executable
    if sys.prefix == sys.base_prefix or not os.path.isfile(real):
        real = executable
    variables = {} if real == executable else {"__PYVENV_LAUNCHER__": executable}
    folder, name = os.path.split(real)
    with_console = os.path.join(folder, name.lower().replace("pythonw", "python"))
    return with_console if "pythonw" in name.lower() and os.path.isfile(with_console) else real, variables


def _environment_block(variables: dict[str, str]) -> ctypes.Array[ctypes.c_wchar]:
    folded = {name.upper(): value for name, value in variables.items()}  # names have no case here
    for name, value in folded.items():
        if "=" in name[1:] or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set to {value!r} in the environment")
    return ctypes.create_unicode_buffer("".join(f"{name}={folded[name]}\0" for name in sorted(folded)))


class JobObject:
    """A Python process that is born in its job: at no moment could it outlive the caller.

    It has a console of its own with no window, which also keeps the caller's Ctrl-C away from it.

    Attributes:
        process, main_thread: handles.
    """

    def __init__(self, command: list[str], variables: dict[str, str], folder: str, handles: list[int]) -> None:
        """It inherits `handles` and no others. The first three are its stdin, stdout and stderr."""
        program, launcher_variables = _interpreter(command[0])
        made = api.ProcessInformation()
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as afterwards:
            self._job: int = api.CreateJob(None, None)
            undo.callback(api.CloseHandle, self._job)
            limits = api.JobLimits(flags=_KILL_ON_CLOSE | _NO_CRASH_DIALOG)
            api.SetJobInformation(self._job, limits.KIND, byref(limits), sizeof(limits))

            size = ctypes.c_size_t()
            api.InitializeAttributes(None, 2, 0, byref(size))
            attributes = ctypes.create_string_buffer(size.value)
            api.InitializeAttributes(attributes, 2, 0, byref(size))
            afterwards.callback(api.DeleteAttributes, attributes)
            lists = {_HANDLE_LIST: (HANDLE * len(handles))(*handles), _JOB_LIST: (HANDLE * 1)(self._job)}
            for kind, values in lists.items():
                api.UpdateAttribute(attributes, 0, kind, values, sizeof(values), None, None)
            startup = api.StartupInfo(
                size=sizeof(api.StartupInfo),
                flags=subprocess.STARTF_USESTDHANDLES | _NO_BUSY_CURSOR,
                standard_handles=(HANDLE * 3)(*handles[:3]),
                attributes=ctypes.addressof(attributes),
            )
            line = ctypes.create_unicode_buffer(subprocess.list2cmdline([program, *command[1:]]))
            block = _environment_block({**variables, **launcher_variables})
            flags = subprocess.CREATE_NO_WINDOW | _UNICODE_ENVIRONMENT | _EXTENDED_STARTUP_INFO
            for handle in handles:
                os.set_handle_inheritable(handle, True)
                afterwards.callback(os.set_handle_inheritable, handle, False)
            api.CreateProcess(program, line, None, None, True, flags, block, folder, byref(startup), byref(made))
            undo.pop_all()
        self.pid: int = made.pid
        self.process: int = made.process
        self.main_thread: int = made.thread

    def kill(self) -> None:
        api.TerminateJob(self._job, 1)

    def exit_code(self) -> int:
        code = DWORD()
        api.GetExitCode(self.process, byref(code))
        return code.value

    def await_end(self, seconds: float) -> None:
        """Wait until the job holds no process."""
        accounts = api.JobAccounts()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            api.QueryJobInformation(self._job, accounts.KIND, byref(accounts), sizeof(accounts), None)
            if not accounts.active:
                return
            time.sleep(0.002)

    def close(self) -> None:
        for handle in (self._job, self.process, self.main_thread):
            api.CloseHandle(handle)
