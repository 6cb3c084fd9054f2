"""The platform, behind one small interface. Nothing else in envherd asks which system it runs on.

`ENVHERD_PORTABLE=1` makes Linux take the path that macOS takes.
"""

import sys

if sys.platform == "win32":
    from envherd._runtime.system.windows.exits import describe_exit
    from envherd._runtime.system.windows.launcher import launch, socket_pair
    from envherd._runtime.system.windows.machine import (
        DESCRIPTORS_PER_WORKER,
        out_of_memory_kills,
        pin,
        resource_limits,
        usable_cores,
        yield_core,
    )
    from envherd._runtime.system.windows.memory import MemoryFile
    from envherd._runtime.system.windows.worker import attach, on_interrupt
else:
    from socket import socketpair as socket_pair

    from envherd._runtime.system.posix import (
        DESCRIPTORS_PER_WORKER,
        MemoryFile,
        attach,
        describe_exit,
        launch,
        on_interrupt,
        out_of_memory_kills,
        pin,
        resource_limits,
        usable_cores,
        yield_core,
    )

__all__ = [
    "DESCRIPTORS_PER_WORKER",
    "MemoryFile",
    "attach",
    "describe_exit",
    "launch",
    "on_interrupt",
    "out_of_memory_kills",
    "pin",
    "resource_limits",
    "socket_pair",
    "usable_cores",
    "yield_core",
]
