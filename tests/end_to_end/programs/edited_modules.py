"""Edits two modules while it runs, and then loses its worker."""

import pathlib

import gymnasium as gym
import psutil
import tariff  # noqa: F401 - the caller has this one, and not `late`

import envherd


def pay(reward):
    import late
    import tariff  # noqa: F811

    return tariff.PAY + late.BONUS


def make():
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), pay)


with envherd.VectorEnv([make], max_restarts=1, inherit="none") as envs:
    envs.reset()
    print(envs.step([[0]])[1][0])
    pathlib.Path("tariff.py").write_text("PAY = 2000\n")
    pathlib.Path("late.py").write_text("BONUS = 500\n")
    psutil.Process(envs.stats()[0].pid).kill()
    print([envs.step([[0]])[1][0] for _ in range(4)][-1])
