"""Turns a call into a request, and an answer into the call's outcome. None of it runs on the event loop."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from envherd._async import pieces
from envherd._async.loops import settle
from envherd._async.orders import EnvCall
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling

# It follows the pickle of a short result that holds only data. `pickle.loads` stops before it.
PLAIN = b"!"


def name_prefix(call: EnvCall) -> bytes:
    """What a request begins with."""
    return f"{call.name}\0".encode()


def _dumps_at_once(value: object, what: str, prefix: bytes) -> bytes:
    return prefix + pickling.dumps(value, what)


class CallCodec:
    """Does small work at once, and leaves large work to a helper thread, so that the other envs are still served."""

    def __init__(self, post: Callable[[EnvCall], None]) -> None:
        self._post = post
        # One, because each busy thread more would add to the event loop's wait for the GIL.
        self._helper = ThreadPoolExecutor(1, "envherd-pickling")

    def encode(self, call: EnvCall) -> bool:
        """Whether the call has its `request` now. If not, it has failed, or is posted again once it has."""
        if call.request is None:
            if pieces.is_small((call.args, call.kwargs)):
                self._pickle(call, _dumps_at_once)
            else:
                self._helper.submit(self._encode_large, call)
                return False
        return call.request is not None

    def _encode_large(self, call: EnvCall) -> None:
        if not call.future.cancelled():
            self._pickle(call, pieces.dumps)
        if call.request is not None:
            self._post(call)

    def _pickle(self, call: EnvCall, dumps: Callable[[object, str, bytes], bytes]) -> None:
        try:
            call.request = dumps((call.args, call.kwargs), f"the call of {call.name}", name_prefix(call))
        except Exception as error:
            settle(call.future, error=error)

    def succeed(self, call: EnvCall, answer: deque[Payload]) -> None:
        if len(answer) == 1:
            self._unpickle(call, answer)
        else:
            self._helper.submit(self._unpickle, call, answer)

    def _unpickle(self, call: EnvCall, answer: deque[Payload]) -> None:
        if call.future.cancelled():
            return
        try:
            result = pickle.loads(answer[0]) if len(answer) == 1 else pieces.loads(answer)
        except BaseException as error:
            problem = pickle.UnpicklingError(
                f"the result of {call.name} cannot be unpickled here ({error!r}). "
                "Return plain data, or classes that this process can import."
            )
            problem.__cause__ = error
            settle(call.future, error=problem)
        else:
            settle(call.future, result)

    def close(self) -> None:
        """Returns once every call that it was given has been settled or posted."""
        self._helper.shutdown()
