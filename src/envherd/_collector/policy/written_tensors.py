"""Notices a `policy_fn` that loads its weights into the learner's own network, which a thread must not do.

Either of two things shows it: the program publishes a tensor that `policy_fn` writes to, or such a tensor changes
outside the policy. The program waits for the first batch, so all that changes during that one is the policy's doing.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from envherd._collector.policy.weights import Encoded, address
from envherd._program.reach import Reach
from envherd._program.walk import is_a
from envherd._runtime.serialization.arrays import is_instance


def _shared_network(observed: str) -> ValueError:
    return ValueError(
        f"policy_fn loads its weights into {observed}. With lag, the policy runs in a thread while you learn, so each "
        "would overwrite the other's weights. Give the policy a network of its own: make "
        "`actor = copy.deepcopy(agent)` once, and use `actor` in policy_fn and `act`."
    )


def _versions(tensors: list[Any]) -> list[tuple[Any, int]]:
    """Torch counts each tensor's changes in `_version`, and has no public way to read it."""
    return [(tensor, tensor._version) for tensor in tensors]


class WrittenTensors:
    """The tensors that `policy_fn` writes to. Torch counts the writes to each, so no values are compared."""

    def __init__(self) -> None:
        self._tensors: list[Any] | None = None
        # Those that only `policy_fn` writes, with their versions as the thread has left them.
        self._left: list[tuple[Any, int]] = []
        self._is_first_batch = True

    def watching(self, policy_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return functools.partial(self._call, policy_fn)

    def _call(self, policy_fn: Callable[[Any], Any], weights: Any) -> Any:
        torch = sys.modules.get("torch")
        if self._tensors is not None or torch is None:
            act = policy_fn(weights)
            self._changed()  # these changes are its own
            return act
        found = Reach([policy_fn]).objects.values()
        before = _versions([each for each in found if is_a(each, torch.Tensor) and not each.is_inference()])
        act = policy_fn(weights)
        self._tensors = [tensor for tensor, version in before if tensor._version != version]
        self._left = _versions(self._tensors)
        return act

    def _changed(self) -> list[Any]:
        """The watched tensors that have been written to since the last call of this."""
        before, self._left = self._left, _versions([tensor for tensor, _ in self._left])
        return [tensor for (tensor, old), (_, new) in zip(before, self._left, strict=True) if old != new]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around each batch in the thread. It refuses before `policy_fn` can undo an update."""
        refusal = "tensors that your program changes too"
        if self._changed():
            raise _shared_network(refusal)
        yield
        if self._is_first_batch:
            self._is_first_batch = False
            self._left = [(tensor, version) for tensor, version in self._left if tensor._version == version]
        # `act` may update a buffer only now and then, so during a batch only the parameters tell.
        if any(is_instance(each, "torch.nn", "Parameter") for each in self._changed()):
            raise _shared_network(refusal)

    def check(self, published: Encoded) -> None:
        if not published.addresses.isdisjoint(map(address, self._tensors or ())):
            raise _shared_network("the very tensors that you publish")
