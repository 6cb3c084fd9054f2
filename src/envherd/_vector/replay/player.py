"""In a worker: plays an episode again, and compares each result with what the caller was given."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from typing import Any

from envherd._runtime.ipc.status import BEAT, NO_RESTART, PART, RESET_NS, STEPS, Status
from envherd._vector.buffers.layout import RESTORE, Layout
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.replay.attributes import Differences
from envherd._vector.replay.episodes import EnvState, Episode, Setting, Snapshot
from envherd._vector.replay.log import result_of
from envherd._vector.replay.recorder import Recorder
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.slot import EnvSlot
from envherd.errors import WorkerCrashed

_DIFFERS = "its results differ {}. It may keep state across episodes, which keep= can name, or read a clock"


@dataclasses.dataclass
class Outcome:
    """What became of an attempt to bring an env back.

    Attributes:
        obstacle: why it is not where it was in its episode; None if it is.
        attributes: those that differ all the same.
        terminated, truncated: the flags of its last step.
    """

    obstacle: str | None = None
    attributes: Differences = dataclasses.field(default_factory=Differences)
    terminated: bool = False
    truncated: bool = False

    @property
    def exact(self) -> bool:
        return self.obstacle is None and not self.attributes.lost


class _LastInfo(InfoWriter):
    def __init__(self) -> None:
        super().__init__()
        self.info: Any = {}
        self.add = lambda env, info: setattr(self, "info", info)

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        pass


class Player:
    """Brings one env to a state.

    Attributes:
        buffer, infos: the results of the last step that it played.
    """

    def __init__(self, slot: EnvSlot, recorder: Recorder | None, layout: Layout, status: Status) -> None:
        """An env with no `recorder` has only its settings to be given."""
        self._slot = slot
        self._recorder = recorder
        self._setters = layout.setters
        self._status = status
        self.buffer = layout.private_buffer(1)
        self.infos = _LastInfo()
        self._runner = EnvRunner([slot], status)
        self._writer = StepWriter(self.buffer, self._runner.envs, slot.index, self.infos)
        # The settings that have yet to be made, each with the number of steps that come before it.
        self._unmade: deque[tuple[int, Setting]] = deque()

    def take_state(self, state: EnvState) -> Outcome:
        """Replay the episode if there is one. Whether or not that works, the env gets its settings and kept values."""
        self._slot.reset_options = None
        if self._recorder is not None:
            self._recorder.kept.restore_lists(state.lists)
        if state.episode is None:
            outcome = Outcome(state.obstacle or "no episode of it was kept")
            self._unmade.extend((0, setting) for setting in state.settings)
        else:
            outcome = self.play(state.episode)
        if outcome.obstacle is not None:
            stage = self._status.stage
            self._status.item = self._slot.index
            self._status.stage = "the making of its settings"
            self._make_settings()
            if self._recorder is not None:
                self._recorder.restore(Snapshot(kept=state.kept))
                self._recorder.end_game()
            self._status.stage = stage
        return outcome

    def play(self, episode: Episode, strict: bool = True) -> Outcome:
        """Unless `strict`, it plays on after a difference, and lets an exception through."""
        assert self._recorder is not None
        status = self._status
        steps = status.words[STEPS]
        stage = status.stage
        status.item = self._slot.index
        status.stage = "the replay of its episode"
        self._unmade.extend((-1, setting) for setting in episode.settings)
        self._unmade.extend(episode.changes)
        self._recorder.muted = True
        try:
            outcome = self._play(episode, self._recorder, strict)
        except Exception as error:
            if not strict or isinstance(error, WorkerCrashed):  # the env is lost, and the next worker tries again
                raise
            outcome = Outcome(f"it raised {error!r} at step {status.words[PART] - 1} of the replay")
        finally:
            self._recorder.muted = False
        status.stage = stage
        status.words[STEPS] = steps
        status.words[PART] = status.words[NO_RESTART] = status.words[RESET_NS] = 0
        return outcome

    def _make_settings(self, steps: float = float("inf")) -> None:
        """Those that were made after so many steps, or earlier. One that raises stays unmade."""
        while self._unmade and self._unmade[0][0] <= steps:
            _, setting = self._unmade[0]
            self._slot.make_setting(self._setters, setting.kind, setting.name, setting.value)
            self._unmade.popleft()

    def _play(self, episode: Episode, recorder: Recorder, strict: bool) -> Outcome:
        words = self._status.words
        outcome = Outcome()
        words[PART] = 1
        self._make_settings(-1)
        recorder.end_game()
        if episode.start.digests is not None:  # before the generators are set, for an import may draw from them
            recorder.attributes.import_modules(episode.start.digests)
        recorder.restore(episode.start)
        for step in range(len(episode.actions) + 1):  # step 0 is the reset
            words[PART] = step + 1
            words[BEAT] += 1
            self._take_step(episode, step)
            result = result_of(self.buffer, 0)
            # A failure's record has no check of the step that failed.
            if step < len(episode.checks) and episode.checks[step] != result.check(first=not step):
                outcome.obstacle = outcome.obstacle or _DIFFERS.format(
                    f"at step {step}" if step else "in the first observation"
                )
                if strict:
                    return outcome
            outcome.terminated = result.terminated
            outcome.truncated = result.truncated
            if not step and episode.start.digests is not None:
                outcome.attributes = recorder.compare(episode.start.digests)
            self._make_settings(step)
            if (snapshot := episode.snapshots.get(step)) is not None:
                recorder.restore(snapshot)
                if snapshot.digests is not None:  # it has every attribute that has changed, so it has the last word
                    outcome.attributes = recorder.compare(snapshot.digests)
        return outcome

    def _take_step(self, episode: Episode, step: int) -> None:
        self.infos.info = {}
        arguments = episode.resets.get(step - 1) if step else episode.arguments
        if arguments is None:
            self._runner.step([copy.deepcopy(episode.actions[step - 1])], self._writer)
        else:
            self._runner.reset([copy.deepcopy(arguments)], self._writer, self._runner.envs)
        self.buffer.pickles[0] = self.infos.pickles.get(self._slot.index)


@dataclasses.dataclass
class Restoration:
    """What a reset does when it has the argument RESTORE: go back to a state, or else begin an episode with `seed`."""

    state: EnvState
    seed: int | None
    layout: Layout

    def __call__(self, slot: EnvSlot, status: Status) -> tuple[Any, Any]:
        recorder = slot.observer
        assert isinstance(recorder, Recorder)
        player = Player(slot, recorder, self.layout, status)
        outcome = player.take_state(self.state)
        recorder.outbox.attach(RESTORE, slot.index, outcome)
        if outcome.obstacle is None:
            observation = player.buffer.observation(0)
            info = player.infos.info
        else:
            observation, info = slot.reset({"seed": self.seed})
        return observation, {**info, "restored": outcome.exact}
