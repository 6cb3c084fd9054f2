"""Whole rollouts with the policies of the `policy` benchmark. Each contender has a process of its own. envherd is at
its defaults, and TorchRL at the best of its settings. Collectors store every batch, and the limit stores nothing.

    python benchmarks/collector.py --rounds 5 --only CartPole --no-peers
"""

import argparse
import contextlib
import functools
import importlib.util
import statistics
from collections.abc import Iterator

import frameworks
import harness
import workloads
from policy import in_sandbox
from vector import LIMIT, WORKLOADS

import envherd
from envherd._cli.policy import PlainLoop, PolicyMeter, make_policy
from envherd._cli.rates import MachineLimit
from envherd._runtime.system import machine

OURS, LOCKSTEP, TORCHRL = "envherd Collector", "envherd in lockstep", "TorchRL's best collector"
SLOW_RESET, STEPS = "Slow resets x16", 128
TITLES = ["CartPole x64", "HalfCheetah x16", "Pong 4x84x84 x8", SLOW_RESET]


class BatchMeter:
    """Times whole batches. None is begun before the clock starts, or left running when it stops."""

    def __init__(self, collect, size, close):
        self._collect, self._size, self.close = collect, size, close
        collect()

    def rate(self, seconds):
        return harness.rate_of(self._one, seconds)

    def _one(self):
        self._collect()
        return self._size


def spaces_of(make):
    with make() as env:
        return env.observation_space, env.action_space


def ours(make, count, steps, num_workers="auto"):
    both = spaces_of(make)
    collector = envherd.Collector([make] * count, lambda _: make_policy(*both), steps=steps, num_workers=num_workers)
    return BatchMeter(collector.collect, count * steps, collector.close)


def lockstep(make, count, steps):
    return PolicyMeter(envherd.make_vec(make, count), threads=1)


class TorchRLPolicy:
    def __init__(self, both):
        self._act = make_policy(*both)

    def __call__(self, state):
        import torch

        seen = state["observation" if "observation" in state.keys() else "pixels"]  # noqa: SIM118
        return state.set("action", torch.from_numpy(self._act(seen)))


def torchrl_envs(make, count):
    from torchrl.envs import GymWrapper, SerialEnv

    return SerialEnv(count, lambda: GymWrapper(make(), categorical_action_encoding=True))


def torchrl_vector_env(make, count):
    """Gymnasium's loop has less to do for each env than TorchRL's."""
    import gymnasium as gym
    from torchrl.envs import GymWrapper

    envs = gym.vector.SyncVectorEnv([make] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    return GymWrapper(envs, categorical_action_encoding=True)


def torchrl(make, count, steps):
    """One collector on each core, with either way to batch its envs. The asynchronous collector is left out: timing
    chooses its weights, and it would go on collecting during the others' turns."""
    from torchrl.collectors import MultiSyncCollector

    workers = max(each for each in range(1, machine.usable_cores() + 1) if count % each == 0)
    meters = []
    for envs in (torchrl_envs, torchrl_vector_env):
        collector = MultiSyncCollector(
            [functools.partial(envs, make, count // workers)] * workers,
            policy_factory=functools.partial(TorchRLPolicy, spaces_of(make)),
            frames_per_batch=count * steps,
            trust_policy=True,
            cat_results="stack",
        )
        meters.append(BatchMeter(iter(collector).__next__, count * steps, collector.shutdown))
    best = max(meters, key=lambda meter: statistics.median(meter.rate(0) for _ in range(3)))
    for meter in set(meters) - {best}:
        meter.close()
    return best


def growth(count, steps, rounds):
    shapes = {
        f"{envs} envs, {length:,} steps": (envs, length)
        for envs, length in [(count, steps), (10 * count, steps), (count, 10 * steps)]
    }
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, (envs, length) in shapes.items():
            rate = in_sandbox(stack, ours, workloads.cartpole, envs, length)
            contenders[name] = lambda rate=rate, size=envs * length: 1e3 * size / rate(0.3)
        return harness.Table("A batch of CartPole", "ms", harness.in_turns(contenders, rounds), next(iter(shapes)))


def run(quick: bool = False, titles=TITLES, rounds=9, peers=True) -> Iterator[harness.Table]:
    for title in titles:
        slow = title == SLOW_RESET
        make, count = (workloads.SlowReset, 16) if slow else WORKLOADS[title][:2]
        # A turn with slow resets must span several of them.
        count, steps, seconds, turns = (2, 4, 0.02, 1) if quick else (count, STEPS, 2 if slow else 0.5, rounds)
        with contextlib.ExitStack() as stack:
            rates = {OURS: in_sandbox(stack, ours, make, count, steps)}
            if slow:
                rates[LOCKSTEP] = in_sandbox(stack, lockstep, make, count, steps)
            else:
                rates[LIMIT] = stack.enter_context(
                    contextlib.closing(MachineLimit(make, num_envs=count, loop=PlainLoop))
                ).rate
            if peers and not slow and importlib.util.find_spec("torchrl"):
                rates[TORCHRL] = in_sandbox(stack, torchrl, make, count, steps)
            for label, name in frameworks.installed().items() if peers and not slow and not quick else ():
                program = frameworks.Framework(name, make.__name__, count, steps)
                rates[label] = stack.enter_context(contextlib.closing(program)).rate
            samples = harness.in_turns({name: functools.partial(rate, seconds) for name, rate in rates.items()}, turns)
            yield harness.Table(f"{title}, in rollouts", "env steps a second", samples, LOCKSTEP if slow else LIMIT)
    if titles is TITLES:
        yield growth(2 if quick else 16, 4 if quick else STEPS, 1 if quick else rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[title.split()[0] for title in TITLES], help="workloads")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out the other libraries, which are slow to start"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that they run")
    given = parser.parse_args()
    chosen = [title for title in TITLES if not given.only or title.split()[0] in given.only]
    for table in run(given.quick, chosen, given.rounds, not given.no_peers):
        print(table, flush=True)
