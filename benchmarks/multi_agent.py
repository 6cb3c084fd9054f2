"""ParallelVectorEnv and AgentVecEnv against SuperSuit's multiprocess vector env, and against a plain loop."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator

import harness
import numpy as np
import supersuit
from mpe2 import simple_spread_v4
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies

import envherd
from envherd.pettingzoo import ParallelVectorEnv
from envherd.sb3 import AgentVecEnv

# Only envs whose agents all have the same spaces, since SuperSuit takes no others.
WORKLOADS = [
    ("simple_spread, 3 agents", simple_spread_v4.parallel_env, 8),
    ("simple_spread, 3 agents", simple_spread_v4.parallel_env, 64),
    ("knights_archers_zombies, 4 agents that die", knights_archers_zombies.parallel_env, 8),
]

# Takes one step of every env.
Step = Callable[[], object]


def actions_for(env, count: int) -> Iterator[np.ndarray]:
    """The same endless random actions for every contender, by env and agent."""
    agents = env.possible_agents
    table = np.random.default_rng(0).integers(env.action_space(agents[0]).n, size=(256, count, len(agents)))
    while True:
        yield from table


def ours(make, count: int, stack: contextlib.ExitStack) -> Step:
    # Same-step autoreset is what SuperSuit does, so that every step is a step of the env.
    envs = stack.enter_context(ParallelVectorEnv([make] * count, autoreset_mode="SameStep"))
    envs.reset(seed=0)
    actions = actions_for(make(), count)
    return lambda: envs.step(dict(zip(envs.possible_agents, next(actions).T, strict=True)))


def for_sb3(make, count: int, stack: contextlib.ExitStack) -> Step:
    envs = stack.enter_context(AgentVecEnv([make] * count))
    envs.seed(0)
    envs.reset()
    actions = actions_for(make(), count)
    return lambda: envs.step(next(actions).ravel())


def theirs(make, count: int, processes: int, stack: contextlib.ExitStack) -> Step:
    env = make()
    dying = supersuit.black_death_v3(env) if "zombies" in str(env) else env
    rows = supersuit.pettingzoo_env_to_vec_env_v1(dying)
    envs = supersuit.concat_vec_envs_v1(rows, count, num_cpus=processes, base_class="stable_baselines3")
    stack.callback(envs.close)
    envs.venv.reset(seed=0)  # its SB3 class cannot be seeded
    actions = actions_for(env, count)
    return lambda: envs.step(next(actions).ravel())


def serial(make, count: int) -> Step:
    envs = [make() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = actions_for(envs[0], count)

    def step() -> None:
        for env, row in zip(envs, next(actions), strict=True):
            each = dict(zip(env.possible_agents, row, strict=True))
            env.step({agent: each[agent] for agent in env.agents})
            if not env.agents:
                env.reset()

    return step


def rate(step: Step, count: int, seconds: float) -> float:
    step()
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        step()
        steps += count
    return steps / elapsed


def rate_of_share(make, count: int, seconds: float) -> float:
    """In a worker that has a share of the envs, and waits for nobody."""
    return rate(serial(make, count), count, seconds)


def limit(pool: envherd.Pool, cores: int, make, count: int, seconds: float) -> float:
    return sum(pool.map(functools.partial(rate_of_share, make, count // cores), [seconds] * cores))


def run(quick: bool = False) -> Iterator[harness.Table]:
    cores = max(2, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 2)
    for title, make, count in WORKLOADS[: 1 if quick else None]:
        with contextlib.ExitStack() as stack:
            # SuperSuit forks, so it starts before this process has any thread.
            counts = sorted({min(processes, count) for processes in (cores, 2 * cores, 4 * cores)})[: 1 if quick else 3]
            peers = {f"SuperSuit, {n} processes": theirs(make, count, n, stack) for n in counts}
            steps = {
                "ParallelVectorEnv": ours(make, count, stack),
                "AgentVecEnv": for_sb3(make, count, stack),
                **peers,
                "one process": serial(make, count),
            }
            seconds = 0.05 if quick else 0.4
            timed = {name: functools.partial(rate, step, count, seconds) for name, step in steps.items()}
            busy = min(cores, count)
            pool = stack.enter_context(envherd.Pool(busy))
            timed["the limit"] = functools.partial(limit, pool, busy, make, count, seconds)
            table = harness.Table(f"{title}, {count} envs", "env steps/s", harness.in_turns(timed, 1 if quick else 5))
        table.baseline = max(peers, key=table.median)
        yield table


if __name__ == "__main__":
    for table in run():
        print(table, end="\n\n")
