"""One env, and what its next step and reset mean."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Protocol

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from envherd._env.results import checked_reset
from envherd._runtime.ipc.status import RESETTING, Status
from envherd._runtime.worker.randomness.seeding import seed_globals
from envherd._vector.buffers.layout import RESET_OPTIONS, RESTORE, InterruptedEpisode, Setters
from envherd._vector.buffers.rewards import NO_REWARD
from envherd._vector.worker import wrappers
from envherd._vector.worker.packing.isolation import Isolated

RESTARTED = {"worker_restarted": True}


class ResetObserver(Protocol):
    """Is told of each reset that begins an episode for the caller."""

    def before_reset(self, arguments: dict[str, Any]) -> None: ...

    def after_reset(self) -> None: ...


def _options(own: Any, lasting: dict[str, Any] | None) -> Any:
    """A reset whose options held only a `reset_mask` is left with an empty dict, and so has none of its own."""
    has_none = own is None or (isinstance(own, dict) and not own)
    return lasting if has_none and lasting is not None else own


def _own_copy(value: Any) -> Any:
    """An env may pop from its options, or change them. Neither its neighbours nor its later resets are to see that.

    `deepcopy` would also copy what is meant to be shared, such as a queue or an array in shared memory.
    """
    if type(value) is dict:
        return {key: _own_copy(part) for key, part in value.items()}
    if type(value) is list:
        return [_own_copy(part) for part in value]
    return value.copy() if type(value) is set or (type(value) is np.ndarray and value.flags.owndata) else value


def nothing_to_enter() -> None:
    """`EnvSlot.enter` where envs need not be kept apart."""


class EnvSlot:
    """Applies the autoreset mode, and ends the episode that a restart interrupted.

    Attributes:
        step: takes the next action. It is the driver's own `step`, except after an episode's end or a restart.
        item: the index as `Status` has it.
        driver: what is stepped and reset: the env, or something that stands in front of it.
        enter: gives the process this env's own state, where envs are kept apart.
        reset_options: for each reset that has none of its own.
    """

    def __init__(
        self,
        index: int,
        env: Any,
        autoreset: AutoresetMode,
        status: Status,
        isolated: Isolated | None = None,
        observer: ResetObserver | None = None,
        after_call: Callable[[], None] | None = None,
    ) -> None:
        self.index = index
        self.item = index + 1
        self.env = env
        self.driver: Any = isolated or env
        self.enter: Callable[[], None] = isolated.enter if isolated else nothing_to_enter
        self.step: Callable[[Any], Any] = self.driver.step
        self.observer = observer
        self.reset_options: dict[str, Any] | None = None
        self._after_call = after_call
        self._isolated = isolated
        self._front: Callable[[Any], Any] | None = None
        self._autoreset = autoreset
        self._status = status
        self._words = status.words
        self._interrupted: InterruptedEpisode | None = None
        self._next_seed: int | None = None
        self._last_seed: int | None = None
        self._cut_info: dict[str, Any] | None = None
        self._has_been_reset = False
        self._cut_reported = False

    @property
    def interrupted(self) -> bool:
        """Whether it has taken the place of a lost env, and has yet to begin an episode."""
        return self._interrupted is not None

    def put_in_front(self, front: Callable[[Any], Any]) -> None:
        """Step and reset through `front(env)`, in place of any earlier front.

        That object chooses which parts of the infos are sent on. Besides `step` and `reset` it has `selected(info)`,
        for the info of a restored episode. `Collector`'s `InfoSelection` is one.
        """
        self._front = front
        self._choose_driver()

    def isolate(self, isolated: Isolated) -> None:
        """From now on, step the env in a state of its own. Until now it has drawn from no global generator."""
        self._isolated = isolated
        self.enter = isolated.enter
        self._choose_driver()
        if self._last_seed is not None:
            self.enter()
            seed_globals(self._last_seed)

    def _choose_driver(self) -> None:
        usual = self.step == self.driver.step
        inner = self._isolated or self.env
        self.driver = inner if self._front is None else self._front(inner)
        if usual:
            self.step = self.driver.step

    def interrupt(self, episode: InterruptedEpisode) -> None:
        """This env takes the place of one that was lost."""
        self._interrupted = episode
        self._next_seed = episode.seed
        self._has_been_reset = False
        self.step = self._step_after_restart

    def await_reset(self) -> None:
        """The episode has ended, and no new one has begun."""
        if self._autoreset is AutoresetMode.NEXT_STEP:
            self.step = self._step_after_end

    def reset(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        if RESTORE in arguments:
            self._interrupted = None
            self._next_seed = None
            observation, info = arguments[RESTORE](self, self._status)
            return observation, info if self._front is None else self.driver.selected(info)
        observation, info = self._reset_env(arguments, self.observer)
        if self._interrupted is not None and not self._cut_reported:
            info = {**info, **RESTARTED}
        self._interrupted = None
        self.step = self.driver.step
        return observation, info

    def _reset_env(self, arguments: dict[str, Any], observer: ResetObserver | None) -> tuple[Any, Any]:
        if self._next_seed is not None and arguments.get("seed") is None:
            arguments = {**arguments, "seed": self._next_seed}
        self._next_seed = None
        if (options := _options(arguments.get("options"), self.reset_options)) is not None:
            arguments = {**arguments, "options": _own_copy(options)}
        if arguments.get("seed") is not None:
            self.enter()
            seed_globals(arguments["seed"])
            self._last_seed = arguments["seed"]
        if observer is not None:
            observer.before_reset(arguments)
        began = perf_counter_ns()
        result = self.driver.reset(**arguments)
        now = perf_counter_ns()
        self._status.note_reset(now - began, now)
        first = checked_reset(result, f"env {self.index}")
        self._has_been_reset = True
        if observer is not None:
            observer.after_reset()
        return first

    def _autoreset_env(self) -> tuple[Any, Any]:
        self._words[RESETTING] = 1
        result = self.reset({})
        self._words[RESETTING] = 0
        return result

    def end_episode(self, observation: Any, info: Any, add_final: Callable[[int, Any, Any], None]) -> tuple[Any, Any]:
        """After a step that ended the episode: the observation and info to report for it."""
        if self._autoreset is not AutoresetMode.SAME_STEP:
            self.await_reset()
            return observation, info
        add_final(self.index, observation, info)
        observation, first_info = self._autoreset_env()
        return observation, {**first_info, **RESTARTED} if info is self._cut_info else first_info

    def _step_after_end(self, action: Any) -> tuple[Any, ...]:
        observation, info = self._autoreset_env()
        return observation, NO_REWARD, False, False, info

    def _step_after_restart(self, action: Any) -> tuple[Any, ...]:
        episode = self._interrupted
        if episode is None or not episode.running:
            raise ResetNeeded("Cannot call step() before reset()")
        if episode.done and self._autoreset is AutoresetMode.NEXT_STEP:
            return self._step_after_end(action)
        self._cut_info = dict(RESTARTED)
        # With autoreset disabled it stays truncated until it is reset, and only the first step reports the episode.
        if episode.totals is not None and not self._cut_reported:
            self._cut_info.update(wrappers.report_cut(self.env, *episode.totals))
        self._cut_reported = True
        return episode.observation, NO_REWARD, False, True, self._cut_info

    def prepare_call(self) -> None:
        """An env that was running when it was lost is reset before any call, for `render` needs that."""
        if self._interrupted is not None and self._interrupted.running and not self._has_been_reset:
            self._reset_env({}, observer=None)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(env, *arguments)`."""
        self.enter()
        usual = self.step == self.driver.step
        result = function(self.env, *arguments)
        if usual:
            self.step = self.driver.step  # the call may have replaced it
        if self._after_call is not None:
            self._after_call()
        return result

    def make_setting(self, setters: Setters, kind: str, name: str, value: Any) -> Any:
        if kind == RESET_OPTIONS:
            self.reset_options = value
            return None
        return self.call(setters[kind], name, value)
