"""Ctrl-C at any moment leaves nothing for a restart to repeat, and `reset` replaces a worker that is stuck."""

import contextlib
import functools
import multiprocessing
import signal
import sys
import time

import pytest
from envs import scripted, zeros
from support import hang, kill

import envherd

pytestmark = pytest.mark.by_value


def run_profiled(call, profile):
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)


def ctrl_c_at(function, call):
    """Runs `call`, with a KeyboardInterrupt as the function of that name is entered."""

    def profile(frame, event, _):
        if (frame.f_code.co_name, event) == (function, "call"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_profiled(call, profile)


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


def places_of(call, interrupted_at=None):
    """The places in envherd's bookkeeping at which `call` can be interrupted. SIGINT comes at one of them."""
    places = {}

    def profile(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event in ("call", "c_return") and any(part in module for part in (".engine.", ".supervision.", ".lockstep")):
            place = frame.f_code.co_name, module, frame.f_lineno, event
            places[place] = None
            if place == interrupted_at:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        run_profiled(call, profile)
    return list(places)


def slow_on_action_one():
    """Too slow to be polled for, so that the caller enters it as a request."""
    env = scripted(1)[0]()
    step = env.step
    env.step = lambda action: (time.sleep(0.03 * int(action)), step(action))[1]
    return env


CALLS = {
    "step": lambda envs: envs.step(zeros(envs) + 1),
    "state_dict": lambda envs: envs.state_dict(),
    "call": lambda envs: envs.call("pid"),
}
if sys.platform == "linux":
    CALLS["branch"] = lambda envs: envs.branch(lambda env, plan: plan, [0])


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_place_leaves_no_request_behind(name):
    with envherd.VectorEnv([slow_on_action_one], recover="replay") as envs:
        envs.reset()
        call = functools.partial(CALLS[name], envs)
        places = places_of(call)
        assert len(places) > 20
        for place in places:
            places_of(call, place)
            envs.reset()
            envs.step(zeros(envs))
            assert [worker.requests for worker in envs._engine.workers] == [{}], place


def test_a_new_worker_does_not_take_a_step_that_ctrl_c_cut_short_long_before():
    with envherd.VectorEnv([slow_on_action_one], max_restarts=1) as envs:
        envs.reset()
        step = functools.partial(CALLS["step"], envs)
        places_of(step, next(place for place in places_of(step) if place[0] == "hand_over"))
        envs.reset()
        kill(envs.call("pid")[0])
        *_, truncations, infos = envs.step(zeros(envs))
        assert (truncations.tolist(), infos["worker_restarted"].tolist()) == ([True], [True])
