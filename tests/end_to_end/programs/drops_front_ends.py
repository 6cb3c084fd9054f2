"""Drops each front end while the garbage collector is off, and prints those that live on.

The argument says which error is met and overcome as they start: that of a setting or of a factory that cannot be
pickled, or that of a space which this process can load only once it has built an env.
"""

import gc
import importlib
import sys
import weakref

import gymnasium as gym
import settings  # noqa: F401 - one of them cannot be pickled

import envherd

case = sys.argv[1]
levels = (level for level in range(3)) if case == "factory" else None


def make():
    env = gym.make("CartPole-v1")
    env.levels = levels
    if case == "space":
        sys.path.append("vendor")
        env.action_space = importlib.import_module("late").Two(2)
    return env


def act(actor):
    actor.send(make().spec.id)


front_ends = [lambda: envherd.VectorEnv([make])]
if case != "space":
    front_ends += [
        lambda: envherd.Actors(act, 1),
        lambda: envherd.Pool(1, initializer=make),
        lambda: envherd.Evaluator(make, lambda *_: 0, num_workers=1),
        lambda: envherd.Collector([make], lambda _: lambda seen: [0] * len(seen), steps=2),
    ]
gc.disable()
for build in front_ends:
    if (alive := weakref.ref(build())()) is not None:
        print(type(alive).__name__)
print("built here:", "late" in sys.modules)
