"""The walk and the descriptions that are made with it."""

import collections
import functools
import itertools
import pickle
import random
import threading
import types

import numpy as np
import pytest

from envherd._program import description, walk
from envherd._program.description import Describer, differences
from envherd._program.reach import Reach


def describe(roots):
    describer = Describer(is_closed=lambda module: False, skips=lambda module: False)
    for root, value in roots.items():
        describer.add(root, value)
    return describer.description


def paths(ours, theirs):
    found = differences(describe({0: ours}), pickle.loads(pickle.dumps(describe({0: theirs}))), [0])
    return ["".join(each.path) for each in found]


def test_none_of_an_objects_code_is_run():
    ran = []

    def trap(*arguments):
        ran.append(arguments)
        raise RuntimeError

    hooks = ("__getattr__", "__getattribute__", "__eq__", "__iter__", "__len__", "__repr__", "__reduce_ex__", "items")
    traps = {**dict.fromkeys(hooks, trap), "__class__": property(trap), "size": property(trap)}
    meta = type("Meta", (type,), {"__eq__": trap, "__hash__": trap, "__getattr__": trap})
    held = [meta("Trap", (base,), traps)() for base in (object, dict, list, set, collections.deque, int, str)]
    held += [meta("Lazy", (types.ModuleType,), traps)("lazy"), meta("Hiding", (), {"__dict__": property(trap)})()]
    assert paths(held, held) == []
    assert set(map(id, held)) <= set(Reach([held]).objects)
    assert len(ran) == 0


def test_cycles_and_long_chains_are_followed_to_their_ends():
    def chain(last):
        first = link = {}
        for _ in range(5000):
            link["next"] = link = link.setdefault("next", {"first": first})
        link["value"] = last
        return types.SimpleNamespace(start=first)

    assert paths(chain(1), chain(1)) == []
    (path,) = paths(chain(1), chain(2))
    assert path.endswith("['value']")


def test_where_it_stops_it_does_not_say_the_same(monkeypatch):
    monkeypatch.setattr(description, "_MAX_NODES", 50)
    value = [types.SimpleNamespace(inner=[place]) for place in range(40)]
    assert paths(value, value) != []
    assert not walk.Walk(10).add([value], walk.referents).is_complete


def test_another_thread_may_change_what_is_being_described():
    table = {}
    queue = collections.deque(maxlen=50)
    stop = threading.Event()

    def churn():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            table[number] = [number]
            table.pop(number - 50, None)
            queue.append([number])

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert all(describe({0: [table, queue]}).nodes for _ in range(100))
    finally:
        stop.set()
        thread.join()


def cached(inner, size):
    results = [2, inner, 1]
    function = functools.lru_cache(size)(lambda key: results.pop())
    for key in "a", "wanted", 3:
        function(key)
    return function


HOLDERS = [
    lambda inner: {"key": inner},
    lambda inner: [*range(300), inner],
    lambda inner: collections.deque([inner]),
    lambda inner: types.SimpleNamespace(inner=inner),
    lambda inner: lambda: inner,
    lambda inner: lambda held=inner: None,
    lambda inner: functools.partial(print, end=inner),
    lambda inner: type("Holder", (), {"inner": inner}),
    lambda inner: types.MappingProxyType({1: inner}),
    lambda inner: iter([0, inner]),
    lambda inner: (each for each in [inner]),
    lambda inner: cached(inner, None),
    lambda inner: cached(inner, 8),
]
LEAVES = [int, float, str, bytes, lambda n: np.full(500, n), lambda n: {n}, itertools.count, random.Random]


@pytest.mark.parametrize("seed", range(100))
def test_two_nests_differ_exactly_if_their_leaves_do(seed):
    def nest(number):
        rng = random.Random(seed)
        value = rng.choice(LEAVES)(number)
        for _ in range(rng.randint(0, 9)):
            value = rng.choice(HOLDERS)(value)
        return value

    assert paths(nest(1), nest(1)) == []
    assert len(paths(nest(1), nest(2))) == 1
