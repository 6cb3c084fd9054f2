"""An env that is called restored goes on as it would have, wherever its state lies."""

import collections
import functools
import pickle
import random
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest
from marks import only_in_soak, posix_only
from support import kill

import envherd

# Each is the text that makes a store, and an expression that counts in the store `s`.
STORES = {
    "list": ("[0]", "s.__setitem__(0, s[0] + 1) or s[0]"),
    "count": ("itertools.count()", "next(s)"),
    "cycle": ("itertools.cycle(range(1000))", "next(s)"),
    "iterator": ("iter(range(10**6))", "next(s)"),
    "generator": ("(number for number in range(10**6))", "next(s)"),
    "loop without a variable": ("ticking()", "next(s)"),
    "native iterator": ("np.arange(1000).flat", "next(s)"),
    "file": ("io.BytesIO(bytes(range(256)))", "s.read(1)[0]"),
    "array": ("np.zeros(1)", "np.add(s, 1, out=s)[0]"),
    "large array": ("np.zeros(100_000)", "np.add(s[-1:], 1, out=s[-1:])[0]"),
    "array of objects": ("np.array([[0], None], object)", "s[0].append(0) or len(s[0])"),
    "long deque": ("collections.deque([0] * 100, 100)", "s.append(s[-1] + 1) or s[-1]"),
    "very long deque": ("collections.deque([0] * 9000, 9000)", "s.append(s[-1] + 1) or s[-1]"),
    "set": ("set()", "s.add(len(s)) or len(s)"),
    "order": ("collections.OrderedDict.fromkeys(range(200))", "s.move_to_end(next(iter(s))) or next(iter(s))"),
    "bound __next__": ("itertools.count().__next__", "s()"),
    "native queue": ("queue.SimpleQueue()", "s.put(0) or s.qsize()"),
    "buffer": ("memoryview(bytearray(1))", "s.__setitem__(0, s[0] + 1) or s[0]"),
    "space": ("gym.spaces.Box(0, 0, (1,))", "np.add(s.high, 1, out=s.high)[0]"),
    "closure": ("counter()", "s()"),
    "slots": ("Slotted()", "s.bump()"),
    "beside a function and a lock": ("Tally()", "s.bump()"),
}
# Each is the text that puts the store `{}` into something, and the way back to it.
HOLDERS = [
    ("{}", "{}"),
    ("dict(a=[{}], b=print)", "{}['a'][0]"),
    ("Tally({})", "{}.held"),
    ("types.SimpleNamespace(it={})", "{}.it"),
    ("(lambda it: lambda: it)({})", "{}()"),
    ("functools.partial(lambda it: it, {})", "{}()"),
    ("nested({}, 12)", "inmost({})"),
    ("nested({}, 3000)", "inmost({})"),
    ("[*map(Tally, range(150)), {}]", "{}[-1]"),
]
# Each is a program with `make`, and the words by which the log names its state.
HOMES = {
    "attribute": (
        """
class Paying(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.store = MAKE
    def reward(self, reward):
        return pay(self.store)
make = lambda: Paying(base())""",
        "keep=['store']",
    ),
    "class": (
        """
class Paying(gym.RewardWrapper):
    store = [MAKE]
    def reward(self, reward):
        return pay(type(self).store[0])
make = lambda: Paying(base())""",
        "the class attribute Paying.store",
    ),
    "global": (
        """
STORE = MAKE
make = lambda: gym.wrappers.TransformReward(base(), lambda _: pay(STORE))""",
        "the global program.STORE",
    ),
    "singleton": (
        """
the_store = functools.cache(lambda: MAKE)
make = lambda: gym.wrappers.TransformReward(base(), lambda _: pay(the_store()))""",
        "the global program.the_store",
    ),
    "closure": (
        """
def make():
    store = MAKE
    return gym.wrappers.TransformReward(base(), lambda _: pay(store))""",
        "keep=['func']",
    ),
    "default": (
        """
def reward(_, store=MAKE):
    return pay(store)
make = lambda: gym.wrappers.TransformReward(base(), reward)""",
        "TransformReward.func",
    ),
}
PRELUDE = """
import collections, functools, io, itertools, queue, threading, types
import gymnasium as gym, numpy as np

class Slotted:
    __slots__ = "count", "held", "lock", "report"
    def __init__(self, held=None):
        self.count, self.held, self.lock, self.report = 0, held, threading.Lock(), print
    def bump(self):
        self.count += 1
        return self.count

class Tally(Slotted):
    def close(self): pass

def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
        return count
    return bump

def ticking():
    yield from [0] * 40 + [40] * 1000

def nested(it, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), (it,))

def inmost(it):
    while type(it) is list:
        it = it[0]
    return it[0]

def base():
    return gym.make("CartPole-v1", max_episode_steps=5)

def pay(it):
    s = FIND
    return float((COUNT) // 40)
"""


