"""A seeded chaos run, as a program: `python chaos.py SEED FAULTS`.

Steps vector envs while a second process, and the envs themselves, inject faults at random moments. Every
transition is checked against a serial replay. It prints a JSON summary, and fails at the first wrong one.
"""

import collections
import faulthandler
import gc
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.vector import AutoresetMode

import envherd

NUM_ENVS, NUM_WORKERS, FAULTS_A_ROUND = 6, 3, 50
TIMEOUT, START_TIMEOUT = 0.5, 8
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGSEGV": signal.SIGSEGV, "SIGSTOP": signal.SIGSTOP, "Ctrl-C": signal.SIGINT}
ACTIONS = {"exception": 2, "hang": 3, "segfault": 4}
WEIGHTS = {"SIGKILL": 4, "SIGSEGV": 2, "SIGSTOP": 1, "Ctrl-C": 4, "exception": 2, "hang": 1, "segfault": 1}

# Reads lines of "delay pid signal", and answers each when it has fired. A thread of ours could fire only
# at the moments when the main thread lets go of the GIL.
SABOTEUR = """
import os, sys, time
for line in sys.stdin:
    delay, pid, number = line.split()
    time.sleep(float(delay))
    try:
        os.kill(int(pid), int(number))
    except ProcessLookupError:
        pass
    print(flush=True)
"""


class Walk(gym.Env):
    """A random walk that depends on every action so far. A reset's info says how to replay its episode."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4000,), np.float64)
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        key = options["key"] if options else int(self.np_random.integers(2**62))
        self.walk = np.random.default_rng(key)
        self.position = self.walk.random()
        return np.full(4000, self.position), {"key": key}

    def step(self, action):
        if action == ACTIONS["exception"]:
            raise RuntimeError("injected")
        if action == ACTIONS["hang"]:
            time.sleep(999)
        if action == ACTIONS["segfault"]:
            faulthandler._sigsegv()
        self.position += self.walk.random() + action
        # Often larger than the channel, so that faults also fall in the middle of a message.
        info = {"load": np.full(20_000, self.position)} if self.walk.random() < 0.3 else {}
        return np.full(4000, self.position), self.position, self.walk.random() < 0.04, False, info


class Replay:
    """One env, serially."""

    def __init__(self):
        self.env, self.observation, self.done = Walk(), None, False

    def begin(self, observation, key):
        self.observation, self.done = self.env.reset(options={"key": int(key)})[0], False
        assert (observation == self.observation).all()

    def check(self, action, row, result, mode):
        """Checks one row of a step's result. Returns whether the env was restarted."""
        observation, reward, terminated, truncated = (part[row] for part in result[:4])
        infos = result[4]
        restarted = bool(infos.get("worker_restarted", {row: False})[row])
        if self.done:
            assert (reward, terminated, truncated) == (0, False, False)
            self.begin(observation, infos["key"][row])
            return restarted
        expected = (self.observation, 0, False, True, {}) if restarted else self.env.step(action)
        self.observation, self.done = expected[0], expected[2] or expected[3]
        assert (reward, terminated, truncated) == expected[1:4]
        if self.done and mode is AutoresetMode.SAME_STEP:
            self.begin(observation, infos["key"][row])
            observation, infos = infos["final_obs"][row], infos["final_info"]
        assert (observation == expected[0]).all()
        assert bool(infos.get("_load", {row: False})[row]) == ("load" in expected[4])
        assert "load" not in expected[4] or (infos["load"][row] == expected[4]["load"]).all()
        return restarted


