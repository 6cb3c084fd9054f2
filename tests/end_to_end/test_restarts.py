"""A restart ends the lost episodes as truncations, and never passes for data."""

import functools
import os
import time

import gymnasium as gym
import numpy as np
import pytest
from envs import scripted, zeros
from gymnasium.vector import AutoresetMode
from support import hang, is_alive, kill, note, report, segfault, start_simulator, wait_until, wait_until_gone

import envherd

pytestmark = pytest.mark.by_value


def divide():
    return 1 / 0


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("fault", "cause"), [(segfault, "in segfault"), (hang, "timeout="), (divide, "ZeroDivision")])
def test_lost_envs_are_truncated_and_the_others_see_nothing(mode, fault, cause, caplog):
    options = {"max_restarts": 1, "timeout": 2 if fault is hang else None, "shared_memory": fault is not divide}
    # Env 2 has finished step 3 by the time that env 3 fails in it.
    with envherd.VectorEnv(scripted(4, {3: {3: fault}}), autoreset_mode=mode, num_workers=2, **options) as envs:
        envs.reset(seed=10)
        envs.set_attr("level", [1, 2, 3, 4])
        envs.step(zeros(envs))
        envs.step(zeros(envs))[0][:] = -1
        observations, rewards, terminations, truncations, infos = envs.step(zeros(envs))
        lost = [False, False, True, True]
        assert (rewards.tolist(), terminations.any(), truncations.tolist()) == ([1, 1, 0, 0], False, lost)
        assert infos["worker_restarted"].tolist() == lost
        last_good = [[2, 0, 2], [3, 0, 2]]
        if mode is AutoresetMode.SAME_STEP:
            assert [final.tolist() for final in infos["final_obs"][2:]] == last_good
            assert infos["final_info"]["worker_restarted"].tolist() == lost
        else:
            assert observations[2:].tolist() == last_good
            if mode is AutoresetMode.DISABLED:
                observations, infos = envs.reset(options={"reset_mask": truncations})
            else:
                observations, rewards, _, truncations, infos = envs.step(zeros(envs))
                assert (rewards.tolist(), truncations.any()) == ([1, 1, 0, 0], False)
            assert infos == {}
        assert observations[2:, 2].tolist() == [0, 0]
        assert observations[:2, 2].tolist() == [4 if mode is AutoresetMode.NEXT_STEP else 3] * 2
        assert envs.get_attr("level") == (1, 2, 3, 4)
        seeds = envs.get_attr("seeds")
        assert seeds[:2] == ([10], [11])
        assert len({10, 11, 12, 13, None, *seeds[2], *seeds[3]}) == 7
        assert [row.restarts for row in envs.stats()] == [0, 1]
    assert "restarting worker 1" in caplog.text
    assert cause in caplog.text


def test_the_seed_after_a_restart_is_reproducible():
    def seeds_after_restart():
        with envherd.VectorEnv(scripted(1, on={1: segfault}), max_restarts=1, autoreset_mode="SameStep") as envs:
            envs.reset(seed=3)
            envs.step(zeros(envs))
            return envs.get_attr("seeds")

    assert seeds_after_restart() == seeds_after_restart()


@pytest.mark.parametrize("fault", [segfault, divide])
def test_a_reset_that_fails_is_done_again_with_its_seed(fault):
    with envherd.VectorEnv(scripted(2, {1: {"reset": fault}}), max_restarts=1) as envs:
        assert envs.reset(seed=5)[1]["worker_restarted"].tolist() == [False, True]
        assert envs.get_attr("seeds") == ([5], [6])
        assert not envs.step(zeros(envs))[3].any()


def test_an_episode_that_had_ended_is_not_ended_twice():
    with envherd.VectorEnv(scripted(1, length=1), max_restarts=1) as envs:
        envs.reset()
        assert envs.step(zeros(envs))[2].all()
        kill(envs.call("pid")[0])
        observations, _, terminations, truncations, infos = envs.step(zeros(envs))
    assert (observations[0, 2], terminations[0], truncations[0], infos["worker_restarted"][0]) == (
        0,
        False,
        False,
        True,
    )


