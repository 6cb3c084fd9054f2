"""One large policy on envs of uneven pace. Most of their time is spent asleep, so that two cores can stand in for a GPU
and a core for each env. Every contender has one torch thread.

    python benchmarks/first_ready.py --only robots16 --rounds 3 --no-peers
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym
import harness
import numpy as np
from collector import BatchMeter
from policy import in_sandbox
from workloads import Waiting

import envherd

ROLLOUTS, PLAIN, LOCKSTEP = "collect(rollouts=num_envs)", "collect(), first_ready", "collect(), in lockstep"
BY_HAND, GYMNASIUM, TORCHRL = "send and recv, storing nothing", "AsyncVectorEnv", "TorchRL's AsyncBatchedCollector"
ACTIONS = Waiting.action_space.shape[0]


def small_cnn():
    import torch

    torch.set_num_threads(1)
    layers = []
    for shape in [(3, 16, 8, 4), (16, 32, 4, 2), (32, 32, 3, 1)]:
        layers += [torch.nn.Conv2d(*shape), torch.nn.ReLU()]
    head = torch.nn.Linear(32 * 7 * 7, 256), torch.nn.ReLU(), torch.nn.Linear(256, ACTIONS), torch.nn.Tanh()
    net = torch.nn.Sequential(*layers, torch.nn.Flatten(), *head).requires_grad_(False)
    return lambda images: net(torch.as_tensor(images) / 255).numpy()


def as_on_a_gpu(fixed, per_row):
    def act(images):
        time.sleep(fixed + per_row * len(images))
        return np.zeros((len(images), ACTIONS), np.float32)

    return act


class Workload(NamedTuple):
    """`seconds` is the length of a turn, which must span several resets."""

    env_fns: list[Callable[[], gym.Env]]
    make_policy: Callable[[], Callable]
    steps: int
    seconds: float

    @property
    def frames(self):
        return len(self.env_fns) * self.steps


def envs(count, **pace):
    return [functools.partial(Waiting, **pace)] * count


SHORT = {"step": 0.001, "shortest": 16, "longest": 16}
WORKLOADS = {
    "pixels8": Workload(envs(8, step=0.001), small_cnn, 32, 1),
    "resets8": Workload(envs(1, reset=0.2, **SHORT) + envs(7, **SHORT), small_cnn, 32, 1),
    "uneven32": Workload(
        envs(32, step=0.01, sigma=0.8, reset=0.2, shortest=50, longest=150),
        functools.partial(as_on_a_gpu, 0.003, 0.00003),
        64,
        4,
    ),
    "robots16": Workload(
        envs(16, step=0.02, sigma=0.3, reset=1.0, shortest=20, longest=60, image=(2, 224, 224, 3)),
        functools.partial(as_on_a_gpu, 0.03, 0.001),
        32,
        9,
    ),
}


def open_collector(work, **options):
    act = work.make_policy()
    return envherd.Collector(work.env_fns, lambda _: act, steps=work.steps, seed=0, policy_in="caller", **options)


def ours(work, first_ready, rollouts=None):
    collector = open_collector(work, first_ready=first_ready)
    return BatchMeter(functools.partial(collector.collect, rollouts), work.frames, collector.close)


class ByHand:
    def __init__(self, work):
        self._act = work.make_policy()
        self._envs = envherd.VectorEnv(work.env_fns, autoreset_mode="SameStep")
        self.close = self._envs.close
        self._envs.send(self._act(self._envs.reset(seed=0)[0]))
        while work.frames > sum(row.steps for row in self._envs.stats()):
            self.rate(0.05)

    def _turn(self):
        images, *_, ids = self._envs.recv()
        self._envs.send(self._act(images), ids)
        return len(ids)

    def rate(self, seconds):
        return harness.rate_of(self._turn, seconds)


class Gymnasium:
    def __init__(self, work):
        self._envs = gym.vector.AsyncVectorEnv(work.env_fns, copy=False, autoreset_mode="SameStep", context="fork")
        self._act = work.make_policy()
        self.close = self._envs.close
        self._images = self._envs.reset(seed=0)[0]
        for _ in range(work.steps):  # no episode ends in the first steps
            self._step()

    def _step(self):
        self._images = self._envs.step(self._act(self._images))[0]
        return len(self._images)

    def rate(self, seconds):
        return harness.rate_of(self._step, seconds)


class TorchRLPolicy:
    in_keys, out_keys = ["observation"], ["action"]

    def __init__(self, make_policy):
        self._act = make_policy()

    def __call__(self, state):
        import torch

        images = state["observation"]
        actions = self._act(images if state.ndim else images[None])
        return state.set("action", torch.from_numpy(actions if state.ndim else actions[0]))


def torchrl_env(make):
    from torchrl.envs import GymWrapper

    return GymWrapper(make())


# With transport="auto" it had a third of the best rate on pixels8, and did not shut down.
TORCHRL_SETTINGS = [
    {"env_backend": "threading", "transport": "driver"},
    {"env_backend": "multiprocessing", "transport": "driver"},
]


def torchrl(work, settings):
    import torch
    from torchrl.collectors import AsyncBatchedCollector

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    collector = AsyncBatchedCollector(
        [functools.partial(torchrl_env, make) for make in work.env_fns],
        policy_factory=functools.partial(TorchRLPolicy, work.make_policy),
        frames_per_batch=work.frames,
        server_timeout=0.001,
        **settings,
    )
    return BatchMeter(iter(collector).__next__, work.frames, collector.shutdown)


def torchrl_turn(work, settings):
    """It goes on collecting by itself, so it is started for each turn."""
    with contextlib.ExitStack() as stack:
        return in_sandbox(stack, torchrl, work, settings)(work.seconds)


def rates(title, work, rounds, peers):
    builders = {
        ROLLOUTS: (ours, work, True, len(work.env_fns)),
        PLAIN: (ours, work, True),
        LOCKSTEP: (ours, work, False),
        BY_HAND: (ByHand, work),
        **({GYMNASIUM: (Gymnasium, work)} if peers else {}),
    }
    with contextlib.ExitStack() as stack:
        contenders = {
            name: functools.partial(in_sandbox(stack, *builder), work.seconds) for name, builder in builders.items()
        }
        if peers and importlib.util.find_spec("torchrl"):
            best = max(TORCHRL_SETTINGS, key=functools.partial(torchrl_turn, work))
            contenders[TORCHRL] = functools.partial(torchrl_turn, work, best)
        return harness.Table(title, "frames a second", harness.in_turns(contenders, rounds), BY_HAND)


def overlap(work, rounds):
    """The learner waits for as long as a batch takes. A turn ends with the thread's batch, so none is left running."""
    count = len(work.env_fns)

    def loop(collector, learning):
        collector.collect(count)
        began = time.perf_counter()
        for _ in range(3):
            time.sleep(learning)
            collector.publish(None)
            collector.collect(count)
        rate = 3 * work.frames / (time.perf_counter() - began)
        collector.set_reset_options(None)
        return rate

    with open_collector(work, first_ready=True) as plain, open_collector(work, first_ready=True, lag=1) as lagging:
        meter = BatchMeter(functools.partial(plain.collect, count), 1, None)
        learning = 1 / meter.rate(work.seconds)
        contenders = {"lag=0": lambda: loop(plain, learning), "lag=1": lambda: loop(lagging, learning)}
        return harness.Table("With a learner", "frames a second", harness.in_turns(contenders, rounds), "lag=0")


