"""How actions reach the workers, and results come back. `open_transport` chooses by what the back end has."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.lockstep import LockstepSignal
from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.requests import Request
from envherd._vector.buffers import infos
from envherd._vector.buffers.info_table import SharedInfoReader
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.layout import STEP, STEP_ALL, STEP_PARTS, Extras, Layout, first_byte
from envherd._vector.buffers.leaves import is_array
from envherd._vector.buffers.step_buffer import Array, StepBuffer
from envherd._vector.engine.placement import Placement


class Transport:
    """Everything travels in requests and replies, as it must on Ray.

    There are two buffers. `current` holds the last results that were complete, and new ones go into the other, so
    a worker that dies mid-step cannot spoil the last good observation.

    Attributes:
        signal: set while nothing but lockstep signals has been sent.
        listeners: by name, what takes the values that workers attach to their replies, by env.
    """

    def __init__(self, group: WorkerGroup, placement: Placement, layout: Layout, buffers: list[StepBuffer]) -> None:
        self._group = group
        self._placement = placement
        self.layout = layout
        self._buffers = buffers
        self.current = buffers[0]
        self._spare = 1
        self.signal: LockstepSignal | None = None
        self.listeners: dict[str, Callable[[dict[int, Any]], None]] = {}
        space = layout.action_space
        self.batch_shape = (layout.num_envs, *(space.shape or ())) if space is not None and is_array(space) else None

    def requests(self, operation: int, envs: Sequence[int], values: Any) -> list[tuple[Request, list[int]]]:
        """The unsent request for each worker that holds some of `envs`, and which those are."""
        what = "the actions" if operation == STEP else "the reset options"
        start = bytes([first_byte(operation, self._spare)])
        shared_id = self._group.requests.new_id()
        result = []
        for worker, places in self._placement.by_worker(envs).items():
            members = [envs[place] for place in places]
            # One array pickles much faster than its rows.
            share = values[places] if isinstance(values, ndarray) else [values[place] for place in places]
            payload = start + pickling.dumps((members, share), what)
            result.append((Request(worker, shared_id, payload, restart_on_error=True, weight=len(members)), members))
        return result

    def write_actions(self, actions: Any, is_whole: bool, nested: bool) -> int | None:
        """Prepare a step of every env by `signal`, and return its code; or None if that cannot be done.

        `is_whole` says that the actions are an array of `batch_shape`. For `nested`, see `ActionBuffer.write_parts`.
        """
        return None

    def receive(
        self, answers: Sequence[Payload], report: StepInfos | None, signalled: bool = False
    ) -> StepInfos | None:
        """Put the replies' infos into `report`, or a new one, and the rest of them into the spare buffer."""
        buffer = self._buffers[self._spare]
        for answer in filter(None, answers):
            extras: Extras = pickle.loads(answer)
            tables, final_infos, final_observations, pickles, rows, attached = extras
            for name, values in attached.items():
                self.listeners[name](values)
            if tables or final_observations:
                report = report or StepInfos()
                infos.join(report.infos, tables)
                infos.join(report.final_infos, final_infos)
                infos.join(report.final_observations, final_observations)
            for env, data in pickles.items():
                buffer.pickles[env] = data
            if rows is not None:
                for array, data in zip(buffer.all_arrays, rows[1], strict=True):
                    array[rows[0]] = np.frombuffer(data, array.dtype).reshape(len(rows[0]), *array.shape[1:])
        return report

    def commit_quiet(self) -> StepInfos | None:
        """`receive` and `commit` in one, for a lockstep signal that got no reply."""
        raise NotImplementedError

    def commit(self, envs: Sequence[int] | None) -> None:
        """Make the new results of `envs`, or of all, the current ones."""
        if envs is None:
            self.current = self._buffers[self._spare]
            self._spare = 1 - self._spare
        else:
            self.current.copy_rows(self._buffers[self._spare], envs)


class SharedMemoryTransport(Transport):
    """Workers write into the caller's buffers. A step of every env needs no request, and mostly no reply."""

    def __init__(self, group: WorkerGroup, placement: Placement, layout: Layout) -> None:
        block, memory = group.share(layout.size)
        super().__init__(group, placement, dataclasses.replace(layout, block=block), layout.buffers(memory))
        self._infos = SharedInfoReader(memory, layout.infos_offset, layout.num_envs)
        self._action_buffers: dict[np.dtype[Any], tuple[Array, int]] = {}
        self._actions = layout.actions(memory)
        for operation, actions in enumerate(self._actions.whole, STEP_ALL):
            self._action_buffers.setdefault(actions.dtype, (actions, first_byte(operation, 0)))

    def write_actions(self, actions: Any, is_whole: bool, nested: bool) -> int | None:
        if self.signal is None:
            if not self._actions.rooms:
                return None
            self.signal = self._group.lockstep()
            if self.signal is None:  # a worker is busy, and may have yet to read its last actions
                return None
        if is_whole and (found := self._action_buffers.get(actions.dtype)) is not None:
            room, code = found
            room[...] = actions
            return code | self._spare
        return first_byte(STEP_PARTS, self._spare) if self._actions.write_parts(actions, nested) else None

    def receive(
        self, answers: Sequence[Payload], report: StepInfos | None, signalled: bool = False
    ) -> StepInfos | None:
        shared = self._infos.read() if signalled and self._infos.listed else None
        if not answers or (report := super().receive(answers, report)) is None:
            return shared or report
        if signalled:
            self._infos.learn(report.infos)
        if shared is not None:
            infos.join(report.infos, shared.infos)
        return report

    def commit_quiet(self) -> StepInfos | None:
        self.current = self._buffers[self._spare]
        self._spare = 1 - self._spare
        return self._infos.read() if self._infos.listed else None


def open_transport(group: WorkerGroup, placement: Placement, layout: Layout, shared: bool) -> Transport:
    if shared and group.shares_memory:
        return SharedMemoryTransport(group, placement, layout)
    return Transport(group, placement, layout, [layout.private_buffer(layout.num_envs) for _ in range(2)])
