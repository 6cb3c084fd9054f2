"""What a crash, a hang, an exception or a task that cannot be built costs `evaluate_policy`."""

import functools
import math
import os
import time

import numpy as np
import psutil
import pytest
import support
from suite_envs import Troubled, Walk, act, explode, outcomes, plain_loop, walks

import envherd
from envherd import evaluate_policy

pytestmark = pytest.mark.by_value


@pytest.mark.parametrize("trouble", [support.segfault, support.hang, explode])
def test_a_lost_episode_is_played_again(trouble, tmp_path):
    restarts = []
    task = {"a": functools.partial(Troubled, trouble, 1, tmp_path)}
    timeout = 2 if trouble is support.hang else None
    report = evaluate_policy(act, task, 4, num_envs=2, max_restarts=1, timeout=timeout, on_restart=restarts.append)
    assert outcomes(report) == plain_loop({"a": Walk}, range(4))
    assert len(restarts) == 1
    assert "seed 1 of task 'a'" in support.report(restarts[0].error)


def test_twenty_kills_change_nothing(tmp_path):
    log = tmp_path / "log"
    killed = set()
    calls = []

    def killing(observations, episodes):
        calls.append(None)
        pid = int(log.read_text().splitlines()[-2].split()[0]) if len(calls) % 5 == 0 else None
        if pid is not None and pid not in killed and len(killed) < 20:
            killed.add(pid)
            support.kill(pid)
        return act(observations)

    report = evaluate_policy(killing, walks(log=log), episodes=12, num_envs=3, max_restarts=20)
    assert len(killed) == 20
    assert outcomes(report) == plain_loop(walks(), range(12))


def test_episodes_that_keep_failing_are_shown_and_use_up_no_other_episodes_restarts():
    tasks = {
        "crashes": functools.partial(Troubled, support.segfault, 1),
        "raises": functools.partial(Troubled, explode, 0),
        "sound": Walk,
    }
    restarts = []
    report = evaluate_policy(act, tasks, episodes=4, num_envs=1, max_restarts=2, on_restart=restarts.append)
    assert len(restarts) == 6
    crashes = report.tasks["crashes"]
    assert crashes.failed.tolist() == [False, True, False, False]
    assert np.isnan(crashes.returns).tolist() == crashes.failed.tolist()
    assert "the episode with seed 1 of task 'crashes'" in crashes.errors[1]
    assert "OSError: the simulator is gone" in report.tasks["raises"].errors[0]
    assert math.isnan(crashes.success_rate) and math.isnan(report.success_rate)
    assert crashes.success_interval == pytest.approx((0.1500, 0.9544), abs=1e-4)  # of 2 in 4, and of 3 in 4
    assert report.tasks["sound"].success_interval == pytest.approx((0.1500, 0.8500), abs=1e-4)
    assert outcomes(report)["sound"] == plain_loop({"sound": Walk}, range(4))["sound"]
    assert str(report).splitlines()[1].split()[:6] == ["crashes", "4", "1", "50.0%", "to", "75.0%"]
    assert "raises: seed 0 failed: " in str(report)
    assert report.as_dict()["tasks"]["crashes"]["successes"] == [True, None, False, True]


@pytest.mark.parametrize(("trouble", "error"), [(support.segfault, envherd.WorkerCrashed), (explode, OSError)])
def test_without_max_restarts_a_lost_episode_is_raised(trouble, error):
    with pytest.raises(error) as caught:
        evaluate_policy(act, {"a": functools.partial(Troubled, trouble, 1)}, episodes=3)
    assert "seed 1 of task 'a'" in support.report(caught.value)
    assert "max_restarts=" in support.report(caught.value)