def growth(count, steps, rounds):
    """What one batch costs the caller. The policy costs nothing, and the envs share two workers."""
    seconds, memory = {}, {}
    for size, length in [(count, steps), (10 * count, steps), (count, 10 * steps)]:
        work = Workload(envs(size, step=0), functools.partial(as_on_a_gpu, 0, 0), length, 0)
        name = f"{size} envs, {length} steps"
        with open_collector(work, first_ready=True, num_workers=2) as collector:
            seconds[name] = []
            for _ in range(rounds):
                began = time.thread_time()
                collector.collect(size)
                seconds[name].append(1e3 * (time.thread_time() - began))
            tracemalloc.start()
            collector.collect(size)
            memory[name] = [tracemalloc.get_traced_memory()[1] / 1e6]
            tracemalloc.stop()
    yield harness.Table("The caller's processor time for a batch", "ms", seconds, next(iter(seconds)))
    yield harness.Table("The caller's peak memory for a batch", "MB", memory, next(iter(memory)))


def run(quick: bool = False, titles=(*WORKLOADS, "lag", "growth"), rounds=5, peers=True) -> Iterator[harness.Table]:
    def sized(work):
        return work._replace(env_fns=work.env_fns[-2:], steps=2, seconds=0.02) if quick else work

    rounds = 1 if quick else rounds
    for title in titles:
        if title == "lag":
            yield overlap(sized(WORKLOADS["uneven32"]), rounds)
        elif title == "growth":
            yield from growth(2 if quick else 8, 2 if quick else 32, rounds)
        else:
            yield rates(title, sized(WORKLOADS[title]), rounds, peers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=[*WORKLOADS, "lag", "growth"], default=[*WORKLOADS, "lag", "growth"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that they run")
    given = parser.parse_args()
    for table in run(given.quick, given.only, given.rounds, not given.no_peers):
        print(table, flush=True)
