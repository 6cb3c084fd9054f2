"""Reset options that last, and calls with an argument for each env."""

import numpy as np
import pytest
from lasting_envs import Drift
from support import kill

import envherd


def tasks_after(envs, steps=10):
    """Every episode is over within nine steps."""
    for _ in range(steps):
        observations = envs.step(np.zeros(envs.num_envs, int))[0]
    return observations[:, 1].tolist()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("workers", [0, 2])
def test_reset_options_serve_every_reset_that_has_none_of_its_own(workers, mode):
    with envherd.VectorEnv([Drift] * 3, num_workers=workers, autoreset_mode=mode) as envs:
        options = [{"task": 1}, None, {"task": 3}]
        envs.set_reset_options(options)
        options[0]["task"] = 9
        assert envs.reset(seed=0)[0][:, 1].tolist() == tasks_after(envs, 20) == [1, 0, 3]
        assert envs.reset(options={"task": 5})[0][:, 1].tolist() == [5, 5, 5]
        assert envs.reset(options={"reset_mask": np.array([True, False, False])})[0][:, 1].tolist() == [1, 5, 5]
        envs.set_reset_options({"task": 7})
        assert tasks_after(envs) == [7, 7, 7]
        envs.set_reset_options(None)
        assert tasks_after(envs) == [0, 0, 0]


@pytest.mark.parametrize("recover", ["truncate", "replay"])
def test_options_and_configure_each_outlive_a_restart_and_call_each_is_named(recover, caplog):
    with envherd.VectorEnv([Drift] * 3, num_workers=1, max_restarts=1, recover=recover) as envs:
        envs.reset(seed=0)
        envs.set_reset_options([{"task": env} for env in range(3)])
        assert envs.configure_each("set_pull", np.array([5.0, 3.0]), env_ids=[2, 0]) == (5.0, 3.0)
        assert envs.call_each("set_pull", [8.0], env_ids=[1]) == (8.0,)
        assert envs.get_attr("pull") == (3.0, 8.0, 5.0)
        kill(envs.stats()[0].pid)
        assert tasks_after(envs) == [0, 1, 2] and envs.get_attr("pull") == (3.0, 1.0, 5.0)
    assert "your calls of set_pull" in caplog.text


def test_they_are_part_of_a_state():
    with envherd.VectorEnv([Drift] * 2, num_workers=0, recover="replay") as envs:
        envs.reset(seed=0)
        envs.set_reset_options([{"task": 1}, {"task": 2}])
        envs.configure_each("set_pull", [4.0], env_ids=[1])
        state = envs.state_dict()
    with envherd.VectorEnv([Drift] * 2, num_workers=0, recover="replay") as envs:
        observations, infos = envs.load_state_dict(state)
        assert infos["restored"].all() and not observations[:, 1].any()
        assert tasks_after(envs) == [1, 2] and envs.get_attr("pull") == (1.0, 4.0)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda envs: envs.set_reset_options([{}]), ValueError, "each of 2 envs, got a list of length 1"),
        (lambda envs: envs.set_reset_options([{}, 3]), TypeError, "options of env 1"),
        (lambda envs: envs.set_reset_options("hard"), TypeError, "got 'hard'"),
        (lambda envs: envs.call_each("set_pull", [2.0] * 3), ValueError, "set_pull.* length 3"),
        (lambda envs: envs.call_each("set_pull", 2.0), TypeError, "needs a list"),
        (lambda envs: envs.call_each("set_pull", {0: 2.0, 1: 2.0}), TypeError, "needs a list"),
        (lambda envs: envs.configure_each("set_pull", [2.0, 2.0], env_ids=[0, 7]), ValueError, r"\[0, 7\]"),
        (lambda envs: envs.configure_each("reset", [1, 2]), ValueError, "reset"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, kind, words):
    with envherd.VectorEnv([Drift] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        with pytest.raises(kind, match=words):
            call(envs)
        assert tasks_after(envs) == [0, 0] and envs.get_attr("pull") == (1.0, 1.0)


def test_sb3s_class_has_them_too():
    sb3 = pytest.importorskip("envherd.sb3", exc_type=ImportError)
    with sb3.VecEnv([Drift] * 2, num_workers=0) as envs:
        envs.set_reset_options([{"task": 1}, {"task": 2}])
        envs.set_options([{"task": 6}, {}])
        assert envs.reset()[:, 1].tolist() == [6, 2] and tasks_after(envs) == [1, 2]
        assert envs.configure_each("set_pull", [2.0, 3.0]) == envs.get_attr("pull") == [2.0, 3.0]
