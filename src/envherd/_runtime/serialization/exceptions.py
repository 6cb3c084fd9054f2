"""Carries an exception from a worker to the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import traceback
from pathlib import Path
from typing import NamedTuple

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Call

_PACKAGE = str(Path(__file__).absolute().parents[2]) + os.sep


class Place(NamedTuple):
    """Where a worker was in its work: see `Status`."""

    stage: str
    noun: str = ""
    item: int | None = None
    part: int = 0
    restart_helps: bool = True

    @property
    def subject(self) -> str:
        """The item in hand as words ("env 6"), or nothing."""
        return "" if self.item is None else f"{self.noun} {self.item}"


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int | str | None
    function: str


def is_ours(file: str) -> bool:
    """Whether a stack frame is envherd's own, and so no help to a user."""
    return file.startswith(_PACKAGE)


def _without_init(kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


@dataclasses.dataclass(frozen=True)
class Raised:
    """An exception in transit. `types` names its class and their bases, and `frames` are innermost first."""

    types: tuple[str, ...]
    traceback: str
    frames: list[Frame]
    place: Place
    pickles: list[bytes]
    text: str

    @classmethod
    def capture(cls, error: BaseException, place: Place) -> Raised:
        frames = error.__traceback__
        while frames is not None and frames.tb_next is not None and is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        pickles = []
        text = "<no text>"
        with contextlib.suppress(Exception):
            text = str(error)
        # The second form is for an exception whose constructor does not take its own `args`.
        for form in (error, Call(_without_init, type(error), error.args, vars(error))):
            with contextlib.suppress(Exception):
                pickles.append(pickling.dumps(form))
        own = [Frame(each.filename, each.lineno, each.name) for each in traceback.extract_tb(frames)][::-1]
        return cls(
            types=tuple(kind.__qualname__ for kind in type(error).__mro__),
            traceback="".join(traceback.format_exception(type(error), error, frames)).rstrip(),
            frames=[*getattr(error.__cause__, "remote_frames", ()), *own],
            place=place,
            pickles=pickles,
            text=text,
        )

    def load(self) -> BaseException | None:
        """The copy that reads like the original; failing that, any copy."""
        copies = []
        for data in self.pickles:
            with contextlib.suppress(Exception):
                copy = pickle.loads(data)
                if isinstance(copy, BaseException):
                    copies.append(copy)
                    if str(copy) == self.text:
                        return copy
        return copies[-1] if copies else None
