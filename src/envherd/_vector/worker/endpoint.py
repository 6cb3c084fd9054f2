"""The worker's end of a transport: turns requests into calls of an `EnvRunner`, and its results into replies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import Status
from envherd._runtime.serialization import pickling
from envherd._vector.buffers.info_table import SharedInfoWriter
from envherd._vector.buffers.layout import RESET, STEP_ALL, STEP_PARTS, Layout, first_byte
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.totals import TotalsWriter


class Endpoint:
    """One worker's end.

    Attributes:
        stage: the last that it wrote to the status. Whoever writes another clears it.
        afterwards: each is called with the envs that a request has stepped or reset, before the reply is made.
    """

    def __init__(self, runner: EnvRunner, layout: Layout, status: Status) -> None:
        self._runner = runner
        self._layout = layout
        self._status = status
        self.stage = ""
        self.afterwards: list[Callable[[Sequence[int]], None]] = []
        envs = runner.envs
        self._totals = (
            TotalsWriter(runner.slots, envs.start if layout.block is None else 0) if layout.totals_size else None
        )
        # By a lockstep signal's byte: the writer, and what gives these envs' actions.
        self._signals: dict[int, tuple[StepWriter, Callable[[], Any]]] = {}
        if layout.block is None:
            self.infos = InfoWriter()
            self._writers = [StepWriter(layout.private_buffer(len(envs)), envs, envs.start, self.infos)] * 2
            return
        memory = layout.block.open()
        self._table = SharedInfoWriter(memory, layout.infos_offset, layout.num_envs, envs)
        self.infos = InfoWriter(self._table)
        self._writers = [StepWriter(buffer, envs, 0, self.infos) for buffer in layout.buffers(memory)]
        actions = layout.actions(memory)
        readers = {STEP_PARTS: actions.reader(envs), **dict(enumerate(actions.whole_readers(envs), STEP_ALL))}
        for operation, read in readers.items():
            for place, writer in enumerate(self._writers):
                self._signals[first_byte(operation, place)] = writer, read

    def handle(self, request: Payload) -> bytes:
        signalled = self._signals.get(request[0])
        infos = self.infos
        try:
            if signalled is None:
                infos.begin(lockstep=False)
                return self._handle_listed(request)
            if not infos.idle:
                infos.begin(lockstep=True)
            if self._table.used:
                self._table.clear()
            if self.stage != "step":
                self.stage = self._status.stage = "step"
            writer, read_actions = signalled
            self._runner.step(read_actions(), writer)
            if self._totals is not None:
                self._totals.write(writer.buffer, self._runner.envs)
            for action in self.afterwards:
                action(self._runner.envs)
        except BaseException:
            self.stage = ""
            infos.finish()
            raise
        return b"" if infos.idle else infos.finish()

    def _handle_listed(self, request: Payload) -> bytes:
        """A reset or a step of the envs that the request lists."""
        resetting = request[0] >> 1 == RESET
        writer = self._writers[request[0] & 1]
        self.stage = self._status.stage = "reset" if resetting else "step"
        envs, values = pickling.loads(memoryview(request)[1:])
        rows = [writer.targets[env - self._runner.envs.start][0] for env in envs]
        for each in self._writers:  # the caller may copy these rows from one buffer to the other
            each.flagged.update(rows)
        (self._runner.reset if resetting else self._runner.step)(values, writer, envs)
        if self._totals is not None:
            self._totals.write(writer.buffer, envs)
        for action in self.afterwards:
            action(envs)
        if self._layout.block is None:
            return self.infos.finish((envs, [array[rows].tobytes() for array in writer.buffer.all_arrays]))
        return self.infos.finish()
