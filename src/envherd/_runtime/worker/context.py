"""The caller's state, as a worker takes it on before it runs any user code."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Callable
from typing import Any

from envherd._runtime.serialization import kept_globals, pickling
from envherd._runtime.worker.seeding import seed_globals


@dataclasses.dataclass(frozen=True)
class Context:
    """What does not already come with the process: `sys.path`, the folder and the variables do."""

    argv: list[str]
    log_levels: dict[str, int]
    logging_disabled: int
    registry: Any
    initializer: bytes

    @classmethod
    def capture(cls, initializer: Callable[[], object] | None) -> Context:
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        specs = None
        if "gymnasium" in sys.modules:
            from envherd._runtime.worker import registry

            specs = registry.capture()
        return cls(
            argv=list(getattr(sys, "argv", [""])),
            log_levels={log.name: log.level for log in loggers if isinstance(log, logging.Logger) and log.level},
            logging_disabled=logging.root.manager.disable,
            registry=specs,
            initializer=pickling.dumps(initializer, "the initializer"),
        )

    def apply(self) -> None:
        """Take on the caller's state, and run the initializer."""
        pickling.become_worker()
        sys.argv[:] = self.argv
        logging.root.setLevel(logging.NOTSET)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.logging_disabled)
        if self.registry is not None:
            from envherd._runtime.worker import registry

            registry.install(self.registry)
        seed_globals(None)
        kept_globals.run_initializer(self.initializer)
