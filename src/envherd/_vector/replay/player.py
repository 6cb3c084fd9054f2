"""In a worker: reports each reset for the caller's log, and plays an episode again."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from envherd._runtime.ipc.status import BEAT, NO_RESTART, PART, RESET_NS, STEPS, Status
from envherd._runtime.serialization import pickling
from envherd._vector.buffers.layout import RESTORE, Layout, Setters
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.replay.episodes import START, Episode, Setting, check_row
from envherd._vector.replay.generators import Generators
from envherd._vector.replay.log import observation_check
from envherd._vector.worker import packing
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.slot import EnvSlot


class _LastInfo(InfoWriter):
    def __init__(self) -> None:
        super().__init__()
        self.info: Any = {}
        self.add = lambda env, info: setattr(self, "info", info)

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        pass


class Player:
    """Stands by one slot.

    Attributes:
        attach: takes a name, the env's index and a value for the caller.
    """

    def __init__(
        self, slot: EnvSlot, layout: Layout, status: Status, attach: Callable[[str, int, object], None]
    ) -> None:
        self._slot, self._layout, self._setters, self._status = slot, layout, layout.setters, status
        self.attach = attach
        self.generators = Generators(slot.env, with_globals=not packing.is_stock(slot.env))
        self._playing = False
        slot.before_reset, slot.restore = self._report_reset, self._restore

    def _report_reset(self, arguments: dict[str, Any]) -> None:
        if not self._playing and not self.generators.game_goes_on:
            self._slot.enter()
            given = pickling.dumps(arguments, "the reset options") if arguments else b""
            self.attach(START, self._slot.index, (given, self.generators.capture()))

    def _restore(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A reset that goes back to an episode, if it can, and otherwise begins one with the other arguments."""
        arguments = dict(arguments)
        episode = arguments.pop(RESTORE)
        if episode is not None and self.play(episode) is None:
            self.attach(
                RESTORE, self._slot.index, (bool(self._buffer.terminations[0]), bool(self._buffer.truncations[0]))
            )
            return self._buffer.observation(0), {**self._infos.info, "restored": True}
        observation, info = self._slot.reset(arguments)
        return observation, {**info, "restored": False}

    def play(self, episode: Episode, strict: bool = True) -> str | None:
        """Returns None if every result was as before, and otherwise what happened. All its settings are made anyway.

        Unless `strict`, it plays on after a difference, and lets an exception through.
        """
        words, changes = self._status.words, list(episode["changes"])
        steps, stage, self._playing = words[STEPS], self._status.stage, True
        self._status.item, self._status.stage = self._slot.index, "the replay of its episode"
        try:
            difference = self._play(episode, changes, strict)
        except Exception as error:
            if not strict:
                raise
            difference = f"it raised {error!r} at step {words[PART] - 1} of the replay"
        finally:
            self._playing = False
        apply_settings(self._slot, self._setters, [setting for _, setting in changes])
        words[STEPS], self._status.stage = steps, stage
        words[PART] = words[NO_RESTART] = words[RESET_NS] = 0
        return difference

    def _play(self, episode: Episode, changes: list[tuple[int, Setting]], strict: bool) -> str | None:
        slot, words, envs, difference = self._slot, self._status.words, [self._slot.index], None
        self._buffer, self._infos = buffer, infos = self._layout.private_buffer(1), _LastInfo()
        runner, writer = (
            EnvRunner([slot], self._status),
            StepWriter(buffer, range(slot.index, slot.index + 1), slot.index, infos),
        )
        words[PART] = 1
        apply_settings(slot, self._setters, episode["settings"])
        slot.enter()
        self.generators.restore(episode["generators"])
        for step in range(len(episode["actions"]) + 1):
            words[PART], words[BEAT], infos.info = step + 1, words[BEAT] + 1, {}
            while step and changes and changes[0][0] < step:
                apply_settings(slot, self._setters, [changes.pop(0)[1]])
            if not step or step - 1 in episode["resets"]:
                runner.reset([episode["resets"].get(step - 1, episode["arguments"])], writer, envs)
            else:
                runner.step([copy.deepcopy(episode["actions"][step - 1])], writer)
            buffer.pickles[0] = infos.pickles.get(slot.index)
            row = [buffer.rewards[0], buffer.terminations[0], buffer.truncations[0], observation_check(buffer, 0)]
            if difference is None and episode["checks"][step : step + 1] not in ([], [check_row(row, first=not step)]):
                where = f"at step {step}" if step else "in the first observation"
                difference = f"its results differ {where}. It may keep state across episodes, or read a clock"
                if strict:
                    break
        return difference


def apply_settings(slot: EnvSlot, setters: Setters, settings: list[Setting]) -> None:
    for kind, name, value in settings:
        slot.call(setters[kind], name, value)
