"""Whoever shares a process has each device's generators to themselves."""

import functools

import numpy as np
import pytest

import envherd
from envherd._runtime.worker.randomness import torch_generators
from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._runtime.worker.randomness.seeding import seed_globals

torch = pytest.importorskip("torch")
gym = pytest.importorskip("gymnasium")


def play_lazy_device(module, generator, monkeypatch):
    """Returns what starts it. Until then, torch's own queue of seedings is used."""
    monkeypatch.setattr(module, "_lazy_seed_tracker", type(module._lazy_seed_tracker)())
    monkeypatch.setattr(module, "default_generators", (generator,))
    monkeypatch.setattr(module.random, "device_count", lambda: 1)
    monkeypatch.setattr(module, "get_rng_state_all", lambda: [generator.get_state()])
    monkeypatch.setattr(module, "set_rng_state_all", lambda states: generator.set_state(states[0]))

    def start():
        if not module._initialized:
            for seeding, _ in filter(None, module._lazy_seed_tracker.get_calls()):
                seeding()
            monkeypatch.setattr(module, "_initialized", True)

    monkeypatch.setattr(module, "init", start)
    return start


@pytest.fixture(params=["cuda", "xpu", "mps"])
def device(request, monkeypatch):
    """A device's generator, played by one on the CPU. Gives a function that draws from it."""
    if torch.accelerator.is_available():
        pytest.skip("the test with a real device covers this")
    generator = torch.Generator()
    module = getattr(torch, request.param)
    monkeypatch.setattr(module, "device_count", lambda: 1)
    monkeypatch.setattr(torch_generators, "_devices", functools.cache(torch_generators._devices.__wrapped__))
    monkeypatch.setattr(torch._C, f"_has_{request.param}", True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator if module is torch.mps else torch.Generator())
    start = None if module is torch.mps else play_lazy_device(module, generator, monkeypatch)

    def draw():
        if start is not None:
            start()
        return torch.rand(1, generator=generator).item()

    return draw


def draws_of(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=generator).item() for _ in range(count)]


def test_a_seed_reaches_the_device(device):
    seed_globals(5)
    assert [device(), device()] == draws_of(5, 2)


@pytest.mark.parametrize("starter", ["the program, before", "the other owner", "the program, after"])
def test_the_programs_seed_outlives_another_owners(device, starter):
    torch.manual_seed(11)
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

    torch.manual_seed(11)
    with opened() as collector:
        first = collector.collect().extras["noise"]
        state = collector.state_dict()
        second = collector.collect().extras["noise"]
    programs = draw()
    assert len({*first.flat, *second.flat}) == 12
    with opened() as collector:
        collector.load_state_dict(state)
        assert (collector.collect().extras["noise"] == second).all()
    torch.manual_seed(11)
    assert programs == draw()


def test_each_group_has_its_own_and_a_state_holds_them(device):
    check_a_policy_in_the_caller(device)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="it needs a device")
def test_on_a_real_device():
    check_a_policy_in_the_caller(lambda: torch.rand(1, device=torch.accelerator.current_accelerator()).item())
