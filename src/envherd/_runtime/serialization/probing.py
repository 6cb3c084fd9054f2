"""Loads an env's spaces in the caller, also where their classes exist only once such an env has been built."""

from __future__ import annotations

import contextlib
import logging
import pickle
from collections.abc import Callable
from typing import Any

from envherd._runtime.serialization.unpicklable import without_frames

_LACKING = (AttributeError, ImportError)


def load_spaces(data: Any, *factories: Callable[[], Any]) -> Any:
    """Unpickle what a worker says of the envs that it has built with `factories`.

    A factory may extend `sys.path`, or define a class of which `late_classes` can send no copy. Gymnasium's
    AsyncVectorEnv never meets this, for it always builds one env in the caller. Here that is done only when it has
    proved necessary.
    """
    try:
        return pickle.loads(data)
    except _LACKING as error:
        lack = without_frames(error)
    logging.getLogger("envherd").info("envherd builds and closes an env in this process, to load its spaces: %s", lack)
    cause: Exception = lack
    try:
        for make_env in factories:
            make_env().close()
            with contextlib.suppress(*_LACKING):
                return pickle.loads(data)
    except Exception as error:
        cause = error
    raise pickle.UnpicklingError(
        f"an env's spaces or metadata use code that its worker has and this process lacks ({lack}), and to build the "
        "env here did not help. Import that code in your program, or wrap the env to give it plain spaces."
    ) from cause
