"""Probes that play the same seed and actions again, and compare: alone, and beside a second env."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from envherd._cli.check.playing import Player, build, close, leaves
from envherd._cli.sandbox import doing
from envherd._cli.target import Env, Target
from envherd._vector.gym_env import VectorEnv

_SEED, _OTHER_SEED = 11, 12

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
    player = Player(env, seed)
    yield _digest(player.begin())
    for _ in range(steps):
        yield _digest(player.advance(player.action()))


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
    older, younger = build(target), build(target)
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


def resumes(target: Target, steps: int) -> bool:
    """Whether a new env can be brought to where another is, in a later episode, as `recover="replay"` does it."""
    factory = target.factory()
    with VectorEnv([factory], num_workers=0, recover="replay") as envs:
        envs.action_space.seed(_SEED)
        for seed in _SEED, None:
            envs.reset(seed=seed)
            for _ in range(steps // 2):
                doing("step")
                envs.step(envs.action_space.sample())
        state = envs.state_dict()
    doing("the replay of its episode")
    with VectorEnv([factory], num_workers=0, recover="replay") as envs:
        return bool(envs.load_state_dict(state)[1]["restored"][0])
