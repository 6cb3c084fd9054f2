"""What the user is told when something has not reached the workers, and no snapshot brings it."""

from __future__ import annotations

from collections.abc import Sequence

from envherd._runtime.inheriting.places import label
from envherd._runtime.worker.inherit.inspection import Watched

_MAX_NAMED = 10


def message(places: Sequence[Watched], obstacle: str) -> str:
    """`obstacle` says why there is no snapshot."""
    return template(places, obstacle).replace("{}", listed(places), 1)


def listed(places: Sequence[Watched]) -> str:
    sentences = list(dict.fromkeys(each.sentence for each in places))
    if len(sentences) > _MAX_NAMED:
        sentences[_MAX_NAMED:] = [f"There are {len(sentences) - _MAX_NAMED:,} more."]
    return "\n  ".join(sentences)


def template(places: Sequence[Watched], obstacle: str) -> str:
    """The message, with `{}` in the place of its sentences."""
    names = dict.fromkeys(label(each.root, each.path) for each in places[:_MAX_NAMED] if each.root.module)
    accept = f" If it is no setting, pass per_process={list(names)!r}." if names else ""
    return (
        "envherd: not all that your program has set has reached its workers.\n  {}\n"
        f"  A snapshot of your program would bring it, but {obstacle}.\n"
        f"  Set it in initializer=, which runs in each worker.{accept}"
    )
