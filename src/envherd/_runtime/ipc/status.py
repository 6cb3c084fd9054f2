"""A worker's progress, kept in shared memory so that it can be read after a crash or during a hang."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from envherd._runtime.serialization.exceptions import Place

RECENT = 32  # how many steps and resets are remembered
SIZE = 256 + 8 * (4 * RECENT + 2)
_WORST_FOR = 10**10  # nanoseconds
ITEM, STEPS, BUSY_NS, BEAT, DONE_AT_NS, RESETTING, NO_RESTART, PART = range(8)
DONE, ANSWERING, WAITING, CLOSING, BEGAN_AT_NS, RESET_NS = range(
    8, 14
)  # in a cache line of their own, because the caller polls it
_NOUN = slice(128, 160)
_STAGE = slice(160, 256)


class Recent(NamedTuple):
    """Steps a second, and the median and the worst seconds of a step and of a reset. None where there was none."""

    steps_per_second: float | None
    step_median: float | None
    step_worst: float | None
    reset_median: float | None
    reset_worst: float | None


class Status:
    """Written by the worker, read by the caller.

    Hot loops write `words` directly:
        DONE: the id of the last request that was answered.
        DONE_AT_NS: when it last finished a request, by `perf_counter_ns`.
        ANSWERING: the id of the last answer that it began to send.
        ITEM: 1 + the number of the env or task in hand; 0 for none.
        PART: which part of that item, such as a candidate's episode.
        STEPS: units of work finished.
        BUSY_NS: time spent on requests.
        RESETTING: while it is set, `stage` is "reset". An autoreset would take longer to write that than to run.
        NO_RESTART: set before raising an exception that a new worker would raise too.
        WAITING: set while it waits for the caller to publish.
        CLOSING: set once it has begun to close what it holds.
        BEGAN_AT_NS: when it began its last request.
        RESET_NS: the time spent on resets since the last `note_step`.
        BEAT: raised to show the watchdog progress that the others do not show.
    """

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.words = memory[:128].cast("q")
        # For each recent step when it ended, how long it took and STEPS; for each reset how long; the worst of each.
        self.recent = memory[256:].cast("q")
        self._step_at = 0
        self._reset_at = 0
        self._worst = [0, 0]
        self._worst_until = [0, 0]

    def note_step(self, took: int, now: int) -> None:
        """After stepping one or more envs, in nanoseconds."""
        recent = self.recent
        words = self.words
        at = self._step_at
        if words[RESET_NS]:
            took = took - words[RESET_NS]
            words[RESET_NS] = 0
        recent[at] = now
        recent[at + 1] = took
        recent[at + 2] = words[STEPS]
        self._step_at = (at + 3) % (3 * RECENT)
        if took > self._worst[0] or now > self._worst_until[0]:
            self._note_worst(0, took * (words[STEPS] != recent[(at - 1) % (3 * RECENT)]), now)

    def note_reset(self, took: int, now: int) -> None:
        self.words[RESET_NS] += took
        self.recent[3 * RECENT + self._reset_at] = took
        self._reset_at = (self._reset_at + 1) % RECENT
        if took > self._worst[1] or now > self._worst_until[1]:
            self._note_worst(1, took, now)

    def _note_worst(self, which: int, took: int, now: int) -> None:
        if took:
            self.recent[4 * RECENT + which] = self._worst[which] = took
            self._worst_until[which] = now + _WORST_FOR

    def recent_figures(self) -> Recent:
        values = self.recent.tolist()
        rows = sorted(row for row in zip(*(values[at : 3 * RECENT : 3] for at in range(3)), strict=True) if row[0])
        counts = [after[2] - before for before, after in zip([0, *(row[2] for row in rows)], rows, strict=False)]
        steps = [(row[1] / count, count) for row, count in zip(rows, counts, strict=True) if count > 0][
            len(rows) == RECENT :
        ]
        resets = [each for each in values[3 * RECENT : 4 * RECENT] if each]
        span = (rows[-1][0] - rows[0][0]) / 1e9 if rows else 0.0
        return Recent(
            (rows[-1][2] - rows[0][2]) / span if span else None,
            statistics.median(took for took, _ in steps) / 1e9 if steps else None,
            values[-2] / statistics.median(count for _, count in steps) / 1e9 if steps else None,
            statistics.median(resets) / 1e9 if resets else None,
            values[-1] / 1e9 if resets else None,
        )

    def _text(self, field: slice) -> str:
        return bytes(self.memory[field]).rstrip(b"\0").decode(errors="ignore")

    def _set_text(self, field: slice, text: str) -> None:
        size = field.stop - field.start
        self.memory[field] = text.encode(errors="replace")[:size].ljust(size, b"\0")

    @property
    def stage(self) -> str:
        """What the worker is doing, worded to follow "during"."""
        return "reset" if self.words[RESETTING] else self._text(_STAGE) or "start-up"

    @stage.setter
    def stage(self, stage: str) -> None:
        self._set_text(_STAGE, stage)
        self.words[RESETTING] = 0

    @property
    def noun(self) -> str:
        """What `item` counts: "env", "task"."""
        return self._text(_NOUN)

    @noun.setter
    def noun(self, noun: str) -> None:
        self._set_text(_NOUN, noun)

    @property
    def item(self) -> int | None:
        return self.words[ITEM] - 1 if self.words[ITEM] else None

    @item.setter
    def item(self, item: int | None) -> None:
        self.words[ITEM] = 0 if item is None else item + 1

    def place(self) -> Place:
        return Place(self.stage, self.noun, self.item, self.words[PART], not self.words[NO_RESTART])

    def frozen(self) -> Status:
        """A copy that outlives the shared memory."""
        return Status(memoryview(bytearray(self.memory)))