def test_an_env_lost_during_a_call_or_a_masked_reset_is_truncated_at_its_next_step():
    with envherd.make_vec("CartPole-v1", 2, num_workers=1, max_restarts=2) as envs:
        envs.reset(seed=0)
        last = envs.step(zeros(envs))[0]
        kill(envs.stats()[0].pid)
        assert all(state is not None for state in envs.get_attr("state"))
        kill(envs.stats()[0].pid)
        assert (envs.reset(options={"reset_mask": np.array([True, False])})[0][1] == last[1]).all()
        observations, _, _, truncations, _ = envs.step(zeros(envs))
    assert truncations.tolist() == [False, True]
    assert (observations[1] == last[1]).all()


@pytest.mark.parametrize("fault", [segfault, hang])
def test_first_ready_stepping_restarts_too(fault):
    env_fns = scripted(3, {0: {2: fault}})
    with envherd.VectorEnv(env_fns, num_workers=2, max_restarts=1, timeout=2 if fault is hang else None) as envs:
        envs.reset()
        envs.send([0, 0, 0], [0, 1, 2])
        envs.recv(min_envs=3)
        envs.send([0, 0], [0, 2])
        while 0 not in (result := envs.recv())[-1]:  # env 2 is always ready, which must not hide env 0
            envs.send([0], result[-1])
        assert (result[0][0].tolist(), result[3][0], result[4]["worker_restarted"][0]) == ([0, 0, 1], True, True)
        envs.send([0], [1])
        while 1 not in (result := envs.recv())[-1]:
            pass
        assert (result[0][0].tolist(), result[3][0]) == ([1, 0, 1], True)


def test_past_max_restarts_the_failure_is_raised():
    with envherd.VectorEnv(scripted(1, on={1: segfault}, always=True), max_restarts=2) as envs:
        envs.reset()
        with pytest.raises(envherd.WorkerCrashed, match="used up max_restarts=2"):
            for _ in range(9):
                envs.step(zeros(envs))
        assert envs.stats()[0].restarts == 2


def test_restarts_outside_the_window_do_not_count():
    with envherd.VectorEnv(scripted(1), max_restarts=1, restart_window=0.05) as envs:
        for _ in range(3):
            kill(envs.call("pid")[0])
            envs.reset()
            time.sleep(0.06)
        assert envs.stats()[0].restarts == 3


@pytest.mark.parametrize("moment", ["init", "reset"])
def test_a_worker_that_keeps_failing_ends_in_its_error(moment):
    def fail_once_restarted():
        if envherd.worker_info().restarts:
            raise OSError("licence server is down")

    env_fns = scripted(1, on={moment: fail_once_restarted}, always=True)
    with envherd.VectorEnv(env_fns, max_restarts=5, restart_window=1e-6) as envs:
        kill(envs.call("pid")[0])
        for _ in range(2):
            with pytest.raises(OSError, match="licence server") as caught:
                envs.reset()
            assert ("times in a row" if moment == "init" else "max_restarts=5") in report(caught.value)


def test_an_exception_in_a_call_costs_no_restart():
    with envherd.VectorEnv(scripted(1), max_restarts=1) as envs:
        with pytest.raises(ZeroDivisionError):
            envs.call("run", divide)
        assert envs.stats()[0].restarts == 0


def test_a_lost_workers_simulator_ends_and_the_initializer_runs_again(tmp_path):
    with envherd.VectorEnv(
        scripted(2, {0: {1: segfault}}), max_restarts=1, initializer=functools.partial(start_simulator, tmp_path)
    ) as envs:
        first = [int(name) for name in os.listdir(tmp_path)]
        envs.reset()
        envs.step(zeros(envs))
        assert len(os.listdir(tmp_path)) == 3
        wait_until(lambda: sorted(map(is_alive, first)) == [False, True])
    wait_until_gone([int(name) for name in os.listdir(tmp_path)], 1)


def test_an_env_that_raised_is_closed_before_its_successor_is_built(tmp_path):
    def check():
        assert not envherd.worker_info().restarts or os.listdir(tmp_path) == ["closed"]

    on = {"init": check, 1: divide, "close": functools.partial(note, tmp_path, "closed")}
    with envherd.VectorEnv(scripted(1, on=on, always=True), max_restarts=1) as envs:
        envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        envs.reset()
        assert envs.step(zeros(envs))[4]["_episode"].all()
