"""A worker's progress, kept in shared memory so that it can be read after a crash or during a hang."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from envherd._runtime.serialization.exceptions import Place

RECENT = 32  # how many steps and resets are remembered
SIZE = 256 + 8 * (4 * RECENT + 2)
_WORST_FOR = 10**10  # nanoseconds

# The places in `Status.words`.
ITEM = 0
STEPS = 1
BUSY_NS = 2
BEAT = 3
DONE_AT_NS = 4
RESETTING = 5
NO_RESTART = 6
PART = 7
# These have a cache line of their own, because the caller polls it.
DONE = 8
ANSWERING = 9
WAITING = 10
CLOSING = 11
BEGAN_AT_NS = 12
RESET_NS = 13

_NOUN = slice(128, 160)
_STAGE = slice(160, 256)

# `Status.recent` holds a ring of `_Step`s, a ring of the times that resets took, and the worst time of each kind.
_RESETS = 3 * RECENT
_WORST = 4 * RECENT
_STEP = 0
_RESET = 1


class _Step(NamedTuple):
    """One call of `note_step`. `steps` is STEPS as it was then."""

    ended_ns: int
    took_ns: int
    steps: int


class Recent(NamedTuple):
    """Steps a second, and the median and the worst seconds of a step and of a reset. None where there was none."""

    steps_per_second: float | None
    step_median: float | None
    step_worst: float | None
    reset_median: float | None
    reset_worst: float | None


class Status:
    """Written by the worker, read by the caller.

    There is no lock. Each word is stored whole, but two words, or a text, may be read from different moments. So a
    decision rests on single words, and the rest is only reported. DONE is written last, after the answer has gone.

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
            took -= words[RESET_NS]
            words[RESET_NS] = 0
        recent[at] = now
        recent[at + 1] = took
        recent[at + 2] = words[STEPS]
        self._step_at = (at + 3) % _RESETS
        if took > self._worst[_STEP] or now > self._worst_until[_STEP]:
            steps_before = recent[(at - 1) % _RESETS]
            if words[STEPS] != steps_before:  # or the request was no step
                self._note_worst(_STEP, took, now)

    def note_reset(self, took: int, now: int) -> None:
        self.words[RESET_NS] += took
        self.recent[_RESETS + self._reset_at] = took
        self._reset_at = (self._reset_at + 1) % RECENT
        if took > self._worst[_RESET] or now > self._worst_until[_RESET]:
            self._note_worst(_RESET, took, now)

    def _note_worst(self, kind: int, took: int, now: int) -> None:
        if took:
            self.recent[_WORST + kind] = self._worst[kind] = took
            self._worst_until[kind] = now + _WORST_FOR

    @property
    def last_step_ended_ns(self) -> int:
        return max(self.recent[:_RESETS:3])

    def recent_figures(self) -> Recent:
        values = self.recent.tolist()
        rows = sorted(_Step(*values[at : at + 3]) for at in range(0, _RESETS, 3) if values[at])
        # One row may stand for the steps of several envs.
        counts = []
        times = []
        steps_before = 0
        for row in rows:
            if (count := row.steps - steps_before) > 0:
                counts.append(count)
                times.append(row.took_ns / count)
            steps_before = row.steps
        if len(rows) == RECENT:  # the row before the oldest is gone, so its count is unknown
            del counts[:1], times[:1]
        resets = [each for each in values[_RESETS:_WORST] if each]
        span = (rows[-1].ended_ns - rows[0].ended_ns) / 1e9 if rows else 0.0
        return Recent(
            steps_per_second=(rows[-1].steps - rows[0].steps) / span if span else None,
            step_median=statistics.median(times) / 1e9 if times else None,
            step_worst=values[_WORST + _STEP] / statistics.median(counts) / 1e9 if times else None,
            reset_median=statistics.median(resets) / 1e9 if resets else None,
            reset_worst=values[_WORST + _RESET] / 1e9 if resets else None,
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
