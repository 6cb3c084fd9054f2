"""What a restarted worker must not change: the code that it runs, and the files that its predecessor wrote."""

import os

import gymnasium as gym
import psutil
import pytest
from marks import posix_only
from support import kill, wait_until_gone

import envherd


def test_a_successor_runs_the_old_text_of_an_edited_module_and_names_one_that_only_workers_import(script, run_file):
    script("PAY = 1\n", "tariff.py")
    script("BONUS = 10\n", "late.py")
    done = run_file("edited_modules.py")
    assert done.stdout.split() == ["11.0", "501.0"]
    assert "late.py has changed since the job started" in done.stderr
    assert "tariff.py" not in done.stderr


def test_a_successor_overwrites_no_video(tmp_path):
    pytest.importorskip("moviepy")
    pytest.importorskip("pygame")

    def make():
        env = gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)
        return gym.wrappers.RecordVideo(env, str(tmp_path / "videos"), lambda episode: True)

    def videos():
        return {path.name: path.read_bytes() for path in (tmp_path / "videos").iterdir()}

    with envherd.VectorEnv([make], max_restarts=1) as envs:
        envs.reset(seed=0)
        for _ in range(5):
            envs.step([0])
        first = videos()
        kill(envs.stats()[0].pid)
        for _ in range(6):
            envs.step([1])
    assert len(first) == 1
    assert first.items() < videos().items()


@posix_only
def test_the_loss_of_the_reaper_is_survived_with_every_episode():
    with envherd.make_vec("Pendulum-v1", 2, num_workers=2, max_restarts=1, recover="replay") as envs:
        envs.reset(seed=0)
        expected = [envs.step([[1], [-1]])[0] for _ in range(6)][-1]
        envs.reset(seed=0)
        for _ in range(3):
            envs.step([[1], [-1]])
        worker = psutil.Process(envs.stats()[0].pid)
        (reaper,) = (process for process in worker.parents() if process.ppid() == os.getpid())
        kill(reaper.pid)
        wait_until_gone([row.pid for row in envs.stats() if row.pid])
        assert ([envs.step([[1], [-1]])[0] for _ in range(3)][-1] == expected).all()
        assert [row.restarts for row in envs.stats()] == [1, 1]