def program(folder, home, store, holders=(), counts=True):
    """Its count shows only after 40 steps, so a replay before then finds nothing wrong."""
    make, count = STORES[store]
    find = "it"
    for holder, _ in holders:
        make = holder.format(make)
    for _, way in reversed(holders):
        find = way.format(find)
    text = (PRELUDE + HOMES[home][0]).replace("MAKE", make).replace("FIND", find)
    (folder / "program.py").write_text(text.replace("COUNT", count if counts else "0"))
    return folder / "program.py"


def opened(path, **options):
    """With the program as a new process would have it."""

    def make():
        module = sys.modules["program"] = types.ModuleType("program")
        module.__file__ = str(path)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module.make()

    return envherd.VectorEnv([make], **{"num_workers": 0, "recover": "replay", **options})


@pytest.fixture(autouse=True)
def _without_the_program():
    yield
    sys.modules.pop("program", None)


def rewards(envs, steps):
    return [envs.step([step % 2])[1][0] for step in range(steps)]


def resumed(opener, steps=20, **options):
    """Whether it is called restored, and whether it goes on as the saved env does."""
    with opener(**options) as envs:
        envs.reset(seed=0)
        rewards(envs, steps)
        state = pickle.dumps(envs.state_dict())
        expected = rewards(envs, 60)
    with opener(**options) as envs:
        restored = envs.load_state_dict(pickle.loads(state))[1]["restored"][0]
        return restored, rewards(envs, 60) == expected


@pytest.mark.parametrize("seed", [*range(88), *(pytest.param(seed, marks=only_in_soak) for seed in range(88, 400))])
def test_what_is_called_restored_goes_on_equal_and_what_is_not_is_named(seed, tmp_path, caplog):
    rng = random.Random(seed)
    home = rng.choice(list(HOMES))
    store = list(STORES)[seed % len(STORES)]
    holders = rng.choices(HOLDERS, k=rng.randrange(3))
    counts = rng.random() < 0.8
    path = program(tmp_path, home, store, holders, counts)
    steps = rng.choice([3, 20, 23, 24])
    restored, is_equal = resumed(functools.partial(opened, path), steps)
    assert is_equal or not restored
    assert is_equal == (not counts or steps == 3)  # the first episode is replayed whole
    if not restored:
        assert HOMES[home][1] in caplog.text
    is_unknown = store == "native iterator" or any("3000" in holder for holder, _ in holders)
    if is_equal and not is_unknown and home != "singleton":  # which only a step makes
        assert restored and not caplog.text


@pytest.mark.parametrize(("home", "keep"), [("attribute", "store"), ("closure", "func")])
@pytest.mark.parametrize("store", ["iterator", "very long deque", "closure"])
def test_the_advice_keeps_it(home, keep, store, tmp_path):
    assert resumed(functools.partial(opened, program(tmp_path, home, store)), keep=[keep]) == (True, True)


@posix_only
@pytest.mark.parametrize(
    ("home", "store", "counts", "words"),
    [
        ("closure", "generator", True, "TransformReward.func differs"),
        ("class", "long deque", True, "the class attribute Paying.store differs"),
        ("attribute", "very long deque", True, "Paying.store may differ"),
        ("global", "long deque", False, None),
    ],
)
def test_a_restart_is_not_called_recovered_either(home, store, counts, words, tmp_path, caplog):
    restarts = []
    path = program(tmp_path, home, store, counts=counts)
    with opened(path, num_workers=1, max_restarts=1, on_restart=restarts.append) as envs:
        envs.reset(seed=0)
        rewards(envs, 20)
        kill(envs.stats()[0].pid)
        assert not envs.step([0])[3][0]
    assert restarts[0].recovered == (() if words else (0,))
    assert (words or "") in caplog.text


# Each is the body of a wrapper that gets at the module `tallies` in a way that its globals do not show.
WAYS_TO_A_MODULE = {
    "imported in a step": """
    def reward(self, reward):
        import tallies
        tallies.COUNT += STEP
        return float(tallies.COUNT // 40)""",
    "its function, imported in a step": """
    def reward(self, reward):
        from tallies import add
        return float(add(STEP) // 40)""",
    "held as an attribute": """
    def reset(self, **arguments):
        self.module = __import__("".join(["tal", "lies"]))
        return self.env.reset(**arguments)
    def reward(self, reward):
        self.module.COUNT += STEP
        return float(self.module.COUNT // 40)""",
}


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("way", WAYS_TO_A_MODULE)
@pytest.mark.parametrize(("step", "steps"), [(1, 9), (1, 20), (0, 20)])
def test_a_module_that_comes_into_reach_late_is_compared(way, step, steps, tmp_path, monkeypatch, caplog):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tallies.py").write_text("COUNT = 0\ndef add(n):\n    global COUNT\n    COUNT += n\n    return COUNT")
    path = tmp_path / "program.py"
    body = WAYS_TO_A_MODULE[way].replace("STEP", str(step))
    path.write_text(f"{PRELUDE}\nclass Paying(gym.RewardWrapper):{body}\nmake = lambda: Paying(base())")
    assert resumed(functools.partial(opened, path), steps, num_workers=1) == (not step, not step)
    assert ("the global tallies.COUNT" in caplog.text) == bool(step)
    restarts = []
    with opened(path, num_workers=1, max_restarts=1, on_restart=restarts.append) as envs:
        envs.reset(seed=0)
        rewards(envs, steps)
        kill(envs.stats()[0].pid)
        envs.step([0])
    assert restarts[0].recovered == (() if step else (0,))


