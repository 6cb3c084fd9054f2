"""Calls of envs' other methods."""

from __future__ import annotations

from collections.abc import Sequence

from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.group import WorkerGroup
from envherd._vector.engine.placement import Placement
from envherd._vector.service import Operation


class Calls:
    """One operation for each of some envs, sent as soon as this is made."""

    def __init__(
        self, group: WorkerGroup, placement: Placement, stage: str, envs: Sequence[int], operations: Sequence[Operation]
    ) -> None:
        distinct = {id(each): each for each in operations}
        pickled = {key: group.pack(each, f"an argument of {stage}") for key, each in distinct.items()}
        pickles = [pickled[id(each)] for each in operations]
        self._pickles = pickles  # they must outlive the requests
        self._places = placement.by_worker(envs)
        arguments = [
            (stage, [(envs[at], pickles[at].for_worker()) for at in places]) for places in self._places.values()
        ]
        self.requests = group.submit_calls(list(self._places), "apply", arguments)

    def results(self) -> list[object]:
        """Once every request has its answer: the results, in the order of the operations."""
        found: dict[int, bytes] = {}
        for request in self.requests:
            found.update(zip(self._places[request.worker], pickling.loads(request.answer or b""), strict=True))
        return [pickling.loads(found[place]) for place in range(len(found))]
