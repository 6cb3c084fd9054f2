"""Probes that play the same seed and actions again, and compare: alone, and beside a second env."""

from __future__ import annotations

import hashlib
import logging
import pickle
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from envherd._cli.check.playing import RandomAgent, build, close, leaves
from envherd._cli.sandbox import doing
from envherd._cli.target import Env, Target
from envherd._vector.engine import states
from envherd._vector.gym_env import VectorEnv
from envherd._vector.replay import formats
from envherd._vector.replay.player import Outcome

_SEED = 11
_OTHER_SEED = 12
# How many episodes are replayed. Beyond the least, no more are begun after so many seconds.
_LEAST_TRIALS = 3
_MOST_TRIALS = 12
_TRIAL_SECONDS = 10

# A digest of the first observation, and of each step's results.
Trace = list[bytes]


def _digest(value: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for path, leaf in sorted(leaves(value), key=lambda pair: pair[0]):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        else:
            digest.update(pickle.dumps(sorted(map(repr, leaf)) if isinstance(leaf, set | frozenset) else leaf))
        digest.update(path.encode())
    return digest.digest()


def _play(env: Env, seed: int, steps: int) -> Iterator[bytes]:
    agent = RandomAgent(env, seed)
    yield _digest(agent.begin())
    for _ in range(steps):
        yield _digest(agent.advance(agent.action()))


def parting(one: Trace, other: Trace) -> str | None:
    """Where two traces first differ, in words."""
    step = next((step for step, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), None)
    return None if step is None else f"from step {step} on" if step else "from the first observation on"


def alone(target: Target, steps: int) -> tuple[list[Trace], bool]:
    """Two plays of one seed on one env; and whether the env is registered as nondeterministic."""
    env = build(target)
    traces = [list(_play(env, _SEED, steps)) for _ in range(2)]
    declared = env.spec is not None and env.spec.nondeterministic
    close(env)
    return traces, declared


def in_company(target: Target, steps: int) -> list[Trace]:
    """Like `alone`, while another env in the process is built, is reset, steps and is closed.

    The first trace is of the older env, and the second of the younger.
    """
    older = build(target)
    younger = build(target)
    if older.unwrapped is younger.unwrapped:
        raise ValueError("the factory returned the same env object twice")
    pairs = zip(_play(older, _SEED, steps), _play(younger, _OTHER_SEED, steps), strict=True)
    traces = [[ours for ours, _ in pairs], []]
    neighbour = _play(older, _OTHER_SEED, steps // 2)
    closed = False
    for digest in _play(younger, _SEED, steps):
        traces[1].append(digest)
        if not closed and next(neighbour, None) is None:
            close(older)
            closed = True
    close(younger)
    return traces


class Trials(NamedTuple):
    """Attempts to bring a new env to where another was: how many were made and failed, and what differed."""

    made: int
    failed: int
    attributes: list[str]


def _saved_states(target: Target, steps: int) -> list[dict[str, Any]]:
    """From one env, each in a later episode than the last, and at different depths."""
    saved: list[dict[str, Any]] = []
    deadline = monotonic() + _TRIAL_SECONDS
    with VectorEnv([target.factory()], num_workers=0, recover="replay") as envs:
        envs.action_space.seed(_SEED)
        envs.reset(seed=_SEED)
        while len(saved) < _MOST_TRIALS and (len(saved) < _LEAST_TRIALS or monotonic() < deadline):
            for _ in range(steps // 2):
                doing("step")
                envs.step(envs.action_space.sample())
            doing("reset")
            envs.reset()
            for _ in range(1 + steps * (len(saved) % 3 + 1) // 6):
                doing("step")
                envs.step(envs.action_space.sample())
            saved.append(envs.state_dict())
    return saved


def resumes(target: Target, steps: int) -> Trials:
    """Tries what `recover="replay"` does, several times: some simulators replay most episodes, but not all."""
    logging.getLogger("envherd").setLevel(logging.ERROR)  # the finding reports a failed replay already
    deadline = monotonic() + 2 * _TRIAL_SECONDS
    outcomes: list[Outcome] = []
    for state in _saved_states(target, steps):
        if len(outcomes) >= _LEAST_TRIALS and monotonic() > deadline:
            break
        doing("the replay of its episode")
        with VectorEnv([target.factory()], num_workers=0, recover="replay") as envs:
            outcomes += states.load(envs._engine, formats.load_checkpoint(state, "gymnasium")).outcomes
    lost = dict.fromkeys(name for outcome in outcomes for name in outcome.attributes.lost)
    return Trials(len(outcomes), sum(outcome.obstacle is not None for outcome in outcomes), list(lost))
