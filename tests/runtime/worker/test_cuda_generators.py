"""Whoever shares a process has CUDA's generators to themselves."""

import numpy as np
import pytest

import envherd
from envherd._runtime.worker import cuda_generators
from envherd._runtime.worker.generators import GeneratorState
from envherd._runtime.worker.seeding import seed_globals

torch = pytest.importorskip("torch")
gym = pytest.importorskip("gymnasium")


@pytest.fixture
def device(monkeypatch):
    """A device's generator, played by one on the CPU. Torch's own queue of seedings is used until `start`."""
    if torch.cuda.is_available():
        pytest.skip("the test with a real device covers this")
    generator = torch.Generator()
    monkeypatch.setattr(cuda_generators, "_is_built", lambda _: True)
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [generator.get_state()])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: generator.set_state(states[0]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def start():
        if not torch.cuda._initialized:
            for seeding, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                seeding()
            monkeypatch.setattr(torch.cuda, "_initialized", True)

    def draw():
        start()
        return torch.rand(1, generator=generator).item()

    monkeypatch.setattr(torch.cuda, "init", start)
    return draw


def draws_of(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=generator).item() for _ in range(count)]


@pytest.mark.parametrize("starter", ["the program, before", "the other owner", "the program, after"])
def test_the_programs_seed_outlives_another_owners(device, starter):
    torch.cuda.manual_seed_all(11)
    drawn = [device()] if starter == "the program, before" else []
    programs = GeneratorState()
    seed_globals(5)
    if starter == "the other owner":
        assert device() == draws_of(5, 1)[0]
    programs.load()
    drawn.append(device())
    assert drawn == draws_of(11, len(drawn))


def check_a_policy_in_the_caller(draw):
    def opened():
        def policy_fn(_):
            return lambda seen: (np.zeros(len(seen), int), {"noise": np.full(len(seen), draw())})

        env_fns = [lambda: gym.make("CartPole-v1")] * 2
        return envherd.Collector(
            env_fns, policy_fn, steps=3, groups=2, policy_in="caller", num_workers=0, recover="replay"
        )

    torch.cuda.manual_seed_all(11)
    with opened() as collector:
        first = collector.collect().extras["noise"]
        state = collector.state_dict()
        second = collector.collect().extras["noise"]
    programs = draw()
    assert len({*first.flat, *second.flat}) == 12
    with opened() as collector:
        collector.load_state_dict(state)
        assert (collector.collect().extras["noise"] == second).all()
    torch.cuda.manual_seed_all(11)
    assert programs == draw()


def test_each_group_has_its_own_and_a_state_holds_them(device):
    check_a_policy_in_the_caller(device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
def test_on_a_real_device():
    check_a_policy_in_the_caller(lambda: torch.rand(1, device="cuda").item())
