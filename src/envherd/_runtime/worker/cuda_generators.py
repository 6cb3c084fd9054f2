"""Torch's generators on CUDA devices. Nothing here starts CUDA, except to put back states that were taken from it.

Until CUDA has started, torch only queues the latest seeding. That queue then is the generators' state.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np


class Saved(NamedTuple):
    """Each device's state if CUDA had started, and otherwise the attributes of the queue."""

    states: list[Any] | None
    queue: dict[str, Any]


@functools.cache
def _is_built(torch: Any) -> bool:
    return bool(torch.backends.cuda.is_built())


def _cuda() -> Any:
    """`torch.cuda`, if a torch that has it has been imported."""
    torch: Any = sys.modules.get("torch")
    return torch.cuda if hasattr(torch, "backends") and _is_built(torch) else None


def _queue(cuda: Any) -> dict[str, Any]:
    """Private to torch: no public function reads the queue without starting CUDA."""
    return getattr(getattr(cuda, "_lazy_seed_tracker", None), "__dict__", {})


def seed(value: int) -> None:
    if (cuda := _cuda()) is not None:
        cuda.manual_seed_all(value)


def save() -> Saved | None:
    """For `load` in this process."""
    if (cuda := _cuda()) is None:
        return None
    return Saved(cuda.get_rng_state_all(), {}) if cuda.is_initialized() else Saved(None, dict(_queue(cuda)))


def load(saved: Saved) -> None:
    cuda = _cuda()
    if saved.states is not None:
        cuda.set_rng_state_all(saved.states)
    elif not cuda.is_initialized():
        _queue(cuda).update(saved.queue)
    else:  # another owner has started it since
        cuda.seed_all()  # at random, as a start does
        for seeding, _ in filter(None, saved.queue.get("call_order", ())):
            seeding()


def states() -> list[Any] | None:
    """As arrays, one for each device; None unless CUDA has started."""
    saved = save()
    return None if saved is None or saved.states is None else [state.numpy() for state in saved.states]


def set_states(arrays: list[Any]) -> None:
    """For as many devices as there are here."""
    cuda = _cuda()
    if cuda is not None and cuda.is_available():
        cuda.init()  # or they would be queued behind the seeding, and reach whichever owner starts it
        cuda.set_rng_state_all(
            [sys.modules["torch"].from_numpy(np.array(each)) for each in arrays[: cuda.device_count()]]
        )
