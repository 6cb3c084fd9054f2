"""Changes nested state at random between sends, and compares what a worker reads with what cloudpickle would bring."""

import collections
import random
import subprocess
import sys
import types

import cloudpickle
import gymnasium
import numpy as np

import envherd

ROUNDS = 100


class Box:
    __slots__ = ("inner",)


def nest(rng, depth):
    """A value, a function that changes a number deep inside it, and one that reads that number."""
    if depth == 0:
        cell = rng.choice([[0], np.zeros(3, int), np.zeros(200_000, int), bytearray(1), collections.deque([0])])
        return cell, lambda number: cell.__setitem__(-1, number), lambda value: int(value[-1])
    inner, change, read = nest(rng, depth - 1)
    box = Box()
    box.inner = inner
    value, unwrap = rng.choice(
        [
            ({"key": inner}, lambda value: value["key"]),
            ([*range(3000), inner], lambda value: value[-1]),
            ((inner,), lambda value: value[0]),
            (types.SimpleNamespace(inner=inner), lambda value: value.inner),
            (collections.deque([inner]), lambda value: value[0]),
            (box, lambda value: value.inner),
            (lambda: inner, lambda value: value()),
            (type("Holder", (), {"inner": [inner]}), lambda value: value.inner[0]),
        ]
    )
    return value, change, lambda value: read(unwrap(value))


rng = random.Random(sys.argv[1])
nests = [nest(rng, depth) for depth in (0, 1, 2, 4, 8, 12)]
reads = [read for _, _, read in nests]
read_by_a_method = [value for value, _, _ in nests[::2]]
count = 0


class Base:
    level = 0


class Subject(Base):
    held = [value for value, _, _ in nests[1::2]]

    def read(self):
        values = zip([*read_by_a_method, *self.held], [*reads[::2], *reads[1::2]], strict=True)
        return self.level, count, [read(value) for value, read in values]


def look():
    return Subject().read()


class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)
    starts_with = Subject

    def run(self, function):
        return function()


def act(actor):
    while True:
        actor.send(actor.weights(wait=True)())


def change_something():
    global count
    number = rng.randrange(3)  # few values, so that earlier states come back
    kind = rng.randrange(6)
    if kind == 0:
        count = number
    elif kind == 1:
        rng.choice([Base, Subject]).level = number
    elif kind == 2 and "level" in vars(Subject):
        del Subject.level
    elif kind != 5:
        rng.choice(nests)[1](number)


# It forgets its classes after each pickle, and so loads each as a new process would.
ORACLE = """
import pickle, sys, cloudpickle
while sys.stdin.buffer.peek():
    print(pickle.load(sys.stdin.buffer)(), flush=True)
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
"""


def check(send):
    with subprocess.Popen([sys.executable, "-c", ORACLE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as oracle:
        for _ in range(ROUNDS):
            change_something()
            cloudpickle.dump(look, oracle.stdin)
            oracle.stdin.flush()
            wanted = oracle.stdout.readline().decode().strip()
            assert (seen := str(send())) == wanted, (seen, wanted)
    print(ROUNDS)


if sys.argv[1] == "call":
    with envherd.VectorEnv([Env]) as envs:
        check(lambda: envs.call("run", look)[0])
elif sys.argv[1] == "actors":
    with envherd.Actors(act, 1, weights=look) as actors:
        next(actors)
        check(lambda: (actors.publish(look), next(actors).data)[1])
else:
    with envherd.Pool(1, inherit="all" if "snapshot" in sys.argv[1] else "auto") as pool:
        check(lambda: pool.submit(look).result())