class Round:
    """One vector env, and the faults that it suffers."""

    def __init__(self, number, rng, saboteur, counts):
        self.rng, self.saboteur, self.counts = rng, saboteur, counts
        self.mode = list(AutoresetMode)[number % 3]
        self.first_ready = number % 2 == 1 and self.mode is not AutoresetMode.DISABLED
        self.envs = envherd.VectorEnv(
            [Walk] * NUM_ENVS,
            autoreset_mode=self.mode,
            shared_memory=number % 5 != 4,
            num_workers=NUM_WORKERS,
            timeout=TIMEOUT,
            start_timeout=START_TIMEOUT,
            max_restarts=10**6,
            recover="replay" if number % 4 >= 2 else "truncate",
        )
        self.replays = [Replay() for _ in range(NUM_ENVS)]
        self.actions = np.zeros(NUM_ENVS, int)
        self.idle, self.poison = [], None
        self.reset()

    def reset(self, mask=None):
        observations, infos = self.envs.reset(options=None if mask is None else {"reset_mask": mask})
        for env, replay in enumerate(self.replays):
            if mask is None or mask[env]:
                replay.begin(observations[env], infos["key"][env])
            assert (observations[env] == replay.observation).all()
        self.idle = list(range(NUM_ENVS))

    def step(self):
        for env in self.idle:
            self.actions[env] = self.rng.randrange(2)
        live = [env for env in self.idle if not self.replays[env].done]
        if self.poison and live:
            self.actions[self.rng.choice(live)], self.poison = self.poison, None
        if self.first_ready:
            self.envs.send(self.actions[self.idle], self.idle)
            result = self.envs.recv()
            self.idle = result[5].tolist()
        else:
            result = self.envs.step(self.actions)
        for row, env in enumerate(self.idle):
            self.counts["restarted envs"] += self.replays[env].check(self.actions[env], row, result, self.mode)
        self.counts["transitions"] += len(self.idle)
        done = np.array([replay.done for replay in self.replays])
        if self.mode is AutoresetMode.DISABLED and done.any():
            self.reset(done)

    def fire(self, delay, pid, number):
        print(delay, pid, int(number), file=self.saboteur.stdin, flush=True)

    def suffer(self, kind):
        """Injects one fault, or a kill and then a second fault while its restart is under way."""
        stats = self.envs.stats()
        victim = self.rng.choice([row for row in stats if row.pid] or [None])
        signals = 0
        if victim and self.rng.random() < 0.25:
            self.fire(0, victim.pid, signal.SIGKILL)
            self.counts["SIGKILL"] += 1
            self.counts["second faults during a restart"] += 1
            signals += 1
        delay = self.rng.random() * 0.02
        if kind == "Ctrl-C":
            try:
                self.fire(delay, os.getpid(), signal.SIGINT)
                while True:
                    self.step()
            except KeyboardInterrupt:
                signals += 1
                self.poison = None
                self.reset()
        elif kind in ACTIONS:
            self.poison = ACTIONS[kind]
        elif signals:  # aimed at the successor, as soon as it exists
            striker = threading.Thread(target=self.strike_successor, args=(kind,))
            striker.start()
            while striker.is_alive():
                self.step()
        elif victim:
            self.fire(delay, victim.pid, SIGNALS[kind])
            signals += 1
        self.counts[kind] += 1
        end = time.monotonic() + 0.03
        while self.poison or time.monotonic() < end or any(row.state == "starting" for row in self.envs.stats()):
            self.step()
        for _ in range(signals):
            self.saboteur.stdout.readline()
        self.recover()

    def strike_successor(self, kind):
        began = time.monotonic()
        while time.monotonic() < began + 5:
            for worker in self.envs._engine.workers:
                if not worker.ready and worker.process.pid:
                    try:
                        return os.kill(worker.process.pid, SIGNALS[kind])
                    except ProcessLookupError:
                        return None
            time.sleep(0.0005)

    def recover(self):
        """Steps until every env has answered twice, which no stopped or dead worker can."""
        answers = collections.Counter()
        while min(answers[env] for env in range(NUM_ENVS)) < 2:
            self.step()
            answers.update(self.idle)


def resources():
    gc.collect()
    me = psutil.Process()
    return (
        me.num_fds(),
        len(me.children(recursive=True)),
        sum("envherd" in area.path and area.path.endswith(")") for area in me.memory_maps()),
    )


def main(seed, faults):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("envherd").setLevel(logging.ERROR)
    rng, counts = random.Random(seed), collections.Counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", SABOTEUR], **pipes) as saboteur:
        before, number = resources(), seed
        while (done := sum(counts[kind] for kind in WEIGHTS)) < faults:
            game = Round(number, rng, saboteur, counts)
            while sum(counts[kind] for kind in WEIGHTS) < min(faults, done + min(FAULTS_A_ROUND, faults // 6)):
                faulthandler.dump_traceback_later(60, exit=True)
                game.suffer(rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0])
            game.envs.close()
            del game
            number += 1
            assert resources() == before, (resources(), before)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
