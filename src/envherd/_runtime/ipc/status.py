"""A worker's progress, kept in shared memory so that it can be read after a crash or during a hang."""

from __future__ import annotations

from envherd._runtime.serialization.exceptions import Place

SIZE = 256
ITEM, STEPS, BUSY_NS, BEAT, DONE_AT_NS, RESETTING, NO_RESTART, PART = range(8)
DONE, ANSWERING, WAITING, CLOSING = 8, 9, 10, 11  # in a cache line of their own, because the caller polls it
_NOUN = slice(128, 160)
_STAGE = slice(160, SIZE)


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
        BEAT: raised to show the watchdog progress that the others do not show.
    """

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.words = memory[:128].cast("q")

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
