"""The service that plays episodes in an evaluator's worker."""

from __future__ import annotations

import dataclasses
import functools
import logging
import pickle
import warnings
import zlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envherd._env.infos import pickled_info
from envherd._env.kinds import require_gymnasium_api
from envherd._episodes.episode import EpisodeLoop, NanReturn, WrongAction, as_float
from envherd._episodes.reused_env import ReusedEnv
from envherd._episodes.saved_state import SavedState
from envherd._episodes.vector_returns import VectorReturn, reward_shape
from envherd._jobs.send_ahead import DECLINED, HEADER, is_taken_back
from envherd._runtime.diagnostics.messages import add_note
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import BEAT, NO_RESTART, PART, STEPS
from envherd._runtime.serialization import pickling, sharing
from envherd._runtime.serialization.arrays import with_numpy
from envherd._runtime.worker.randomness.seeding import seed_globals
from envherd._runtime.worker.serving import current_session

log = logging.getLogger("envherd")

_RESET = "the env's reset"
_STEP = "the env's step"
# After so many steps, an episode looks whether the caller has given up on it.
_STEPS_BETWEEN_LOOKS = 16
# Simulators that keep their seed in a C int, as SUMO does, refuse any above this.
_SAFE_SEED = 2**31 - 1
# A request is a `HEADER` with a run of episodes, counted row by row, then the broadcast's version in this many bytes.
VERSION_SIZE = 8


@dataclasses.dataclass(frozen=True)
class GenerationSpec:
    """One generation, as it lies on the broadcast. `population` is an array, or a pickle of each candidate."""

    policy_fn: bytes
    population: NDArray[Any] | list[bytes]
    seeds: NDArray[np.int64]
    max_steps: int | None

    def parameters(self, candidate: int) -> Any:
        """A copy of its own for each episode, so that a policy which changes it affects no other."""
        packed = self.population[candidate]
        return pickle.loads(packed) if isinstance(self.population, list) else packed.copy()  # type: ignore[union-attr]


class _Abandoned(Exception):
    """The caller has given up on this generation."""