def wrapped(wrap):
    def make():
        return wrap(gym.make("CartPole-v1", max_episode_steps=5))

    return functools.partial(envherd.VectorEnv, [make], num_workers=0, recover="replay")


class Gridworld(gym.Env):
    """It counts its episodes in an attribute that has the name by which a wrapper holds its env."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, make):
        self.env = make(self)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        if self.time == 3 and self.env is not self:
            self.env[0] += 1
        return 0, float(self.env is not self and self.env[0] // 9), self.time == 3, False, {}


@pytest.mark.parametrize("make", [lambda _: [0], lambda _: np.zeros(2), lambda _: collections.Counter()])
def test_an_attribute_named_env_is_compared_and_kept_like_any_other(make, caplog):
    opener = functools.partial(envherd.VectorEnv, [lambda: Gridworld(make)], num_workers=0, recover="replay")
    assert resumed(opener) == (False, False) and "keep=['env']" in caplog.text
    assert resumed(opener, keep=["env"]) == (True, True)


def test_an_env_may_hold_itself_under_that_name():
    env_fns = [lambda: Gridworld(lambda env: env)]
    assert resumed(functools.partial(envherd.VectorEnv, env_fns, num_workers=0, recover="replay")) == (True, True)


class Noise:
    def __init__(self):
        self.source = np.random.default_rng()

    def add(self, reward):
        return reward + self.source.random()


@pytest.mark.parametrize(
    "noise",
    [lambda: Noise().add, lambda: (lambda source: lambda _: source.random())(random.Random())],
    ids=["in an object", "in a closure"],
)
def test_a_generator_needs_no_naming(noise):
    assert resumed(wrapped(lambda env: gym.wrappers.TransformReward(env, noise()))) == (True, True)


@pytest.mark.parametrize("cache", ["functools.cache", "functools.lru_cache(4)"])
def test_a_cache_that_only_an_earlier_episode_has_filled_does_not_count(cache, tmp_path, caplog):
    path = tmp_path / "program.py"
    path.write_text(f"""{PRELUDE}
table = {cache}(lambda size: np.arange(size))
class Looking(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            table(3)
        return self.env.reset(seed=seed)
make = lambda: Looking(base())""")
    assert resumed(functools.partial(opened, path), 20) == (True, True)
    assert not caplog.text


def test_a_function_that_changes_the_env_inside_is_noticed(caplog):
    def wrap(env):
        def reward(reward):
            env.unwrapped.x_threshold -= 0.01
            return reward

        return gym.wrappers.TransformReward(env, reward)

    assert not resumed(wrapped(wrap))[0] and "CartPoleEnv.x_threshold" in caplog.text


class Lengthening(gym.Wrapper):
    def reset(self, **arguments):
        self.env._max_episode_steps += 0.1
        return self.env.reset(**arguments)


def test_so_is_a_wrapper_that_changes_one_of_gymnasiums(caplog):
    assert resumed(wrapped(Lengthening)) == (False, False) and "TimeLimit._max_episode_steps" in caplog.text


class Holding(gym.RewardWrapper):
    def __init__(self, env, make, change):
        super().__init__(env)
        self.held = make()
        self.change = change

    def open_window(self):
        self.held = self.lock = threading.Lock()

    def reward(self, reward):
        self.held = self.change(self.held)
        return reward


@pytest.mark.parametrize(
    ("library", "make"),
    [("pandas", lambda pd: pd.DataFrame({"visits": [0.0]})), ("torch", lambda torch: torch.zeros(3))],
)
@pytest.mark.parametrize("step", [0, 1])
def test_a_librarys_table_is_compared(library, make, step):
    make = functools.partial(make, pytest.importorskip(library))
    assert resumed(wrapped(lambda env: Holding(env, make, lambda held: held + step)))[0] == (not step)


def test_a_handle_that_one_env_has_made_on_demand_is_no_state():
    opener = wrapped(lambda env: Holding(env, lambda: None, dict))
    with opener() as envs, opener() as others:
        envs.reset(seed=0)
        envs.call("open_window")
        assert others.load_state_dict(envs.state_dict())[1]["restored"].all()


def test_the_checksums_of_an_earlier_release_are_still_compared():
    opener = wrapped(lambda env: Holding(env, lambda: [1, {"a": 2.5}], list))
    with opener() as envs:
        envs.reset(seed=0)
        state = envs.state_dict()
        for checksum, restored in [(1557516783, True), (1, False)]:
            stored = {"changed": {"Holding.held": checksum}, "unchanged": {}, "thorough": True}
            state["envs"][0]["episode"]["snapshots"][0]["attributes"] = stored
            assert envs.load_state_dict(state)[1]["restored"][0] == restored
