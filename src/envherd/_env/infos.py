"""An info as it travels in a message. In the step buffer it is a row instead: see `_vector/buffers/schemas.py`."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from typing import Any

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Call


def repr_without_address(value: object) -> str:
    """An address would differ from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def pickled_info(info: Any, describe: Callable[[Any], str] = repr_without_address) -> bytes:
    """An info that nobody may look at must not fail an episode, so a value that cannot be pickled is described."""
    try:
        return pickling.dumps(info)
    except pickle.PicklingError:
        if not isinstance(info, dict):
            return pickle.dumps(describe(info))
        return pickle.dumps({key: Call(pickle.loads, pickled_info(value, describe)) for key, value in info.items()})
