"""The `ray_options` mapping, checked."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

from envherd._runtime.options import check_names


@dataclasses.dataclass(frozen=True)
class RayOptions:
    """docs/cluster.md says what each means."""

    num_cpus: float | None = None
    num_gpus: float = 0
    memory: float = 0
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)
    runtime_env: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    resource_timeout: float = 10
    node_timeout: float = 20

    @classmethod
    def parse(cls, given: object) -> RayOptions:
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"ray_options must be a mapping, such as {{'num_gpus': 0.5}}, got {given!r}")
        check_names("key in ray_options", given, cls.__annotations__)
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name in ("resources", "runtime_env"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"ray_options[{name!r}] must be a mapping, got {getattr(self, name)!r}")
        for name, amount in self.resources.items():
            if not isinstance(name, str) or name in ("CPU", "GPU", "memory"):
                raise ValueError(
                    f"ray_options['resources'] takes the names of custom resources, got {name!r}. "
                    "Ray's own are 'num_cpus', 'num_gpus' and 'memory' in ray_options itself."
                )
            _check_amount(f"ray_options['resources'][{name!r}]", amount, 0)
        least = {"num_cpus": 0.001, "num_gpus": 0, "memory": 0, "resource_timeout": 0, "node_timeout": 2}
        for name in least:
            if getattr(self, name) is not None:
                _check_amount(f"ray_options[{name!r}]", getattr(self, name), least[name])
        if self.num_gpus > 1 and self.num_gpus % 1:
            raise ValueError(f"ray_options['num_gpus'] must be a whole number if it is above 1, got {self.num_gpus}")

    def need(self, threads: int) -> dict[str, float]:
        """What one worker reserves, by Ray's names."""
        amounts = {"CPU": self.num_cpus or threads, "GPU": self.num_gpus, "memory": self.memory, **self.resources}
        return {name: float(amount) for name, amount in amounts.items() if amount}


def _check_amount(name: str, value: object, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) < math.inf:
        raise ValueError(f"{name} must be at least {least:g}, and finite, got {value}")
