"""Calls of envs' other methods, and the making of settings."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.group import WorkerGroup
from envherd._vector.engine.history import History, packed_setting
from envherd._vector.engine.placement import Placement
from envherd._vector.replay.episodes import Setting
from envherd._vector.service import CallResult


class _Call(NamedTuple):
    """One env's. `pickled` must outlive the request, for it holds what is shared with the worker."""

    env: int
    pickled: pickling.PickledCode
    setting: Setting | None


def _remember(history: History, calls: list[_Call], answer: Payload) -> None:
    results: list[CallResult] = pickle.loads(answer)
    for call, result in zip(calls, results, strict=True):
        history.called(call.env, call.setting, result.changes)


class Calls:
    """One call for each of some envs, sent as soon as this is made.

    What a call did is remembered when its worker answers, whether or not anyone still waits for that.
    """

    def __init__(
        self,
        group: WorkerGroup,
        placement: Placement,
        history: History,
        stage: str,
        envs: Sequence[int],
        values: Sequence[Any],
        setting: tuple[str, str] | None,
    ) -> None:
        """With the kind and the name of a `setting`, `values` are its values. Otherwise each is an `Operation`."""
        self._group = group
        self._history = history
        distinct = {id(value): value for value in values}  # so that each is pickled once
        pickles = {key: group.pack(value, f"an argument of {stage}") for key, value in distinct.items()}
        calls = []
        for env, value in zip(envs, values, strict=True):
            pickled = pickles[id(value)]
            calls.append(_Call(env, pickled, None if setting is None else packed_setting(*setting, value, pickled)))
        self._places = placement.by_worker(envs)
        self._calls = [[calls[place] for place in places] for places in self._places.values()]
        arguments = [
            (stage, [(call.env, call.pickled.for_worker()) for call in share], *(setting or ()))
            for share in self._calls
        ]
        self.requests = group.submit_calls(list(self._places), "make_settings" if setting else "apply", arguments)
        for request, share in zip(self.requests, self._calls, strict=True):
            request.on_answer = functools.partial(_remember, history, share)

    def results(self) -> list[object]:
        """Once every request has its answer: the results, in the order of the envs that were given."""
        found: dict[int, CallResult] = {}
        for request in self.requests:
            found.update(zip(self._places[request.worker], pickle.loads(request.answer or b""), strict=True))
        return [pickling.loads(found[place].value) for place in range(len(found))]

    def abandon(self) -> None:
        """Stop waiting, after an error, a timeout or Ctrl-C."""
        for request, share in zip(self.requests, self._calls, strict=True):
            if request.answer is not None:
                continue
            failure = request.failure
            if failure is None:
                request.abandoned = True
                continue
            self._group.requests.cancel([request])
            envs = [call.env for call in share]
            if failure.raised is not None and failure.place.item in envs:
                for call in share[: envs.index(failure.place.item)]:  # those that came before the one that raised
                    self._history.called(call.env, call.setting, None)
