"""The Ray back end on one machine, and the costs from which README.md here estimates a large cluster.

Ray probes an outside address and reports usage, so the measuring is done in a network namespace.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import harness
import numpy as np
import psutil
from frameworks import ISOLATE

import envherd


def rate(work: Callable[[], float], seconds: float) -> Callable[[], float]:
    """A contender that repeats `work`, which returns how much it did."""
    return lambda: harness.rate_of(work, seconds)


class OneEnv:
    """What Ray's users write: an actor that holds one env."""

    def __init__(self, seed: int) -> None:
        self.env = gym.make("CartPole-v1")
        self.env.reset(seed=seed)

    def step(self, action: int) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.env.reset()[0] if terminated or truncated else observation, reward, terminated, truncated, info


def stepping(ray, count: int, rounds: int, seconds: float) -> harness.Table:
    actor = ray.remote(num_cpus=0, enable_task_events=False)(OneEnv)
    actors = [actor.remote(seed) for seed in range(count)]
    actions = np.arange(count) % 2
    plain = actions.tolist()

    def step_actors() -> int:
        results = ray.get([each.step.remote(action) for each, action in zip(actors, plain, strict=True)])
        return len(np.stack([result[0] for result in results]))

    step_actors()
    with envherd.make_vec("CartPole-v1", count, backend="ray") as envs:
        envs.reset(seed=0)
        contenders = {
            "a Ray actor for each env": rate(step_actors, seconds),
            "envherd on Ray": rate(lambda: len(envs.step(actions)[0]), seconds),
        }
        samples = harness.in_turns(contenders, rounds)
    return harness.Table(f"CartPole x{count} on Ray", "env steps a second", samples, "a Ray actor for each env")


def pendulum_policy(parameters: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    hidden, out = parameters[:48].reshape(3, 16), parameters[48:].reshape(16, 1)
    return lambda observation: (2 * np.tanh(np.tanh(observation @ hidden) @ out)).astype(np.float32)


def evaluation(size: int, rounds: int) -> harness.Table:
    population = np.random.default_rng(0).normal(size=(size, 64))
    with contextlib.ExitStack() as stack:
        contenders = {}
        for backend in ("local", "ray"):
            evaluator = stack.enter_context(envherd.Evaluator("Pendulum-v1", pendulum_policy, backend=backend))
            evaluator.evaluate(population[:4])
            contenders[backend] = rate(lambda each=evaluator: each.evaluate(population, 4).returns.size, 0)
        samples = harness.in_turns(contenders, rounds)
    return harness.Table(f"Evaluator: {size} candidates x 4 Pendulum episodes", "episodes a second", samples, "local")


def step_costs(workers: int, rounds: int, steps: int) -> np.ndarray:
    """For each round, a step's microseconds: in all, of the caller's CPU, and of the node's actor's CPU."""
    options = {"num_workers": workers, "backend": "ray", "ray_options": {"num_cpus": 0.01}}
    with envherd.make_vec("CartPole-v1", workers, **options) as envs:
        envs.reset(seed=0)
        node = next(each for each in psutil.Process(envs.stats()[0].pid).parents() if each.name().startswith("ray::"))
        actions, marks = np.zeros(workers, np.int64), []
        for _ in range(rounds + 1):
            for _ in range(steps):
                envs.step(actions)
            marks.append((time.perf_counter(), time.process_time(), sum(node.cpu_times()[:2])))
    return np.diff(marks, axis=0) / steps * 1e6


def costs(many: int, rounds: int, steps: int) -> harness.Table:
    one = step_costs(1, rounds, steps)
    each_more = (step_costs(many, rounds, steps) - one) / (many - 1)
    columns = {
        "L: a round trip to a node": one[:, 0],
        "C: the caller's CPU for each call": one[:, 1],
        "W: the caller's CPU for each worker": each_more[:, 1],
        "N: a node's CPU for each worker": each_more[:, 2],
    }
    return harness.Table("Costs of a step on Ray", "microseconds", {name: list(x) for name, x in columns.items()})


def measure(quick: bool) -> list[harness.Table]:
    import ray

    assert os.environ.get("ENVHERD_ISOLATED") == os.readlink("/proc/self/ns/net"), "not in a namespace of its own"
    with ray.init("local", include_dashboard=False, logging_level="ERROR", log_to_driver=False):
        if quick:
            return [costs(2, 1, 10), evaluation(4, 1), stepping(ray, 2, 1, 0.1)]
        return [costs(17, 3, 250), evaluation(64, 5), stepping(ray, 64, 5, 0.7)]


def run(quick: bool = False) -> Iterator[harness.Table]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "tables.json")
        subprocess.run([ISOLATE, sys.executable, __file__, "--into", results, *["--quick"] * quick], check=True)
        yield from (harness.Table(**fields) for fields in json.loads(results.read_text()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--into"]:
        tables = measure("--quick" in sys.argv)
        Path(sys.argv[2]).write_text(json.dumps([dataclasses.asdict(table) for table in tables]))
    else:
        print(*run("--quick" in sys.argv), sep="\n\n")