@pytest.mark.parametrize(("factory", "max_restarts"), [(explode, 0), (explode, 100), (support.segfault, 1)])
def test_a_task_that_cannot_be_built_fails_alone(factory, max_restarts, caplog):
    report = evaluate_policy(act, {"bad": factory, **walks()}, episodes=3, num_envs=2, max_restarts=max_restarts)
    assert sorted(report.tasks["bad"].errors) == [0, 1, 2]
    assert "the building of task 'bad'" in report.tasks["bad"].errors[2]
    assert "task 'bad' is not built again" in caplog.text
    assert plain_loop(walks(), range(3)).items() <= outcomes(report).items()


def test_a_task_that_only_one_slot_can_build_is_played_there(tmp_path):
    def licensed():
        os.mkdir(tmp_path / "licence")
        return Walk(pause=0.01)

    report = evaluate_policy(act, {"a": licensed}, episodes=6, num_envs=2)
    assert outcomes(report) == plain_loop({"a": Walk}, range(6))


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_slot_stays_with_a_task_that_another_is_slow_to_fail_at(max_restarts, tmp_path):
    log = tmp_path / "log"

    def licensed():
        try:
            os.mkdir(tmp_path / "licence")
        except FileExistsError:
            support.wait_until(log.exists)  # the other slot has gone on to the next task
            raise
        return Walk()

    tasks = {"a": licensed, "b": functools.partial(Walk, log=log)}
    report = evaluate_policy(act, tasks, episodes=3, num_envs=2, max_restarts=max_restarts)
    assert outcomes(report) == plain_loop({"a": Walk, "b": Walk}, range(3))


def test_if_nothing_can_be_built_that_is_raised():
    with pytest.raises(TypeError, match="lack a `return`"):
        evaluate_policy(act, lambda: None, episodes=2)


def test_a_build_has_start_timeout_from_its_own_beginning():
    def slow():
        time.sleep(2.1)  # three of these outlast the limit, which the worker's own start must also meet
        return Walk()

    tasks = {**dict.fromkeys("abc", slow), "stuck": support.hang}
    report = evaluate_policy(act, tasks, episodes=1, num_envs=1, timeout=1.5, start_timeout=6)
    assert [name for name, task in report.tasks.items() if task.errors] == ["stuck"]
    assert "start_timeout=6" in report.tasks["stuck"].errors[0]


def test_a_simulator_that_diverges_fails_its_episode_and_is_not_the_policys_fault():
    class Diverging(Walk):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation * (np.nan if self.seed == 0 else 1), np.nan if self.seed == 1 else reward, *rest

    errors = evaluate_policy(act, Diverging, episodes=3, max_restarts=1).tasks["Diverging"].errors
    assert list(errors) == [0, 1]
    assert "observation after 1 steps holds NaN" in errors[0]
    assert "the return is NaN" in errors[1]


def test_an_env_that_fails_to_close_costs_the_next_task_nothing():
    class Stubborn(Walk):
        def close(self):
            explode()

    report = evaluate_policy(act, {"a": Stubborn, "b": Walk}, episodes=1, num_envs=1)
    assert outcomes(report) == plain_loop({"a": Walk, "b": Walk}, [0])


def test_a_leaking_worker_is_replaced_between_episodes(tmp_path):
    class Leaking(Walk):
        def reset(self, **kwargs):
            self.leak = np.ones(250 << 20, np.uint8)
            return super().reset(**kwargs)

    task = {"a": functools.partial(Leaking, log=tmp_path / "log")}
    report = evaluate_policy(act, task, episodes=2, num_envs=1, max_worker_memory=200 << 20)
    assert outcomes(report) == plain_loop({"a": Walk}, range(2))
    assert (tmp_path / "log").read_text().count("build") == 2


def test_each_task_has_processes_of_its_own_and_they_do_not_pile_up():
    class Counting(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"pid": os.getpid()}

    pids = set()
    alive = []

    def noting(info):
        pids.add(info["pid"])
        alive.append(sum(map(psutil.pid_exists, pids)))
        return True

    evaluate_policy(act, {str(n): Counting for n in range(12)}, 1, num_envs=2, max_steps=1, success=noting)
    assert len(pids) == 12
    assert max(alive) <= 4  # one that has ended may not have been reaped yet
