"""In a worker: takes the snapshots of one env that the caller remembers, and puts them back."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable
from typing import Any, Protocol

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.layout import Layout
from envherd._vector.replay.attributes import Attributes, Differences
from envherd._vector.replay.episodes import Digests, Snapshot, Start
from envherd._vector.replay.generators import Generators
from envherd._vector.replay.kept import KeptAttributes
from envherd._vector.worker import wrappers
from envherd._vector.worker.layers import layers
from envherd._vector.worker.packing.rule import is_stock


class Outbox(Protocol):
    """The way to the caller."""

    def started(self, env: int) -> None:
        """The env has begun an episode, and its recorder has a `Start` to take."""

    def attach(self, name: str, env: int, value: object) -> None:
        """Send a value with the next reply."""


class Recorder:
    """Unless the caller keeps episodes, it records only the kept attributes.

    Attributes:
        muted: resets are not reported, for they are part of a replay.
    """

    def __init__(self, index: int, env: Any, layout: Layout, enter: Callable[[], None], outbox: Outbox) -> None:
        """`enter` gives the process the env's own global generators."""
        self._index = index
        self._enter = enter
        self._logged = layout.logged
        self._env = env
        self._layers = list(layers(env))
        self._wrappers = wrappers.supported(env)
        self.outbox = outbox
        self.kept = KeptAttributes(env, layout.keep)
        self._generators = None
        if layout.logged:
            self._generators = Generators(env, with_globals=not is_stock(env))
        self.attributes = Attributes(env, self.kept.names(), self._saved_generators)
        self.muted = False
        self._arguments = b""
        self._start: Snapshot | None = None
        self._reporting = False
        self._may_make_generators = True

    def _saved_generators(self) -> list[Any]:
        return [] if self._generators is None else self._generators.objects()

    def _follow_layers(self) -> None:
        """A reset or a call may replace the env inside a wrapper."""
        now = list(layers(self._env))
        if len(now) == len(self._layers) and all(map(operator.is_, now, self._layers)):
            return
        self._layers = now
        self._wrappers = wrappers.supported(self._env)
        self.kept.find_layers()
        self.attributes.find_layers(self.kept.names())
        if self._generators is not None:
            self._generators.find_holders()

    @property
    def game_goes_on(self) -> bool:
        return any(support.game_goes_on(layer) for layer, support in self._wrappers)

    def end_game(self) -> None:
        for layer, support in self._wrappers:
            support.end_game(layer)

    def include_globals(self) -> None:
        """From now on the env may draw from the global generators."""
        if self._generators is not None:
            self._generators.with_globals = True

    def _look_for_generators(self) -> None:
        """A stock env, which does without the global generators, makes no others either."""
        if self._generators is not None and self._generators.with_globals:
            self._generators.look_again()

    def _capture(self) -> Snapshot:
        self._enter()
        self._follow_layers()
        generators = b"" if self._generators is None else pickle.dumps(self._generators.capture())
        return Snapshot(generators, self.kept.capture())

    def restore(self, snapshot: Snapshot) -> None:
        self._enter()
        self._follow_layers()
        self.kept.restore(snapshot.kept)
        self._follow_layers()  # a layer may itself be kept
        if snapshot.generators and self._generators is not None:
            self._generators.restore(pickle.loads(snapshot.generators))

    # Resets

    def before_reset(self, arguments: dict[str, Any]) -> None:
        if self._logged:
            self.attributes.before_reset()
        self._may_make_generators |= arguments.get("seed") is not None
        self._reporting = not self.muted and not self.game_goes_on
        if self._reporting:
            self._arguments = pickling.dumps(arguments, "the reset options") if arguments and self._logged else b""
            self._start = self._capture()

    def after_reset(self) -> None:
        self._follow_layers()
        if self._may_make_generators:
            self._look_for_generators()
        self._may_make_generators = False
        if self._logged:
            self.attributes.after_reset()
        if self._reporting and self._start is not None:
            if (digests := self.attributes.digests(at_reset=True)) is not None:
                self._start = self._start._replace(digests=digests)
            self.outbox.started(self._index)

    def take_start(self) -> Start:
        """Of the last reset."""
        assert self._start is not None
        return Start(self._arguments, self._start, self.kept.take_appended())

    # Calls and saved states

    def snapshot(self, thorough: bool = False) -> Snapshot:
        if self._logged:
            self.attributes.look_first()
        if thorough:
            self.attributes.find_places()
            self._look_for_generators()
        return self._capture()._replace(digests=self.attributes.digests(thorough))

    def compare(self, digests: Digests) -> Differences:
        """With another env's, for which the same generators were looked for."""
        if digests.thorough:
            self._look_for_generators()
        return self.attributes.compare(digests)

    def changes_since(self, before: Snapshot) -> Snapshot | None:
        """The parts of a new snapshot that differ from an earlier one, if any does."""
        self.attributes.find_places()  # the call may have given a wrapper a function
        now = self.snapshot()
        if now == before:
            return None
        return Snapshot(
            b"" if now.generators == before.generators else now.generators,
            b"" if now.kept == before.kept else now.kept,
            now.digests,
        )
