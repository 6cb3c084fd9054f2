"""What the caller has decided about each place in a module, for a worker to look up when it finds a difference."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

# The attributes and keys that lead from a module to a place.
Path = tuple[Any, ...]
# In a path: any item or attribute.
ANY: Any = ...


@dataclasses.dataclass(frozen=True)
class ObjectKey:
    """In a path: a dict's key that is no plain value, by its id in the caller. The key itself may not travel."""

    identity: int


class Rule(NamedTuple):
    """What to do about a difference at one place, and at those below it that have no rule of their own.

    Attributes:
        carry: give the worker the caller's value.
        named: the program had a hand in it. It then travels even if it is large.
        chosen: the program chose the value.
        assigned: the script assigns it itself, so nothing that a worker makes can stand in for it.
        after: the place, in the order of the program's imports, of the last module that came before it was set.
        writers: the other modules whose imports write it.
        variables: it is computed from these environment variables. A worker that has others keeps its own value.
        guards: the guarded functions that set it. One that tests a flag must not find the flag without the rest.
    """

    carry: bool
    named: bool = False
    chosen: bool = False
    assigned: bool = False
    after: int = -1
    writers: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    guards: frozenset[object] = frozenset()


CARRY = Rule(carry=True)
LEAVE = Rule(carry=False)


def rule_for(rules: dict[Path, Rule], path: Path, default: Rule) -> Rule:
    """The nearest rule at or above a place, with the writers of all those above it."""
    above = (each for end in range(len(path), 0, -1) for each in (path[:end], (*path[: end - 1], ANY)))
    found = [rules[each] for each in above if each in rules] or [default]
    nearest = found[0]._replace(writers=frozenset().union(*(each.writers for each in found)))
    if nearest.named:
        return nearest
    return nearest._replace(variables=frozenset().union(*(each.variables for each in found)))


def rule_for_whole(rules: dict[Path, Rule], path: Path, default: Rule) -> Rule:
    """The rule for replacing all that is at a place. What the program has set inside it counts too."""
    own = rule_for(rules, path, default)
    inside = [rule for each, rule in rules.items() if len(each) > len(path) and each[: len(path)] == path]
    # Without a rule of its own, any evidence will do. Against one, only the program's choice does.
    carried = [each for each in inside if each.carry and (each.chosen or path not in rules)]
    writers = own.writers.union(*(each.writers for each in carried))
    candidates = [own, *carried] if own.carry else carried or [own]
    best = max(candidates, key=lambda each: (each.assigned, each.chosen, each.named))
    after = min((each.after for each in candidates if each.named), default=-1)
    return best._replace(after=after, writers=writers)
