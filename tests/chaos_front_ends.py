"""Faults in every front end, as a program: `python chaos_front_ends.py FAULTS [FRONT_END ...]`.

The workers bring the faults on themselves, so that they also fall into replays and into envherd's own code. Each result
follows from the one before it, and is checked. It prints a JSON summary, and fails at the first wrong result.
"""

import collections
import faulthandler
import functools
import itertools
import json
import logging
import os
import random
import signal
import sys
import time

import gymnasium as gym
import numpy as np
import pettingzoo
from chaos import resources

import envherd

NUM_ENVS, FAULTS_A_ROUND, LENGTHS = 4, 200, (3, 15)
OPTIONS = {"num_workers": 2, "timeout": 2, "max_restarts": 10**6}
OBSERVED, ACTED = gym.spaces.Box(0, 2**31, (2,), np.int64), gym.spaces.Discrete(3)


def raise_an_error():
    raise RuntimeError("injected")


FAULTS = {
    "kill": (30, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "kill at a random instruction": (40, lambda: signal.setitimer(signal.ITIMER_REAL, 1e-6 + draw() * 5e-4)),
    "segfault": (10, faulthandler._sigsegv),
    "exit": (10, lambda: os._exit(3)),
    "hang": (0.1, lambda: time.sleep(999)),
    "exception": (10, raise_an_error),
}


def draw():
    return random.SystemRandom().random()  # a replay must not bring the same fault back


def maybe_fail(exceptions=False):
    if draw() < 0.025 and envherd.worker_info():
        weights, faults = zip(
            *(each for name, each in FAULTS.items() if exceptions or name != "exception"), strict=True
        )
        random.SystemRandom().choices(faults, weights)[0]()


def following(observation, action):
    """An observation is a hash of the episode so far, and the number of steps that are left."""
    return np.array([(observation[0] * 48271 + action + 1) % (2**31 - 1), observation[1] - 1])


class Chain(gym.Env):
    observation_space, action_space = OBSERVED, ACTED

    def __init__(self, exceptions=True, safe_start=False):
        self.exceptions = exceptions
        self.spares_next_reset = safe_start and not envherd.worker_info().restarts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.spares_next_reset:
            maybe_fail(self.exceptions)
        self.spares_next_reset = False
        self.state = np.array([self.np_random.integers(2**31), self.np_random.integers(*LENGTHS)])
        return self.state, {}

    def step(self, action):
        maybe_fail(self.exceptions)
        self.state = following(self.state, action)
        return self.state, float(self.state[0] % 7 + 1), bool(self.state[1] == 0), False, {}


# A collector resets its envs as part of its first start, in which any failure is raised.
COLLECTED = [functools.partial(Chain, safe_start=True)] * NUM_ENVS


class ParallelChain(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ["agent"]

    def __init__(self):
        self.env = Chain()

    def observation_space(self, agent):
        return OBSERVED

    def action_space(self, agent):
        return ACTED

    def reset(self, seed=None, options=None):
        self.agents = ["agent"]
        return tuple({"agent": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["agent"])
        self.agents = [] if result[2] else self.agents
        return tuple({"agent": part} for part in result)


def check(counts, seen, action, reward, terminated, truncated, made_up, final, then):
    """One transition of an env that resets in the same step. `final` is looked at only if the episode has ended."""
    expected = seen if truncated else following(seen, action)
    assert (reward, terminated) == ((0, False) if truncated else (expected[0] % 7 + 1, expected[1] == 0))
    assert made_up or not truncated
    if terminated or truncated:
        assert (final == expected).all()
        assert LENGTHS[0] <= then[1] < LENGTHS[1]
    else:
        assert (then == expected).all()
    counts["results"] += 1
    counts["episodes cut"] += bool(truncated)


def gymnasium_envs(counts, **options):
    with envherd.VectorEnv([Chain] * NUM_ENVS, autoreset_mode="SameStep", **options) as envs:
        seen, _ = envs.reset()
        while True:
            yield
            actions = np.random.randint(3, size=NUM_ENVS)
            then, *results, infos = envs.step(actions)
            made_up, finals = (infos.get(key, [None] * NUM_ENVS) for key in ("worker_restarted", "final_obs"))
            for row in zip(seen, actions, *results, made_up, finals, then, strict=True):
                check(counts, *row)
            seen = then


def sb3_envs(counts, **options):
    from envherd.sb3 import VecEnv

    with VecEnv([Chain] * NUM_ENVS, **options) as envs:
        seen = envs.reset()
        while True:
            yield
            actions = np.random.randint(3, size=NUM_ENVS)
            then, rewards, dones, infos = envs.step(actions)
            keys = "TimeLimit.truncated", "worker_restarted", "terminal_observation"
            cut, made_up, finals = ([info.get(key) for info in infos] for key in keys)
            for row in zip(seen, actions, rewards, dones & ~np.array(cut), cut, made_up, finals, then, strict=True):
                check(counts, *row)
            seen = then


def pettingzoo_envs(counts, **options):
    from envherd.pettingzoo import ParallelVectorEnv

    with ParallelVectorEnv([ParallelChain] * NUM_ENVS, autoreset_mode="SameStep", **options) as envs:
        seen = envs.reset()[0]["agent"]
        while True:
            yield
            actions = np.random.randint(3, size=NUM_ENVS)
            then, *results, infos = (part["agent"] for part in envs.step({"agent": actions}))
            made_up, finals = (infos.get(key, [None] * NUM_ENVS) for key in ("worker_restarted", "final_obs"))
            for row in zip(seen, actions, *results, made_up, finals, then, strict=True):
                check(counts, *row)
            seen = then


def collector(counts, **options):
    def policy_fn(version):
        def act(observations):
            maybe_fail()
            return (observations[:, 0] + version) % 3

        return act

    lag, seen = random.randrange(2), None
    with envherd.Collector(COLLECTED, policy_fn, 0, steps=5, seed=None, lag=lag, **options) as batches:
        while True:
            yield
            batch = batches.collect()
            assert batch.weights_version == max(0, batches.weights_version - lag)
            assert (batch.actions == (batch.observations[..., 0] + batch.weights_version) % 3).all()
            assert seen is None or (batch.observations[0] == seen).all()
            seen, finals = batch.last_observations, np.zeros_like(batch.observations)
            finals[batch.terminations | batch.truncations] = batch.final_observations
            results = batch.rewards, batch.terminations, batch.truncations, ~batch.valid, finals
            columns = batch.observations, batch.actions, *results, np.concatenate([batch.observations[1:], [seen]])
            for place in np.ndindex(batch.rewards.shape):
                check(counts, *(column[place] for column in columns))
            batches.publish(batches.weights_version + 1)


def first_ready(counts, **options):
    """Each env's steps must be those of a serial run from its seed, for as long as none of its episodes is cut."""

    def policy_fn(version):
        return lambda observations, infos: ((observations[:, 0] + version) % 3, {"env": infos["env_id"]})

    options.update(num_workers=random.choice([2, NUM_ENVS]), lag=random.randrange(2), policy_infos=["env_id"])
    serial = {env: Chain() for env in range(NUM_ENVS)}
    seen = [each.reset(seed=env)[0] for env, each in serial.items()]
    with envherd.Collector(
        COLLECTED, policy_fn, 0, steps=5, seed=0, policy_in="caller", first_ready=True, **options
    ) as batches:
        while True:
            yield
            batch = batches.collect(rollouts=random.choice([None, 1, 3, 3, 6]))
            assert (batch.actions == (batch.observations[..., 0] + batch.weights_versions) % 3).all()
            assert (batch.extras["env"] == batch.env_ids).all()
            finals = np.zeros_like(batch.observations)
            finals[batch.terminations | batch.truncations] = batch.final_observations
            thens = np.concatenate([batch.observations[1:], [batch.last_observations]])
            results = batch.rewards, batch.terminations, batch.truncations, ~batch.valid, finals, thens
            for column, env in enumerate(batch.env_ids):
                for place in ((step, column) for step in range(5)):
                    assert (batch.observations[place] == seen[env]).all()
                    check(counts, seen[env], batch.actions[place], *(each[place] for each in results))
                    seen[env] = thens[place]
                    if not batch.valid[place]:
                        serial.pop(env, None)
                    elif env in serial:
                        then, _, ended, _, _ = serial[env].step(batch.actions[place])
                        assert (seen[env] == (serial[env].reset()[0] if ended else then)).all()
                        counts["steps equal to a serial run"] += 1
            batches.publish(batches.weights_version + 1)


def evaluator(counts, recover, **options):
    def policy_fn(action):
        return lambda observation: action

    def play(action, seed):
        env = Chain()
        _, steps = env.reset(seed=seed)[0]
        return sum(env.step(action)[1] for _ in range(steps))

    expected = np.array([[play(action, seed) for seed in range(5)] for action in range(3)])
    with envherd.Evaluator(lambda: Chain(exceptions=False), policy_fn, **options) as ours:
        while True:
            yield
            assert (ours.evaluate([0, 1, 2], seed=[0, 1, 2, 3, 4]).returns == expected).all()
            counts["results"] += expected.size


def pool(counts, recover, **options):
    def square(number):
        maybe_fail()
        return number**2

    with envherd.Pool(retries=100, **options) as tasks:
        while True:
            yield
            assert list(tasks.map(square, range(100))) == [number**2 for number in range(100)]
            counts["results"] += 100


def actors(counts, recover, num_workers, **options):
    def act(actor):
        for number in itertools.count():
            maybe_fail(exceptions=True)
            actor.send((envherd.worker_info().restarts, number, np.full(number % 5 * 3000, number)))

    received = collections.Counter()
    with envherd.Actors(act, num_workers, **options) as messages:
        while True:
            yield
            message = next(messages)
            life, number, array = message.data
            assert number == received[message.actor, life]
            assert np.array_equal(array, np.full(number % 5 * 3000, number))
            received[message.actor, life] += 1
            counts["results"] += 1


FRONT_ENDS = {
    each.__name__: each
    for each in (gymnasium_envs, sb3_envs, pettingzoo_envs, collector, first_ready, evaluator, pool, actors)
}


class Tally(logging.Handler):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def emit(self, record):
        if (message := record.getMessage()).startswith("envherd is restarting"):
            self.counts["faults"] += 1
            self.counts["faults during a replay"] += "during the replay" in message


def main(faults, names):
    tally, log, summary = Tally(), logging.getLogger("envherd"), {}
    log.addHandler(tally)
    before = resources()
    for name in names:
        summary[name] = tally.counts = counts = collections.Counter()
        for recover in itertools.cycle(["replay", "truncate", "replay"]):
            if counts["faults"] >= faults:
                break
            job, end = FRONT_ENDS[name](counts, recover=recover, **OPTIONS), counts["faults"] + FAULTS_A_ROUND
            while counts["faults"] < min(end, faults):
                faulthandler.dump_traceback_later(120, exit=True)
                next(job)
            job.close()
            del job
            assert resources() == before, (resources(), before)
    print(json.dumps(summary))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or FRONT_ENDS)
