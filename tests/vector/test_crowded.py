"""With many workers to a core, nobody polls. Every way in which a step can end must still wake the caller."""

import os
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
from envs import scripted, zeros
from support import segfault

import envherd
from envherd._runtime.ipc import group_wakeup
from envherd._runtime.ipc.channel import READER_ASLEEP

pytestmark = pytest.mark.skipif(not group_wakeup.AVAILABLE, reason="needs an eventfd")


@pytest.fixture(autouse=True)
def crowded(monkeypatch):
    monkeypatch.setattr(group_wakeup, "MOST_POLLING_PER_CORE", 0)


def times(envs, steps):
    return [envs.step(zeros(envs))[0][:, 2].tolist() for _ in range(steps)][-1]


def await_listening(envs):
    ends = [worker.process for worker in envs._engine.workers]
    while any(end.outward[READER_ASLEEP] != group_wakeup.LISTENING for end in ends):
        time.sleep(0.01)


@pytest.mark.timeout(100)
def test_steps_calls_and_first_ready_steps_mix():
    with envherd.VectorEnv(scripted(3, length=10**6), num_workers=3) as envs:
        envs.reset()
        for turn in range(1, 30):
            assert times(envs, 20) == [21 * turn - 1] * 3
            await_listening(envs)
            envs.get_attr("length")
            envs.send(zeros(envs))
            envs.recv(3)


@pytest.mark.timeout(100)
def test_slow_steps_warnings_errors_and_crashes_arrive():
    def crash_once():
        if not envherd.worker_info().restarts:
            segfault()

    deeds = {5: lambda: time.sleep(0.1), 7: lambda: warnings.warn("careful", stacklevel=1), 9: crash_once}
    with envherd.VectorEnv(scripted(2, length=99, on=deeds), num_workers=2, max_restarts=2) as envs:
        envs.reset()
        assert times(envs, 6) == [6, 6]
        with pytest.warns(UserWarning, match="careful"):
            envs.step(zeros(envs))
        envs.step(zeros(envs))
        assert envs.step(zeros(envs))[4]["worker_restarted"].all()
        assert times(envs, 4) == [3, 3]
        await_listening(envs)


@pytest.mark.timeout(100)
def test_an_answer_larger_than_the_ring_arrives():
    class Wordy(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"much": np.ones(1 << 20)}

    with envherd.VectorEnv([lambda make=make: Wordy(make()) for make in scripted(2, length=99)], num_workers=2) as envs:
        envs.reset()
        assert [envs.step(zeros(envs))[4]["much"].sum() for _ in range(4)] == [2 << 20] * 4


@pytest.mark.timeout(100)
def test_the_eventfd_is_closed_with_the_group():
    def eventfds():
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        return sum("eventfd" in os.readlink(link) for link in links if os.path.lexists(link))

    before = eventfds()
    with envherd.VectorEnv(scripted(2), num_workers=2) as envs:
        envs.reset()
        envs.step(zeros(envs))
        assert eventfds() == before + 1
    assert eventfds() == before
