"""After Ctrl-C at any moment of a step, `reset` replaces a worker that is stuck. After a timeout, it waits."""

import functools
import multiprocessing
import sys
import time

import pytest
from envs import scripted, zeros
from support import hang

import envherd


def ctrl_c_at(function, call):
    """Runs `call`, with a KeyboardInterrupt as the function of that name is entered."""

    def profile(frame, event, _):
        if (frame.f_code.co_name, event) == (function, "call"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("function", ["collect", "wait_or_time_out"])
def test_ctrl_c_outside_the_wait_does_not_leave_reset_waiting_for_a_stuck_step(function):
    with envherd.VectorEnv(scripted(2, {1: {1: hang}}), num_workers=2) as envs:
        envs.reset()
        before = envs.call("pid")
        ctrl_c_at(function, lambda: envs.step(zeros(envs)))
        envs.reset()
        assert [new == old for new, old in zip(envs.call("pid"), before, strict=True)] == [True, False]
        assert envs.step(zeros(envs))[1].tolist() == [1, 1]


def test_a_slow_step_whose_wait_timed_out_keeps_its_worker():
    longer_than_resets_patience = functools.partial(time.sleep, 4)
    with envherd.VectorEnv(scripted(1, {0: {1: longer_than_resets_patience}})) as envs:
        envs.reset()
        before = envs.call("pid")
        envs.step_async(zeros(envs))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        envs.reset()
        assert envs.call("pid") == before