class EpisodeService:
    """Holds one env. Answers a run of episodes with their returns, lengths and infos, and the seconds taken."""

    def __init__(self, env_fn: bytes, policy_fn: bytes, connected: bytes, in_caller: bool) -> None:
        """`connected` has, by the caller's ids, the pipes and shared tensors that the pickles of `policy_fn` name."""
        self._session = current_session()
        self._status = self._session.channel.status
        self._status.noun = "candidate"
        self._version = 0
        self._in_caller = in_caller
        self._has_warned_of_caller = False
        sharing.inherited.update(pickling.loads(connected))
        seed_globals(0)
        make = pickling.loads(env_fn)
        loading = self._status.stage
        self._status.stage = "the building of its env"
        self._env = ReusedEnv(functools.partial(_made_env, make), in_caller)
        self._reward_shape = reward_shape(self._env.env)
        self._status.stage = loading
        self._load_policy_fn(policy_fn)
        self._starts: dict[int, int] = {}
        self._has_warned_of_starts = False

    def _load_policy_fn(self, data: bytes) -> None:
        seed_globals(0)
        try:
            self._policy_fn = pickling.loads(data)
        except StopIteration:  # the search among the inherited objects has found nothing
            raise pickle.UnpicklingError(
                "policy_fn has come to refer to an object that cannot be pickled. Workers can inherit such an object "
                "only as they start, so make a new Evaluator."
            ) from None
        self._policy_pickle = data
        roots = [] if self._in_caller else [self._policy_fn]
        self._policy_state = SavedState(roots, self._env.inner_parts if roots else {})

    def _start_afresh(self) -> None:
        """Undo what earlier episodes have done to the wrappers and to `policy_fn`, and take the plan's `policy_fn`."""
        if not self._has_warned_of_caller and not self._callers_state.is_same():
            self._has_warned_of_caller = True
            log.warning(
                "envherd: an episode may have changed a variable of your program that policy_fn or a wrapper refers "
                "to. With num_workers=0 later episodes see that change. To have it undone, pass num_workers=1."
            )
        env_is_back = self._env.put_back()
        policy_is_back = self._policy_state.put_back()
        if env_is_back and policy_is_back and self._policy_pickle == self._plan.policy_fn:
            return
        self._policy_pickle = b""  # until all of this has succeeded
        if not env_is_back:
            self._env_failed = True
            self._env.rebuild()
            self._env_failed = False
            self._status.words[BEAT] += 1
        self._load_policy_fn(self._plan.policy_fn)

    def _check_start(self, seed: int, observation: Any) -> None:
        """Candidates often share their seeds, which shows an env whose `reset` does not start it afresh."""
        if self._has_warned_of_starts or type(observation) is not np.ndarray or observation.dtype.hasobject:
            return
        checksum = zlib.crc32(observation.tobytes())
        if self._starts.setdefault(seed, checksum) != checksum:
            self._has_warned_of_starts = True
            warnings.warn(
                "envherd: the env gave two different first observations for one seed, so returns depend on what each "
                "worker played before. Have `reset` set all of the env's state from its seed, or wrap it to do so.",
                RuntimeWarning,
                stacklevel=1,
            )

    def handle(self, request: Payload) -> Payload:
        request_id, first, end = HEADER.unpack_from(request)
        version = int.from_bytes(request[HEADER.size :], "little")
        self._status.item = None
        self._env_failed = False
        if is_taken_back(self._session, request_id):
            return DECLINED
        try:
            if version != self._version:
                self._read_plan(version)
            began = perf_counter()
            width = self._plan.seeds.shape[1]
            results = [self._play(*divmod(place, width)) for place in range(first, end)]
        except _Abandoned:
            return DECLINED
        except BaseException:
            self._status.words[NO_RESTART] = not self._env_failed  # a policy would do the same in a new worker
            raise
        return pickle.dumps((*zip(*results, strict=True), perf_counter() - began))

    def _read_plan(self, version: int) -> None:
        broadcast = self._session.broadcast
        self._status.stage = "the reading of the population"
        self._session.wait_until(lambda: broadcast.version >= version)
        found, data = broadcast.read()
        if found != version:
            raise _Abandoned
        self._plan: GenerationSpec = pickling.loads(data)
        self._version = version
        self._starts.clear()
        watched = self._in_caller and not self._has_warned_of_caller
        roots = [self._policy_fn, *self._env.wrapper_classes()] if watched else []
        self._callers_state = SavedState(roots, self._env.inner_parts if roots else {})

    def _play(self, candidate: int, episode: int) -> tuple[float | NDArray[np.float64], int, bytes]:
        """The episode's return, its length, and the pickle of its last info, which is empty for an empty info."""
        status = self._status
        plan = self._plan
        broadcast = self._session.broadcast
        if broadcast.version != self._version:
            raise _Abandoned
        seed = int(plan.seeds[candidate, episode])
        status.item = candidate
        status.words[PART] = episode
        status.stage = where = f"episode {episode} (seed {seed})"
        part = "the undoing of earlier episodes"
        loop: EpisodeLoop | None = None
        vector = VectorReturn(self._reward_shape) if self._reward_shape else None
        try:
            self._start_afresh()
            part = "policy_fn"
            parameters = plan.parameters(candidate)
            self._policy_state.seed(seed, 1)  # apart from the wrappers' generators
            seed_globals(seed)
            policy = self._policy_fn(parameters)
            if not callable(policy):
                raise TypeError(
                    f"policy_fn must return a function from observation to action, got {policy!r} "
                    f"for candidate {candidate}"
                )
            part = _RESET
            observation, info = self._env.reset(seed)
            self._check_start(seed, observation)
            # An env that gives torch's or JAX's arrays takes them too. Any other gets NumPy's.
            to_numpy = with_numpy(observation) is observation
            score = as_float if vector is None else vector.add
            loop = EpisodeLoop(self._env.env, (observation, info), plan.max_steps, score, to_numpy)
            while not loop.play(policy, _STEPS_BETWEEN_LOOKS):
                if broadcast.version != self._version:
                    raise _Abandoned
        except _Abandoned:
            raise
        except Exception as error:
            if loop is not None:
                part = "the policy" if loop.policy_raised else _STEP
                status.stage = where = f"step {loop.steps} of {where}"
            if isinstance(error, WrongAction):
                raise ValueError(f"the policy of candidate {candidate} {error}") from error.__cause__
            if isinstance(error, NanReturn):
                raise ValueError(f"the return of candidate {candidate} {error}") from None
            status.stage = f"{part}, in {where}"
            self._env_failed |= part in (_RESET, _STEP)
            if part is _RESET and seed > _SAFE_SEED:
                add_note(error, _large_seed_advice(seed))
            raise
        status.words[STEPS] += 1
        total = loop.total if vector is None or vector.total is None else vector.total
        return total, loop.steps, pickled_info(loop.info) if loop.info else b""

    def closers(self) -> list[Callable[[], object]]:
        self._status.item = None
        return [self._env.close]


def _made_env(make: Callable[[], Any]) -> Any:
    return require_gymnasium_api(make())


def _large_seed_advice(seed: int) -> str:
    return (
        f"The seed {seed} has more than 31 bits, which some simulators refuse. List only seeds up to {_SAFE_SEED} in "
        f"seed=, or pass one number there: the seeds that envherd derives from it all fit."
    )
