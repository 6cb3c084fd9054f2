"""`evaluate_policy` on Meta-World's MT10 and gym-pusht, against a plain loop."""

import contextlib
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import support
from marks import with_simulators

pytestmark = [with_simulators, pytest.mark.timeout(600), pytest.mark.xdist_group("real_suite")]


@pytest.fixture(scope="module")
def suite():
    import real_suite

    return real_suite


@pytest.fixture(scope="module")
def tasks(suite):
    return suite.make_tasks()


@pytest.fixture(scope="module")
def expected(suite, tasks):
    results = {}
    for name, make in tasks.items():
        with make() as env:
            results[name] = [plain_episode(suite.act, env, name, seed) for seed in range(suite.EPISODES)]
    assert {success for episodes in results.values() for _, _, success in episodes} == {True, False}
    return results


def plain_episode(act, env, name, seed):
    observation, _ = env.reset(seed=seed)
    total = 0.0
    steps = 0
    success = False
    while True:
        action = act(observation[None].copy(), SimpleNamespace(task=name))[0]
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        steps += 1
        success = success or bool(info["success"])
        if terminated or truncated:
            return total, steps, success


def outcomes(report):
    return {name: list(zip(t.returns, t.lengths, t.successes, strict=True)) for name, t in report.tasks.items()}


def test_the_report_is_a_plain_loops(suite, tasks, expected):
    assert outcomes(suite.evaluate(suite.act, tasks, num_envs=1)) == expected


def test_twenty_kills_change_nothing(suite, tasks, expected):
    kills = set()
    restarts = []

    def killing(observations, episodes):
        # Two in each of the first ten tasks, in the middle of an episode.
        for seed, step, slot in zip(episodes.seeds, episodes.steps, episodes.slots, strict=True):
            if step == 10 and seed in (1, 2) and (episodes.task, seed) not in kills and len(kills) < 20:
                kills.add((episodes.task, seed))
                support.kill(worker_pid(slot))
        return suite.act(observations, episodes)

    report = suite.evaluate(killing, tasks, num_envs=3, max_restarts=1, on_restart=restarts.append)
    assert len(restarts) == 20
    assert outcomes(report) == expected


def worker_pid(index):
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # the last victim may still be ending
            if re.match(rf"envherd worker {index}\b", " ".join(each.cmdline())):
                return each.pid
    raise AssertionError(f"worker {index} is not running")


def test_a_killed_program_carries_on(suite, tasks, expected, tmp_path):
    (tmp_path / "tasks").write_bytes(pickle.dumps(tasks))
    file = tmp_path / "out" / "episodes.jsonl"
    with subprocess.Popen([sys.executable, suite.__file__, tmp_path / "tasks", file.parent]) as program:
        support.wait_until(lambda: file.exists() and file.read_bytes().count(b"\n") >= 2, seconds=300)
        program.kill()
    assert file.read_bytes().count(b"\n") < len(tasks) * suite.EPISODES
    assert outcomes(suite.evaluate(suite.act, tasks, out=file.parent)) == expected
    assert file.read_bytes().count(b"\n") == len(tasks) * suite.EPISODES


def test_the_example_solves_its_tasks():
    command = [sys.executable, support.ROOT / "examples" / "evaluate_suite.py", "--episodes", "1"]
    table = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert table.splitlines()[-1].split() == ["all", "tasks", "10", "0", "100.0%"]
