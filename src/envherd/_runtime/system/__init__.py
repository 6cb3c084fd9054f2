"""The platform, behind one small interface. Nothing else in envherd asks which system it runs on.

`ENVHERD_PORTABLE=1` makes Linux take the path that macOS takes.
"""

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
    "usable_cores",
    "yield_core",
]
