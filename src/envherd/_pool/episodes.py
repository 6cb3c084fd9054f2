"""The service that plays episodes in an evaluator's worker."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import InvalidAction
from numpy.typing import NDArray

from envherd._pool.dispatch import DECLINED, HEADER, is_taken_back
from envherd._runtime.diagnostics import actions
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import NO_RESTART, PART, STEPS
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Call
from envherd._runtime.worker.seeding import seed_globals
from envherd._runtime.worker.serving import current_session

_RESET, _STEP = "the env's reset", "the env's step"
# How envs refuse an action. Any other exception is the env's own trouble, whatever the action.
_REFUSALS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, InvalidAction)
# A request is a `HEADER` with a run of episodes, counted row by row, then the broadcast's version in this many bytes.
VERSION_SIZE = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """One generation, as it lies on the broadcast. `population` is an array, or a pickle of each candidate."""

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

    def __init__(self, env_fn: bytes, policy_fn: bytes) -> None:
        self._session = current_session()
        self._status = self._session.channel.status
        self._status.noun = "candidate"
        self._version = 0
        seed_globals(0)
        self._policy_fn, make = pickling.loads(policy_fn), pickling.loads(env_fn)
        self._status.stage = "the building of its env"
        seed_globals(0)  # an env that draws as it is built must be the same in every worker
        self._env = env = make()
        if not (callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))):
            hint = " Does it lack a `return`?" if env is None else ""
            raise TypeError(f"env_fn must return a Gymnasium env, got {env!r}.{hint}")

    def handle(self, request: Payload) -> Payload:
        request_id, first, end = HEADER.unpack_from(request)
        version = int.from_bytes(request[HEADER.size :], "little")
        self._status.item, self._env_failed = None, False
        if is_taken_back(self._session, request_id):
            return DECLINED
        try:
            if version != self._version:
                self._read_plan(version)
            began = perf_counter()
            width = self._plan.seeds.shape[1]
            outcomes = [self._play(*divmod(place, width)) for place in range(first, end)]
        except _Abandoned:
            return DECLINED
        except BaseException:
            self._status.words[NO_RESTART] = not self._env_failed  # a policy would do the same in a new worker
            raise
        return pickle.dumps((*zip(*outcomes, strict=True), perf_counter() - began))

    def _read_plan(self, version: int) -> None:
        broadcast = self._session.broadcast
        self._status.stage = "the reading of the population"
        self._session.wait_until(lambda: broadcast.version >= version)
        found, data = broadcast.read()
        if found != version:
            raise _Abandoned
        self._plan: Plan = pickling.loads(data)
        self._version = version

    def _play(self, candidate: int, episode: int) -> tuple[float, int, bytes]:
        status, plan, env, broadcast = self._status, self._plan, self._env, self._session.broadcast
        if broadcast.version != self._version:
            raise _Abandoned
        seed = int(plan.seeds[candidate, episode])
        status.item, status.words[PART] = candidate, episode
        status.stage = where = f"episode {episode} (seed {seed})"
        part, length, action, accepted = "policy_fn", 0, None, None
        try:
            parameters = plan.parameters(candidate)
            seed_globals(seed)
            policy = self._policy_fn(parameters)
            if not callable(policy):
                raise TypeError(
                    f"policy_fn must return a function from observation to action, got {policy!r} "
                    f"for candidate {candidate}"
                )
            part = _RESET
            observation, _ = seeded_reset(env, seed)
            space: Any = getattr(env, "action_space", None)
            low, high = (int(space.start), int(space.start + space.n)) if type(space) is spaces.Discrete else (0, 0)
            discrete, step, total = low < high, env.step, 0.0
            for length in itertools.count(1) if plan.max_steps is None else range(1, plan.max_steps + 1):
                part = "the policy"
                action = policy(observation)
                part = _STEP
                # The first action is checked in full. After it, only what costs next to nothing.
                if (length == 1 or (discrete and not low <= action < high)) and actions.fault(action, space, False):
                    raise _WrongAction
                seen = observation
                observation, reward, terminated, truncated, info = step(action)
                total, accepted = total + float(reward), action
                if terminated or truncated or total != total:
                    break
                if not length & 15 and broadcast.version != self._version:
                    raise _Abandoned
        except _Abandoned:
            raise
        except Exception as error:
            at = f"step {length} of {where}" if length else where
            refused = isinstance(error, _REFUSALS) and (length == 1 or not actions.same_form(action, accepted))
            if (
                part is _STEP
                and not actions.has_nan(observation)
                and (complaint := actions.complaint(action, space, refused))
            ):
                status.stage = at
                cause = None if isinstance(error, _WrongAction) else error
                raise ValueError(f"the policy of candidate {candidate} {complaint}") from cause
            status.stage, self._env_failed = f"{part}, in {at}", part in (_RESET, _STEP)
            if isinstance(error, _WrongAction):
                raise ValueError(
                    "the env returned an observation that holds NaN, so the policy had no action"
                ) from None
            raise
        if total != total:
            status.stage = f"step {length} of {where}"
            complaint = None if actions.has_nan(seen) else actions.complaint(action, space)
            why = f"Its policy {complaint}." if complaint else "Look for an overflow in the env, or clip the actions."
            raise ValueError(
                f"the return of candidate {candidate} is NaN: step {length} of episode {episode} gave the reward "
                f"{reward}. {why}"
            )
        status.words[STEPS] += 1
        return total, length, pickled_info(info) if info else b""

    def closers(self) -> list[Callable[[], object]]:
        self._status.item = None
        return [self._env.close] if hasattr(self._env, "close") else []


def seeded_reset(env: Any, seed: int) -> tuple[Any, Any]:
    """Seed the env's spaces, and reset it. Returns the first observation and info."""
    # Envs and wrappers sample these. The offsets keep their streams apart from the env's own.
    for offset, name in enumerate(("action_space", "observation_space"), 1):
        space = getattr(env, name, None)
        if isinstance(space, spaces.Space):
            with contextlib.suppress(NotImplementedError):
                space.seed(seed + (offset << 31))
    started = env.reset(seed=seed)
    if not (isinstance(started, tuple) and len(started) == 2):
        raise TypeError(f"env.reset must return (observation, info), as in Gymnasium, got {started!r}")
    return started


def pickled_info(info: Any) -> bytes:
    """An info that nobody may look at must not fail an episode, so a value that cannot be pickled becomes its text."""
    try:
        return pickling.dumps(info)
    except pickle.PicklingError:
        if not isinstance(info, dict):
            return pickle.dumps(repr(info))
        return pickle.dumps({key: Call(pickle.loads, pickled_info(value)) for key, value in info.items()})


class _WrongAction(Exception):
    """Leaves the loop for the place where a wrong action is put into words."""
