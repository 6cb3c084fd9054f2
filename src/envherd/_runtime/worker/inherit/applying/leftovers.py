"""What was not carried. Once the worker has done some work, one warning names what it has not made for itself."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from envherd._runtime.worker.inherit import nodes
from envherd._runtime.worker.inherit.applying.changes import Change
from envherd._runtime.worker.inherit.applying.slots import Contents

_ADVICE = "Set it in initializer=, or on Linux pass inherit='all'. To carry no settings, pass inherit='none'."
_MAX_NAMED = 20


class Leftover(NamedTuple):
    """A difference, and why it stays.

    Attributes:
        if_untouched: it matters if the worker still has what it had.
        if_remade: it matters if the worker has made other data in its place.
    """

    change: Change
    reason: str
    if_untouched: bool
    if_remade: bool


class Leftovers:
    def __init__(self) -> None:
        self.waiting: list[Leftover] = []
        # Sentences about what is known to be lost, whatever the worker does.
        self.lost: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.waiting or self.lost)

    def check(self, warm: bool) -> str | None:
        """The warning, if one is due. Unless the worker is `warm`, only what the script itself assigns is judged."""
        due = [each for each in self.waiting if warm or each.change.rule.assigned]
        self.waiting = [each for each in self.waiting if not (warm or each.change.rule.assigned)]
        lines = self.lost
        self.lost = []
        for each in due:
            with contextlib.suppress(Exception):  # a value that cannot be looked at has been changed
                now = each.change.present_value()
                if _matters(each, now):
                    lines.append(f"{each.change.describe(now)}: {each.reason}.")
        if not lines:
            return None
        if len(lines) > _MAX_NAMED:
            lines[_MAX_NAMED:] = [f"There are {len(lines) - _MAX_NAMED} more."]
        return "\n  ".join(["envherd: not all that your program has set has reached its workers.", *lines, _ADVICE])


def _matters(leftover: Leftover, now: Any) -> bool:
    change = leftover.change
    is_copy = type(change.slot) is Contents
    if now is change.fresh or (is_copy and nodes.equal(now, change.fresh)):
        return leftover.if_untouched
    node = change.node
    return leftover.if_remade and node is not None and _is_other_data(now, node)


def _is_other_data(ours: Any, theirs: nodes.Node) -> bool:
    if theirs.kind == nodes.PLAIN:
        return not nodes.equal(ours, theirs.signature)
    own = nodes.own_attributes(ours) or {}
    return any(_is_other_data(own[name], part) for name, part in (theirs.attributes or {}).items() if name in own)
