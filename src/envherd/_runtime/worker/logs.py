"""Carries workers' log records to the caller, so that each line arrives once, where a forked process would put it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_descriptor = -1
_lock = threading.RLock()


def _loggers() -> list[logging.Logger]:
    found = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return [logger for logger in found if isinstance(logger, logging.Logger)]


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def send_to(descriptor: int) -> None:
    global _descriptor
    _descriptor = descriptor


def _send(fields: dict[str, Any]) -> None:
    data = (json.dumps(fields, default=str, skipkeys=True) + "\n").encode()
    with _lock, contextlib.suppress(OSError):
        while data:
            data = data[os.write(_descriptor, data) :]


class _CallersHandlers(logging.NullHandler):
    """Stands for the handlers that a logger has in the caller, so that `basicConfig` and its like see them."""


@dataclasses.dataclass(frozen=True)
class LogSetup:
    """The caller's logging. `loggers` has each one's `level`, `propagate`, `disabled`, and whether it has handlers."""

    loggers: dict[str, tuple[int, bool, bool, bool]]
    disabled: int
    modules: frozenset[str]
    files: frozenset[str]

    @classmethod
    def capture(cls) -> LogSetup:
        states = {each.name: (each.level, each.propagate, each.disabled, bool(each.handlers)) for each in _loggers()}
        handlers = (handler for logger in _loggers() for handler in logger.handlers)
        return cls(
            {name: state for name, state in states.items() if state != (0, True, False, False) or name == "root"},
            logging.root.manager.disable,
            frozenset(
                name
                for name in list(sys.modules)
                if name.partition(".")[0] not in sys.stdlib_module_names and "." not in name
            ),
            frozenset(handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)),
        )

    def apply(self) -> None:
        for logger in _loggers():  # from a snapshot, or from what the fork server imported
            logger.handlers = []
        for name in self.loggers:
            self._set_up(logging.getLogger(name))
        logging.disable(self.disabled)
        logging.Logger.callHandlers = lambda logger, record: self._call_handlers(logger, record)  # type: ignore[method-assign,assignment]

    def _set_up(self, logger: logging.Logger) -> None:
        level, logger.propagate, logger.disabled, handled = self.loggers.get(logger.name, (0, True, False, False))
        logger.setLevel(level)
        if handled and not any(isinstance(handler, _CallersHandlers) for handler in logger.handlers):
            logger.handlers.append(_CallersHandlers())

    @contextlib.contextmanager
    def without_duplicates(self, module: ModuleType) -> Iterator[None]:
        """An import listener. The caller has run this module too, so it has the handlers that the import adds."""
        if module.__name__.partition(".")[0] not in self.modules:
            yield
            return
        originals = {name: vars(logging.Logger)[name] for name in ("addHandler", "setLevel")}
        opener = logging.FileHandler._open
        touched = set()
        added = []

        def add(logger: logging.Logger, handler: logging.Handler) -> None:
            added.append((logger, handler))
            originals["addHandler"](logger, handler)

        def set_level(logger: logging.Logger, level: Any) -> None:
            touched.add(logger)
            originals["setLevel"](logger, level)

        def append(handler: Any) -> Any:
            handler.mode = "a" if handler.baseFilename in self.files else handler.mode  # or it would empty the caller's
            return opener(handler)

        with (
            _replaced(logging.Logger, addHandler=add, setLevel=set_level),
            _replaced(logging.FileHandler, _open=append),
        ):
            yield
        for logger, handler in added:
            # The caller has the same handler, unless this one writes to another file, such as one named by a pid.
            if getattr(handler, "baseFilename", None) in (None, *self.files):
                logger.removeHandler(handler)
        for logger in touched.union(logger for logger, _ in added):
            if logger.name in self.loggers:
                self._set_up(logger)

    def _call_handlers(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Takes the place of `Logger.callHandlers`: the worker's own handlers get the record, and then the caller's."""
        reached = []
        handled = False
        for each in _chain(logger):
            own = [handler for handler in each.handlers if not isinstance(handler, _CallersHandlers)]
            handled |= bool(own)
            for handler in own:
                if record.levelno >= handler.level:
                    handler.handle(record)
            had_handlers = self.loggers.get(each.name, (False,))[-1]
            if not had_handlers or len(own) < len(each.handlers):  # unless the worker has removed them
                reached.append(each.name)
        try:
            logging.Formatter().format(record)  # fills in `message` and `exc_text`
        except Exception:
            logging.Handler().handleError(record)
        else:
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            _send({"record": fields, "loggers": reached, "handled": handled})


@contextlib.contextmanager
def _replaced(cls: type, **methods: object) -> Iterator[None]:
    originals = {name: vars(cls)[name] for name in methods}
    for name, method in methods.items():
        setattr(cls, name, method)
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(cls, name, method)


def forward_loguru(least: float, levels: list[tuple[Any, ...]], activations: list[tuple[str, bool]]) -> None:
    """In a worker: send loguru's records to the caller's sinks."""
    logger = sys.modules["loguru"].logger

    def sink(message: Any) -> None:
        record = message.record
        fields = {name: record[name] for name in ("name", "module", "function", "line", "extra")}
        error = "\n" + "".join(traceback.format_exception(*record["exception"])).rstrip() if record["exception"] else ""
        _send({"loguru": fields, "level": record["level"].name, "message": record["message"] + error})

    logger.remove()
    for name, number, *_ in levels:
        with contextlib.suppress(TypeError, ValueError):  # it is a standard one
            logger.level(name, number)
    for name, enabled in reversed(activations):
        (logger.enable if enabled else logger.disable)(name.rstrip("."))
    if least != float("inf"):
        logger.add(sink, level=int(least), format="{message}")


def deliver(line: bytes) -> None:
    """In the caller: hand one of a worker's records to the handlers here."""
    sent = json.loads(line)
    if "loguru" in sent:
        sys.modules["loguru"].logger.patch(lambda record: record.update(sent["loguru"])).log(
            sent["level"], sent["message"]
        )
        return
    record = logging.makeLogRecord(sent["record"])
    logger = logging.getLogger(record.name)
    if logger.disabled or not logger.filter(record):
        return
    handlers = [handler for each in _chain(logger) if each.name in sent["loggers"] for handler in each.handlers]
    for handler in handlers or ([logging.lastResort] if logging.lastResort and not sent["handled"] else []):
        if record.levelno >= handler.level:
            handler.handle(record)
