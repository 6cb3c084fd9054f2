"""Envs with one fault each, for the tests of the command line. Workers import this module."""

import functools
import os
import random
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import support
from gymnasium import spaces


class Sound(gym.Env):
    """Has no fault, and is not known to be safe to pack."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def act(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.act()
        return self.observe(), 1.0, self.time == 20, False, {}


class Raises(Sound):
    def act(self):
        if self.time == 7:
            raise ValueError("no level [bold]nine[/bold] in caf\u00e9 \u4e16\u754c")


class RaisesWhenBuilt(Sound):
    def __init__(self):
        raise FileNotFoundError("arm.xml")


class Exits(Sound):
    def act(self):
        sys.exit(3)


class Crashes(Sound):
    def act(self):
        support.segfault()


class Hangs(Sound):
    def act(self):
        support.hang_holding_the_gil()


class OldApi(Sound):
    def step(self, action):
        return super().step(action)[:4]


class OutOfBounds(Sound):
    def observe(self):
        return np.array([0, 2.5 if self.time == 13 else 0], np.float32)


class WrongKeyType(Sound):
    observation_space = spaces.Dict(arm=Sound.observation_space)

    def observe(self):
        return {"arm": super().observe().astype(np.float64 if self.time == 13 else np.float32)}


class NotANumber(Sound):
    def observe(self):
        return np.array([np.nan if self.time == 13 else 0, 0], np.float32)


class NoOptions(Sound):
    def reset(self, *, seed=None):
        return super().reset(seed=seed)


class Unseeded(Sound):
    def observe(self):
        rng = np.random.default_rng() if self.time > 5 else self.np_random
        return rng.uniform(-1, 1, 2).astype(np.float32)


class Remembers(Sound):
    steps = 0

    def act(self):
        self.steps += 1

    def observe(self):
        return np.full(2, 1 / self.steps if self.time > 5 else 0, np.float32)


class CountsEpisodes(Sound):
    def reset(self, *, seed=None, options=None):
        self.episodes = 1 if seed is not None else getattr(self, "episodes", 0) + 1
        return super().reset(seed=seed)

    def observe(self):
        return np.full(2, 1 / self.episodes, np.float32)


class GlobalGenerators(Sound):
    def observe(self):
        return np.array([random.random(), np.random.random()], np.float32) if self.time > 5 else super().observe()


class SharedState(Sound):
    world = {}

    def reset(self, *, seed=None, options=None):
        self.world["ticks"] = 0
        return super().reset(seed=seed)

    def observe(self):
        self.world["ticks"] += 1
        return np.full(2, 1 / self.world["ticks"], np.float32)


class WronglyDeclared(SharedState):
    metadata = {"render_modes": [], "envherd_pack": True}


class Singleton(Sound):
    taken = False

    def __init__(self):
        if Singleton.taken:
            os._exit(9)
        Singleton.taken = True

    def close(self):
        Singleton.taken = False


class OneOnTheMachine(Sound):
    def __init__(self):
        open("simulator.lock", "x").close()

    def close(self):
        os.remove("simulator.lock")


class Sluggard(Sound):
    """Waits, leaks memory and threads, and leaves a process behind."""

    def __init__(self):
        self.kept = []
        self.steps = 0

    def act(self):
        self.steps += 1
        time.sleep(0.005)
        self.kept.append(b"x" * 200_000)
        if self.steps % 10 == 0:
            threading.Thread(target=support.hang, daemon=True).start()

    def close(self):
        """Not in a step, where the new interpreter's start would count as computing."""
        self.kept.append(subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]))


class Noisy(Sound):
    def __init__(self):
        print("simulator 1.0 is starting")


class Unforkable(Sound):
    """Crashes in Gymnasium's workers, and raises in a SyncVectorEnv."""

    def act(self):
        frame = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename.endswith("async_vector_env.py"):
                os._exit(7)
            if frame.f_code.co_filename.endswith("sync_vector_env.py"):
                raise RuntimeError("not [red]here[/red]")


def _locked(lock):
    return Sound()


unpicklable = functools.partial(_locked, threading.Lock())
instance = Sound()


def needs_arguments(level):
    return Sound()


def returns_nothing():
    Sound()


def needs_a_package():
    import no_such_simulator  # noqa: F401


def needs_an_extra():
    raise gym.error.DependencyNotInstalled('Box2D is not installed, run `pip install "gymnasium[box2d]"`')


gym.register("Sound-v0", Sound)
