"""One env, and what its next step and reset mean."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from envherd._runtime.ipc.status import RESETTING, Status
from envherd._runtime.worker.seeding import seed_globals
from envherd._vector.buffers.layout import RESTORE, InterruptedEpisode
from envherd._vector.buffers.rewards import NO_REWARD
from envherd._vector.worker import bookkeeping
from envherd._vector.worker.isolation import Isolated

RESTARTED = {"worker_restarted": True}


class EnvSlot:
    """Applies the autoreset mode, and ends the episode that a restart interrupted.

    Attributes:
        step: takes the next action. It is the env's own `step`, except after an episode's end or a restart.
        item: the index as `Status` has it.
        driver: what is stepped and reset: the env, or something that stands in front of it.
        before_reset, restore: set by a `Player`. The second takes a reset that has the argument RESTORE.
        enter: gives the process this env's own state, where envs are kept apart.
    """

    def __init__(
        self, index: int, env: Any, autoreset: AutoresetMode, status: Status, isolated: Isolated | None = None
    ) -> None:
        self.index, self.item, self.env = index, index + 1, env
        self.driver: Any = isolated or env
        self.enter: Callable[[], None] = isolated.enter if isolated else lambda: None
        self.step: Callable[[Any], Any] = self.driver.step
        self._autoreset, self._words, self._note_reset = autoreset, status.words, status.note_reset
        self.before_reset: Callable[[dict[str, Any]], None] | None = None
        self.restore: Callable[[dict[str, Any]], tuple[Any, Any]] | None = None
        self._interrupted: InterruptedEpisode | None = None
        self._next_seed: int | None = None
        self._last_seed: int | None = None
        self._cut_info: dict[str, Any] | None = None
        self._running = self._reported = False

    def isolate(self, isolated: Isolated) -> None:
        """From now on, step the env in a state of its own. Until now it has drawn from no global generator."""
        if self.step == self.driver.step:
            self.step = isolated.step
        self.driver = isolated
        self.enter = isolated.enter
        if self._last_seed is not None:
            self.enter()
            seed_globals(self._last_seed)

    def interrupt(self, episode: InterruptedEpisode) -> None:
        """This env takes the place of one that was lost."""
        self._interrupted, self._next_seed, self.step = episode, episode.seed, self._step_after_restart
        self._running = False

    def await_reset(self) -> None:
        """The episode has ended, and no new one has begun."""
        if self._autoreset is AutoresetMode.NEXT_STEP:
            self.step = self._step_after_end

    def reset(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        if self.restore is not None and RESTORE in arguments:
            self._interrupted = self._next_seed = None
            return self.restore(arguments)
        observation, info = self._reset_env(arguments)
        if self._interrupted is not None and not self._reported:
            info = {**info, **RESTARTED}
        self._interrupted = None
        self.step = self.driver.step
        return observation, info

    def _reset_env(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        derived, self._next_seed = self._next_seed, None
        if derived is not None and arguments.get("seed") is None:
            arguments = {**arguments, "seed": derived}
        if arguments.get("seed") is not None:
            self.enter()
            seed_globals(arguments["seed"])
            self._last_seed = arguments["seed"]
        if self.before_reset is not None:
            self.before_reset(arguments)
        began = perf_counter_ns()
        result = self.driver.reset(**arguments)
        self._note_reset((now := perf_counter_ns()) - began, now)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"env {self.index}'s reset must return (observation, info), got {repr(result)[:200]}")
        self._running = True
        return result[0], result[1]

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
        repeated, self._reported = self._reported, True  # with autoreset disabled, it stays truncated until it is reset
        self._cut_info = {
            **RESTARTED,
            **(bookkeeping.report_cut(self.env, *episode.totals) if episode.totals and not repeated else {}),
        }
        return episode.observation, NO_REWARD, False, True, self._cut_info

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(env, *arguments)`. An env that was running when it was lost is reset first, for `render`."""
        if self._interrupted is not None and self._interrupted.running and not self._running:
            self._reset_env({})
        self.enter()
        usual = self.step == self.driver.step
        result = function(self.env, *arguments)
        if usual:
            self.step = self.driver.step  # the call may have replaced it
        return result
