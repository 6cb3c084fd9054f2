"""Runtimes that a fork leaves broken once they have started, since their threads or their device stay behind."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from envherd._program.reach import Reach
from envherd._program.traits import Trait, having
from envherd._runtime import system


class Runtime(NamedTuple):
    """`is_used` says whether some code can call into it."""

    name: str
    has_started: Callable[[], bool]
    is_used: Callable[[Reach], bool]


def _jax_has_started() -> bool:
    # JAX's public ways to ask would start it. A test fails if this private one changes.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(getattr(bridge, "backends_are_initialized", lambda: True)())


def _cuda_has_started() -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return True
    # The driver opens its device as it starts, for any library. Under WSL2 that is /dev/dxg.
    return any(map(system.machine.has_open, ("/dev/nvidia-uvm", "/dev/dxg")))


def _uses_cuda(code: Reach) -> bool:
    """Most workers use torch on the CPU alone, so look for its name of the device, and for what lies there."""
    if any(name.partition(":")[0] == "cuda" for name in code.names):
        return True
    if not code.packages().isdisjoint(having(Trait.CUDA)):
        return True
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    devices = [each for each in code.objects.values() if type(each) is torch.device]
    devices += [each.device for each in code.objects.values() if issubclass(type(each), torch.Tensor)]
    return any(device.type == "cuda" for device in devices)


def _grpc_has_started() -> bool:
    grpc = sys.modules.get("grpc")
    if grpc is None:
        return False
    kinds = {grpc.Channel, grpc.Server, grpc.aio.Channel, grpc.aio.Server}
    return any(not kinds.isdisjoint(kind.__mro__) for kind in set(map(type, gc.get_objects())))


_RUNTIMES = (
    Runtime("JAX", _jax_has_started, lambda code: not code.packages().isdisjoint(("jax", "jaxlib"))),
    Runtime("CUDA", _cuda_has_started, _uses_cuda),
    Runtime("gRPC", _grpc_has_started, lambda code: "grpc" in code.packages()),
)


def started() -> list[Runtime]:
    return [runtime for runtime in _RUNTIMES if runtime.has_started()]


def do_without_threads(pools: Any, blas_threads: int) -> None:
    """In a fork, which OpenMP's threads did not survive, so that it would wait for them. `pools` is threadpoolctl's."""
    pools.limit(limits={"blas": blas_threads, "openmp": 1})
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


def debugger_is_attached() -> bool:
    """Whether pydevd is, which debugpy and PyCharm use. It makes each forked child wait for a client of its own."""
    pydevd = sys.modules.get("pydevd")
    return pydevd is not None and pydevd.get_global_debugger() is not None
