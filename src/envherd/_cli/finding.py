"""One line of what `check` or `doctor` reports."""

from __future__ import annotations

import dataclasses
from typing import Literal

Level = Literal["ok", "warning", "fault", "skipped"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """What was seen about one topic. Only a fault makes the command fail.

    Attributes:
        evidence: indented lines, such as stack frames.
    """

    topic: str
    level: Level
    text: str
    fix: str = ""
    evidence: str = ""


def counted(number: int, one: str, many: str = "") -> str:
    """A number with its noun: "1 env", "1,024 envs"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"
