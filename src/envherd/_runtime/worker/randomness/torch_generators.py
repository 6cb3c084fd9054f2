"""Torch's global generators, on the CPU and on each kind of device.

Nothing here imports torch. Until something else does, a seed or a state waits here, and is the generators' state.
Nothing here starts a device either, except to put back states that were taken from it. Until CUDA or XPU has started,
torch only queues the latest seeding, and that queue is their state.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envherd._runtime.worker import imports

# The keys of a stored state that are torch's.
_KEYS = ("torch", "torch_seed", "cuda", "xpu", "mps")
# The stored state that torch is to get once it is imported. It is replaced, and never changed in place.
waiting: Mapping[str, Any] = {}


class Saved(NamedTuple):
    """For `load` in this process. By kind, `devices` has a list of states, or the queue's attributes as a dict."""

    cpu: Any
    devices: dict[str, Any]


class _Mps:
    """`torch.mps` has one generator and no queue. This gives it the interface of `torch.cuda` and `torch.xpu`."""

    def __init__(self, mps: Any) -> None:
        self._mps = mps
        self.manual_seed_all = mps.manual_seed
        self.seed_all = mps.seed

    def is_initialized(self) -> bool:
        return True

    def get_rng_state_all(self) -> list[Any]:
        return [self._mps.get_rng_state()]

    def set_rng_state_all(self, states: list[Any]) -> None:
        self._mps.set_rng_state(states[0])


@functools.cache
def _devices(torch: Any) -> dict[str, Any]:
    """The module of each kind of device that this torch was built for."""
    found = {}
    if torch.backends.cuda.is_built():
        found["cuda"] = torch.cuda
    if hasattr(torch, "xpu") and torch.xpu._is_compiled():  # `is_available` would start the driver
        found["xpu"] = torch.xpu
    if hasattr(torch, "mps") and torch.backends.mps.is_built():
        found["mps"] = _Mps(torch.mps)
    return found


def _queue(device: Any) -> dict[str, Any]:
    """Private to torch: no public function reads the queue without starting the device."""
    return getattr(getattr(device, "_lazy_seed_tracker", None), "__dict__", {})


def imported() -> Any:
    """Torch, or None if it has not been imported."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "default_generator") else None


def as_tensor(state: Any) -> Any:
    """A generator's stored state, as torch takes it."""
    return sys.modules["torch"].from_numpy(np.array(state, np.uint8))


def save() -> Saved | Mapping[str, Any]:
    if (torch := imported()) is None:
        return waiting
    devices = {}
    for kind, device in _devices(torch).items():
        devices[kind] = device.get_rng_state_all() if device.is_initialized() else dict(_queue(device))
    return Saved(torch.default_generator.get_state(), devices)


def stored() -> dict[str, Any]:
    """What `save` gives, as plain data and arrays. A device that has not started is left out."""
    saved = save()
    if not isinstance(saved, Saved):
        return dict(saved)
    started = {kind: states for kind, states in saved.devices.items() if isinstance(states, list)}
    return {"torch": saved.cpu.numpy(), **{kind: [each.numpy() for each in started[kind]] for kind in started}}


def load(saved: Saved | Mapping[str, Any]) -> None:
    """Put back what `save` gave."""
    global waiting
    if isinstance(saved, Saved):
        _load_saved(sys.modules["torch"], saved)
    elif (torch := imported()) is not None:
        _load_stored(torch, saved)  # another owner has imported it since
    else:
        waiting = saved


def set_stored(states: Mapping[str, Any]) -> None:
    """Put back what `stored` gave, now or as soon as torch is imported. Other keys are ignored."""
    global waiting
    if (torch := imported()) is not None:
        _load_stored(torch, states)
    else:
        waiting = {key: states[key] for key in _KEYS if key in states}
        imports.install_for("torch")
        imports.when_imported("torch", _end_waiting)


def _end_waiting() -> None:
    if waiting and (torch := imported()) is not None:
        _load_stored(torch, waiting)


def _load_saved(torch: Any, saved: Saved) -> None:
    torch.default_generator.set_state(saved.cpu)
    for kind, states in saved.devices.items():
        device = _devices(torch)[kind]
        if isinstance(states, list):
            device.set_rng_state_all(states)
        elif not device.is_initialized():
            _queue(device).update(states)
        else:  # another owner has started it since
            device.seed_all()  # at random, as a start does
            for seeding, _ in filter(None, states.get("call_order", ())):
                seeding()


def _load_stored(torch: Any, states: Mapping[str, Any]) -> None:
    generator = torch.default_generator
    if "torch" in states:
        generator.set_state(as_tensor(states["torch"]))
    elif states.get("torch_seed") is not None:
        generator.manual_seed(states["torch_seed"])
    else:
        generator.seed()  # at random, as an import does
    for kind, device in _devices(torch).items():
        # A device with no state has not drawn since it was seeded, together with the CPU.
        device.manual_seed_all(generator.initial_seed())
        if kind in states and (count := getattr(torch, kind).device_count()):
            if not device.is_initialized():
                device.init()  # or the states would be queued behind the seeding, and reach whichever owner starts it
            device.set_rng_state_all([as_tensor(each) for each in states[kind][:count]])
