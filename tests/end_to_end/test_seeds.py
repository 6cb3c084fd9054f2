"""With no seed of its own, a class follows the program's. Workers have one hash seed."""

import os
import pickle
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import envherd
from envherd._runtime.worker.randomness.generators import ProgramGenerators, global_states


@pytest.fixture(autouse=True)
def unseeded():
    """The generators are as in a program that has seeded none, and are put back afterwards."""
    if not hasattr(np.random, "set_bit_generator"):
        pytest.skip("before NumPy 1.24 a seeding cannot be undone")
    before = ProgramGenerators()
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    yield
    before.load()


class World(gym.Env):
    """It draws a world as it is built, and a start at each reset."""

    observation_space = gym.spaces.Box(0, 2, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.world = np.random.random() + random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.world, self.np_random.random()]), {}

    def step(self, action):
        return np.zeros(2), 0.0, False, False, {}


def draws():
    found = {"random": random.random(), "numpy": np.random.random()}
    return {**found, "torch": sys.modules["torch"].rand(()).item()} if "torch" in sys.modules else found


def policy_fn(weights):
    return lambda seen: (np.zeros(len(seen), int), {name: np.full(len(seen), each) for name, each in draws().items()})


def collector(**options):
    return envherd.Collector([World] * 2, policy_fn, steps=1, **{"groups": 2, "num_workers": 0, **options})


def reset_with(seed):
    with envherd.VectorEnv([World] * 2, num_workers=0) as envs:
        envs.reset(seed=seed)


def evaluate_with(seed):
    with envherd.Evaluator(World, lambda _: lambda seen: 0, num_workers=0) as evaluator:
        evaluator.evaluate([0], seed=seed, max_steps=1)


def evaluate_policy_with(seed):
    envherd.evaluate_policy(lambda seen, _: np.zeros(len(seen), int), World, seed=seed, max_steps=1, num_envs=1)


def collect_with(seed):
    collector(seed=seed).close()


@pytest.mark.parametrize("use", [reset_with, evaluate_with, evaluate_policy_with, collect_with])
@pytest.mark.parametrize("seed", ["42", b"42", bytearray(b"42")], ids=repr)
def test_text_is_no_list_of_seeds(use, seed):
    with pytest.raises((TypeError, ValueError), match=r"seed must be .*42"):
        use(seed)


def seen_by(opened):
    """By what it came from, a number of each group or actor."""
    with opened:
        if isinstance(opened, envherd.Actors):
            sent = [message.data for message in opened.gather()]
            return {name: [each[name] for each in sent] for name in sent[0]}
        batch = opened.collect()
    worlds, starts = batch.observations[0].T.tolist()
    return {"world": worlds, "start": starts, **{name: each[0].tolist() for name, each in batch.extras.items()}}


def actors(**options):
    return envherd.Actors(lambda actor: actor.send({**draws(), "start": actor.seed}), 2, **options)


def alike(first, second):
    return {name for name in first if set(first[name]) & set(second.get(name, ()))}


@pytest.mark.parametrize("make", [collector, actors])
def test_each_generator_follows_the_programs_own(make):
    def run(for_random, for_numpy):
        random.seed(for_random)
        np.random.seed(for_numpy)
        return seen_by(make())

    first = run(1, 1)
    assert all(len(set(numbers)) == 2 for numbers in first.values())
    assert alike(first, run(1, 1)) >= set(first) - {"torch"}
    assert alike(first, run(2, 1)) - {"torch"} == {"numpy", "start"}
    assert alike(first, run(1, 2)) - {"torch"} == {"random"}


def test_torchs_too():
    torch = pytest.importorskip("torch")

    def run(seed):
        torch.manual_seed(seed)
        torch.nn.Linear(2, 2)
        random.random()
        np.random.random()
        return seen_by(collector())

    first = run(1)
    assert alike(first, run(1)) == {"torch"} and not alike(first, run(2))


def test_the_worker_count_does_not_matter():
    runs = []
    for workers in (0, 2):
        random.seed(3)
        np.random.seed(3)
        runs.append(seen_by(collector(num_workers=workers)))
    assert alike(*runs) - {"torch"} == {"world", "start", "random", "numpy"}


def test_actors_in_an_unseeded_program_never_repeat():
    assert not alike(seen_by(actors()), seen_by(actors()))


def test_a_collector_repeats_a_closed_one_only_while_the_programs_generators_stand_still():
    first = seen_by(collector())
    assert alike(first, seen_by(collector())) >= {"start", "random", "numpy"}
    random.random()
    np.random.random()
    assert alike(first, seen_by(collector())) <= {"torch"}


def test_one_seeding_does_not_make_two_the_same():
    random.seed(1)
    np.random.seed(1)
    training, test = collector(), collector()
    first = seen_by(training)
    assert not alike(first, seen_by(test))


def test_nothing_is_drawn_from_the_program():
    np.random.seed(1)
    np.random.normal()
    before = pickle.dumps(global_states())
    seen_by(collector())
    assert pickle.dumps(global_states()) == before


def test_a_list_has_a_seed_for_each_env():
    seen = seen_by(collector(seed=np.array([9, 4])))
    assert seen["start"] == [np.random.default_rng(seed).random() for seed in (9, 4)]
    assert not alike(seen, seen_by(collector(seed=[9, 5]))) - {"start"}
    assert alike(seen_by(collector(seed=[4, 5])), seen_by(collector(seed=4))) == set(seen) - {"world"}


@pytest.mark.parametrize("seed", [[1], [1, None], [1, -1], [1, 1.5], -1, 1.5, True, "12"], ids=repr)
def test_a_bad_seed_is_refused(seed):
    with pytest.raises((TypeError, ValueError), match="seed"):
        collector(seed=seed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [collector, actors])
def test_ranks_that_may_collect_the_same_are_warned(make, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    make().close()
    np.random.seed(0)
    make(seed=0).close()
    with pytest.warns(UserWarning, match="every rank") as caught:
        make().close()
    assert caught[0].filename == __file__


def hash_under(seed):
    command = [sys.executable, "-c", "print(hash('word'))"]
    return int(subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}))


@pytest.mark.parametrize(
    ("variable", "env_vars", "seed"),
    [("", None, "0"), ("", lambda _: {}, "0"), ("7", None, "7"), ("7", {"PYTHONHASHSEED": 8}, "8")],
)
def test_workers_have_one_hash_seed_unless_the_user_chose_another(variable, env_vars, seed, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", variable)
    with envherd.Pool(1, env_vars=env_vars, inherit="none") as pool:  # a snapshot has the program's own
        assert pool.submit(hash, "word").result() == hash_under(seed)


def test_a_program_that_ignores_pythons_variables_has_that_hash_seed_too(script):
    program = script(f"""
        import sys
        sys.path[:] = {sys.path!r}
        import envherd
        with envherd.Pool(1) as pool:
            print(pool.submit(hash, "word").result())
    """)
    variables = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONHOME": "nowhere"}
    assert int(subprocess.check_output([sys.executable, "-E", program], env=variables, timeout=60)) == hash_under("0")
