"""What the public classes on the engine have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envherd._runtime.options import Options, VectorArgs
from envherd._runtime.supervision.front_end import FrontEnd, single_threaded
from envherd._vector import checks
from envherd._vector.buffers.layout import RESET_OPTIONS
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine.engine import Arguments, Engine

ResetOptions = Mapping[str, Any] | None


def trainers_options(given: Mapping[str, Any]) -> Options:
    """For a trainer that stores every step, as SB3's and Tianshou's do: it would learn from a restart's made-up one."""
    return Options.parse(given, VectorArgs, recover="replay" if given.get("max_restarts") else "truncate")


@single_threaded
class EngineFrontEnd(FrontEnd):
    """A class whose envs an `Engine` holds."""

    _engine: Engine

    @contextlib.contextmanager
    def _starting(self, engine: Engine) -> Iterator[Engine]:
        """For the rest of a constructor: an error in it closes the workers."""
        self._engine = engine
        self._adopt(engine.group)
        with engine.group.closed_on_error():
            yield engine

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        """Raise if these envs cannot take a call now, or get them ready for it."""
        self._engine.check_open()

    def _results_of_calls(self, results: list[Any]) -> Sequence[Any]:
        """In the kind of sequence that the class's other methods return."""
        return tuple(results)

    def set_reset_options(self, options: ResetOptions | Sequence[ResetOptions]) -> None:
        """Give `options` to every later reset that has none of its own, autoresets included, also after a restart.

        A list has one dict for each env. None clears them.
        """
        envs = range(self._engine.num_envs)
        each = checks.reset_options(options, len(envs))
        self._before_call("set_reset_options", envs)
        self._engine.set(RESET_OPTIONS, "", envs, each)

    def _one_argument_each(
        self, method: str, name: str, values: Any, env_ids: Any
    ) -> tuple[Sequence[int], list[Arguments]]:
        checks.check_callable_name(name)
        envs = checks.env_ids(env_ids, self._engine.num_envs)
        each = checks.one_for_each(f"{method}({name!r})", values, len(envs))
        self._before_call(method, envs)
        return envs, [((value,), {}) for value in each]

    def call_each(
        self, name: str, values: Sequence[Any] | Array, env_ids: Sequence[int] | Array | None = None
    ) -> Sequence[Any]:
        """Call a method of some envs, by default all, each with its own of `values`. The results are in that order."""
        envs, arguments = self._one_argument_each("call_each", name, values, env_ids)
        return self._results_of_calls(self._engine.call_method(name, envs, arguments))

    def configure_each(
        self, name: str, values: Sequence[Any] | Array, env_ids: Sequence[int] | Array | None = None
    ) -> Sequence[Any]:
        """As `call_each`, and again after a restart, unless a later call replaces it."""
        envs, arguments = self._one_argument_each("configure_each", name, values, env_ids)
        return self._results_of_calls(self._engine.set("configure", name, envs, arguments))
