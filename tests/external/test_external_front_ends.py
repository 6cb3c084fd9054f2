"""An `ExternalEnv` in workers: failures, restarts and saved states."""

import asyncio
import functools
import os
import random
import sys

import numpy as np
import psutil
import pytest
from cli_support import envherd_json
from external_support import FAR, GIL, SEGFAULT, SLEEP, behind_a_command, call, plain
from marks import posix_only
from support import assert_same, report, wait_until_gone

import envherd


@posix_only
@pytest.mark.parametrize(
    ("action", "python"), [(SLEEP, sys.executable), (GIL, behind_a_command())], ids=["sleep", "gil"]
)
def test_a_hang_shows_the_far_stack(action, python):
    with envherd.VectorEnv([lambda: plain(python)], timeout=2) as envs:
        envs.reset()
        (pids,) = envs.call("pids")
        with pytest.raises(
            envherd.WorkerTimeout, match=r'It was in:\n +File ".*sims.py", line \d+, in fail\n.*in step'
        ):
            envs.step(np.array([action]))
        wait_until_gone(pids)


@posix_only
def test_a_crash_is_a_restart_and_kept_attributes_come_back():
    with envherd.VectorEnv([plain], max_restarts=1, keep=["episodes", "settings.wind"]) as envs:
        envs.reset(seed=0)
        envs.set_attr("scale", 0.0)
        envs.call("run", "self.settings.wind = 4")
        envs.reset()
        *_, truncated, infos = envs.step(np.array([SEGFAULT]))
        assert truncated[0] and infos["worker_restarted"][0]
        assert not envs.step(np.array([0]))[0].any()
        assert envs.call("run", "result = self.episodes > 1, self.settings.wind") == ((True, 4),)
        with pytest.raises(envherd.WorkerCrashed, match="SIGSEGV") as caught:
            envs.step(np.array([SEGFAULT]))
        assert "in fail" in str(caught.value) and "used up max_restarts=1" in report(caught.value)


def test_a_saved_state_says_when_a_far_attribute_is_lost():
    with envherd.VectorEnv([plain], num_workers=0, recover="replay") as envs:
        envs.reset(seed=0)
        for _ in range(20):
            last, *_ = envs.step(np.array([1]))
        state = envs.state_dict()
    with envherd.VectorEnv([plain], num_workers=0, recover="replay") as envs:
        observations, infos = envs.load_state_dict(state)
        assert_same(observations, last)
        assert not infos["restored"][0]  # for its count of episodes


def hiding(**kwargs):
    return envherd.ExternalEnv(entry_point="hiding:Hiding", python=sys.executable, cwd=FAR, kwargs=kwargs)


def test_far_state_that_is_lost_or_cannot_be_read_is_named(caplog):
    def resume(keep=(), **kwargs):
        options = {"num_workers": 0, "recover": "replay", "keep": keep}
        with envherd.VectorEnv([lambda: hiding(**kwargs)], **options) as envs:
            for _ in range(3):
                envs.reset()
            state = envs.state_dict()
        with envherd.VectorEnv([lambda: hiding(**kwargs)], **options) as envs:
            return envs.load_state_dict(state)[1]["restored"][0]

    assert resume(keep=["task.level"])
    assert not resume(everywhere=True)
    for place in ("task", "big", "mixed", "closure", "slotted", "stream may differ"):
        assert f"ExternalEnv.{place}" in caplog.text
    assert "global hiding.COUNT" in caplog.text and "attribute hiding.Task.total" in caplog.text
    assert "ExternalEnv.steady" not in caplog.text


def test_a_far_reward_space_gives_vector_rewards():
    with envherd.VectorEnv([hiding], num_workers=0) as envs:
        envs.reset()
        assert envs.step(np.array([0]))[1].tolist() == [[1, 2]]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_random_kills_of_any_process_leave_no_process_and_no_wrong_data():
    rng = random.Random(os.environ.get("ENVHERD_SEED", 0))
    kills = 200 if "ENVHERD_SOAK" in os.environ else 4
    makers = [functools.partial(plain, python, count_matters=True) for python in (sys.executable, behind_a_command())]
    seen = []
    with (
        envherd.VectorEnv(makers, recover="replay", keep=["episodes"], max_restarts=kills) as envs,
        envherd.VectorEnv(makers, num_workers=0) as oracle,
    ):
        assert_same(envs.reset(seed=1), oracle.reset(seed=1))
        for _ in range(kills):
            index = rng.randrange(2)
            server, monitor = envs.call("pids")[index]
            seen += [server, monitor]
            victim = psutil.Process(rng.choice([server, server, monitor, envs.stats()[index].pid]))
            steps = rng.randint(2, 12)
            when = rng.randrange(1, steps)  # after two failures at one step, an episode is given up
            for step in range(steps):
                actions = np.array([rng.randrange(3), rng.randrange(3)])
                envs.step_async(actions)
                if step == when:
                    victim.kill()
                assert_same(envs.step_wait(), oracle.step(actions))
            wait_until_gone([server, monitor])
        envs.call("pids")
        assert sum(row.restarts for row in envs.stats()) == kills
    wait_until_gone(seen)


def test_the_memory_limit_counts_the_far_process():
    with envherd.VectorEnv([lambda: plain(length=1)], max_worker_memory=300e6) as envs:
        envs.reset()
        first = envs.call("pids")
        envs.call("run", "self.leak = b'x' * 300_000_000")
        for _ in range(4):
            envs.step(np.array([0]))
        assert envs.call("pids") != first


@posix_only
def test_an_async_env_that_has_crashed_is_replaced():
    async def play():
        async with envherd.AsyncEnvs(plain, num_envs=1) as envs:
            with pytest.raises(envherd.WorkerCrashed, match=r"(?s)SIGSEGV.*in fail"):
                async with envs.acquire() as env:
                    await env.step(SEGFAULT)
            async with envs.acquire() as env:
                return await env.call("echo", 3)

    assert asyncio.run(play()) == 3


def test_one_that_was_made_in_the_caller_is_refused():
    with plain() as env:
        with pytest.raises(Exception, match="inside the env factory"), envherd.VectorEnv([lambda: env]) as envs:
            envs.reset()
        assert call(env, "echo", 1) == 1


def test_the_command_line_says_what_the_other_python_lacks():
    found = envherd_json("check", "sims:Plain", "--python", sys.prefix, cwd=FAR, code=1)
    assert "has no observation_space" in found["findings"][0]["text"]
