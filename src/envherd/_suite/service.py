"""What runs in a slot's worker: it holds one task's env, and plays the actions that it is sent."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envherd._env.infos import pickled_info
from envherd._env.kinds import check_spaces, require_gymnasium
from envherd._env.results import wrong_info
from envherd._episodes.episode import EpisodeLoop, NanReturn, WrongAction, as_float
from envherd._episodes.reused_env import ReusedEnv
from envherd._episodes.vector_returns import VectorReturn
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import BEAT, NO_RESTART, STEPS
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Call
from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._runtime.worker.randomness.seeding import seed_globals
from envherd._runtime.worker.serving import current_status
from envherd._suite.outcome import Return, as_success
from envherd._suite.video import FILMING, Video
from envherd._vector.worker.building import reward_space

_SMALL_ARRAY = 1 << 14


class Rules(NamedTuple):
    """What holds for every episode.

    Attributes:
        scratch: where videos are encoded.
    """

    max_steps: int | None
    success_key: str | None
    scratch: Path | None


class Spaces(NamedTuple):
    observation: Space[Any]
    action: Space[Any]


class Ending(NamedTuple):
    """How an episode ended.

    Attributes:
        success: None if no step's info had the key.
        video: its film, or as text why that could not be made.
        wrappers_changed: see `ReusedEnv.own_wrappers_have_changed`.
    """

    total: Return
    success: bool | None
    video: bytes | str | None
    wrappers_changed: bool


class Turn(NamedTuple):
    """Where an episode stands after a reset or a request's steps.

    Attributes:
        observation: None once it has ended, for nobody needs it.
        seconds: how long the request took.
    """

    observation: Any
    info: Any
    steps: int
    seconds: float
    ending: Ending | None

    @classmethod
    def load(cls, answer: Payload) -> Turn:
        observation, info, steps, seconds, ending = pickling.loads(answer)
        return cls(_unpacked(observation), info, steps, seconds, ending and Ending(*ending))


def step_request(actions: list[Any], sound: bool) -> bytes:
    """What has a worker play `actions`. It checks their values unless they are known to be `sound`."""
    return pickling.dumps(([_packed(action) for action in actions], sound), "the action")


def _packed(value: Any) -> tuple[Any, ...]:
    """A small array as built-in values, which pickle in a third of the time in a process that has just woken up."""
    if type(value) is np.ndarray and value.nbytes < _SMALL_ARRAY and value.dtype.kind in "biuf":
        return value.tobytes(), value.dtype.str, value.shape
    return (value,)


def _unpacked(packed: tuple[Any, ...]) -> Any:
    if len(packed) == 1:
        return packed[0]
    data, dtype, shape = packed
    return np.ndarray(shape, dtype, bytearray(data))


@dataclasses.dataclass
class _Episode:
    loop: EpisodeLoop
    video: Video | None
    vector: VectorReturn | None  # None unless the env has a `reward_space`
    success: bool | None = None

    @property
    def total(self) -> Return:
        if self.vector is None or self.vector.total is None:
            return self.loop.total
        entries: list[Any] = self.vector.total.tolist()
        return entries


def _made_env(make: Callable[[], Any]) -> Any:
    env = require_gymnasium(make())
    check_spaces(env)
    return env


class SlotService:
    """The caller calls `build` once, and `begin` for each episode, by name. Any other request is a `step_request`."""

    def __init__(self, slot: int, rules: Rules) -> None:
        self._slot = slot
        self._rules = rules
        self._status = current_status()
        self._status.noun = "env"
        self._task = ""
        self._reused: ReusedEnv | None = None
        self._accepted: Any = None  # the last action that the env took in an earlier episode
        self._episode: _Episode | None = None
        self._show_progress()

    def _show_progress(self) -> None:
        """A build is timed as a start is: from the last beat, or without one from the birth of the process."""
        self._status.words[BEAT] += 1

    @contextlib.contextmanager
    def _callers_mistake(self) -> Iterator[None]:
        """An exception in here would come in every episode, so it ends the evaluation and is not tried again."""
        try:
            yield
        except Exception:
            self._status.words[NO_RESTART] = 1
            raise

    def build(self, task: str, factory: bytes) -> Spaces:
        self._status.item = self._slot
        self._show_progress()
        self._task = task
        self._status.stage = f"the building of task {task!r}"
        seed_globals(0)
        self._reused = ReusedEnv(functools.partial(_made_env, pickling.loads(factory)))
        self._show_progress()
        return Spaces(self._reused.env.observation_space, self._reused.env.action_space)

    def begin(self, seed: int, filmed: bool) -> tuple[Any, ...]:
        assert self._reused is not None
        began = perf_counter()
        self._show_progress()
        self._status.stage = f"the reset with seed {seed} of task {self._task!r}"
        if not self._reused.put_back():
            self._reused.rebuild()
            self._show_progress()
        seed_globals(seed)
        observation, info = self._reused.reset(seed)
        env = self._reused.env
        vector = None if (space := reward_space(env)) is None else VectorReturn(space.shape)
        score = self._as_number if vector is None else functools.partial(self._add_to, vector)
        loop = EpisodeLoop(env, (observation, info), self._rules.max_steps, score)
        loop.accepted = self._accepted
        self._episode = _Episode(loop, Video(env, self._rules.scratch) if filmed else None, vector)
        self._status.stage = f"the episode with seed {seed} of task {self._task!r}"
        self._film(self._episode, Video.add_frame)
        return _packed(observation), Call(pickle.loads, pickled_info(info)), 0, perf_counter() - began, None

    def handle(self, request: Payload) -> Payload:
        began = perf_counter()
        episode = self._episode
        assert episode is not None and self._reused is not None
        loop = episode.loop
        ending = None
        packed_actions, sound = pickle.loads(request)
        for action in map(_unpacked, packed_actions):
            if self._step(episode, action, sound):
                film = self._film(episode, Video.finish)
                ending = episode.total, episode.success, film, self._reused.own_wrappers_have_changed()
                self._accepted = loop.accepted
                self._episode = None
                break
        observation = _packed(None if ending else loop.observation)
        rest = loop.steps, perf_counter() - began, ending
        try:
            return pickling.dumps((observation, loop.info, *rest), "the step")
        except pickle.PicklingError:
            info = Call(pickle.loads, pickled_info(loop.info))
            return pickling.dumps((observation, info, *rest), "the observation")

    def _step(self, episode: _Episode, action: Any, sound: bool) -> bool:
        """Returns whether the episode is over."""
        loop = episode.loop
        try:
            is_over = loop.play(lambda _: action, 1, check_all=not sound)
        except WrongAction as error:
            with self._callers_mistake():
                raise ValueError(f"for step {loop.steps} of task {self._task!r}, act {error}") from error.__cause__
        except NanReturn as error:
            raise ValueError(f"the return {error}") from None
        self._status.words[STEPS] += 1
        if not isinstance(loop.info, dict):
            raise wrong_info(loop.info)
        key = self._rules.success_key
        if key is not None and key in loop.info and not episode.success:
            episode.success = self._is_true(loop.info[key])
        self._film(episode, Video.add_frame)
        return is_over

    def _film(self, episode: _Episode, work: Callable[[Video], Any]) -> Any:
        """The stage tells the caller that a crash or a hang in here is the film's, and not the episode's."""
        if episode.video is None:
            return None
        stage = self._status.stage
        self._status.stage = f"{FILMING} {stage}"
        generators = GeneratorState()  # a renderer that draws from these must not change the episode
        result = work(episode.video)
        generators.load()
        self._status.stage = stage
        return result

    def _as_number(self, reward: Any) -> float:
        if isinstance(reward, np.ndarray) and reward.size != 1:
            with self._callers_mistake():
                raise ValueError(
                    f"a reward of task {self._task!r} has the shape {reward.shape}, but its env has no `reward_space`. "
                    "Give it a Box of that shape as its `reward_space`, or wrap it so that it gives one number."
                )
        return as_float(reward)

    def _add_to(self, vector: VectorReturn, reward: Any) -> float:
        with self._callers_mistake():
            return vector.add(reward)

    def _is_true(self, value: Any) -> bool:
        success = as_success(value)
        if success is None:
            with self._callers_mistake():
                raise ValueError(
                    f"info[{self._rules.success_key!r}] of task {self._task!r} is {value!r}, which is neither true "
                    "nor false. Pass another key as success=, or a function of the last info."
                )
        return success

    def closers(self) -> list[Callable[[], object]]:
        closers: list[Callable[[], object]] = []
        if self._episode is not None and self._episode.video is not None:
            closers.append(self._episode.video.discard)
        if self._reused is not None:
            closers.append(self._reused.close)
        return closers
