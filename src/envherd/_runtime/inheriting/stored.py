"""Applies the settings in a `.envherd` record, whichever release wrote it.

The first records hold every difference, with no rules. Their pickles name `nodes.Node`, `nodes.Payload`,
`sources.Sources`, `logs.forward_loguru` and the functions of `libraries`, which must therefore keep their names.
"""

from __future__ import annotations

import dataclasses
import pickle
import sys
from types import SimpleNamespace
from typing import Any

from envherd._program.evidence.verdicts import Evidence
from envherd._program.modules import is_users
from envherd._program.reach import Reach
from envherd._program.rules import ANY, CARRY, LEAVE, ObjectKey, Path, Rule
from envherd._runtime.worker.inherit.applying.carrier import Carrier
from envherd._runtime.worker.inherit.nodes import Node, Payload
from envherd._runtime.worker.inherit.settings import Settings, Step

_FIRST_RULES = "envherd._runtime.worker.inherit.rules"


@dataclasses.dataclass
class _FirstSettings(Settings):
    """`assigned` has the attribute names that the script assigned, and `edited` the modules edited as it ran."""

    assigned: frozenset[str] = frozenset()
    edited: frozenset[str] = frozenset()

    def description(self, name: str, module: Any) -> tuple[dict[str, Node], dict[Path, Rule]]:
        """All is carried, as it was to the recorded worker, but for what the module makes on demand."""
        nodes: dict[str, Node] = {} if name in self.edited else pickle.loads(self.modules[name])
        found = {}
        if is_users(module):
            found = Evidence(Reach(()), {name: module}, self.order).rules_of(name)
        rules = {path: LEAVE for path, rule in found.items() if not rule.carry and path[-1] not in self.assigned}
        return nodes, {(ANY,): CARRY, **rules}


def _with_first_rules() -> Any:
    """Stands for the module that had `Rule` at first. Its rules had two more fields, which only worded warnings."""

    class FirstRule:
        def __new__(cls, carry: bool, named: bool, chosen: bool, is_argument: bool, *rest: Any) -> Any:
            return Rule(carry, named, chosen, *rest[:-1])

    return SimpleNamespace(Rule=FirstRule, ObjectKey=ObjectKey)


def load(data: bytes) -> Settings:
    sys.modules[_FIRST_RULES] = _with_first_rules()
    settings: Any = pickle.loads(data)
    if "order" in vars(settings):
        return settings  # type: ignore[no-any-return]
    steps = {name: [Step("", Payload(data, ())) for data in found] for name, found in settings.steps.items()}
    names = dict.fromkeys([*steps, *settings.modules])
    return _FirstSettings(
        modules=settings.modules,
        steps=steps,
        script=settings.script,
        order={name: place for place, name in enumerate(names)},
        users=names,
        carried_whole=(),
        written={},
        variables=settings.variables,
        assigned=frozenset(settings.assigned),
        edited=frozenset(settings.sources.edited),
    )


def apply(data: bytes) -> None:
    """Give this process the settings of the program that wrote a record."""
    Carrier(load(data), on_carry=lambda labels: None).install()  # a replay has no start that could fail
