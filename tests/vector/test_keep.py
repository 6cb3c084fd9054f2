"""What outlives an episode is kept, and what is called restored or recovered is."""

import copy
import functools
import os
import pickle
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
from lasting_envs import NORMALIZED, Curriculum, Drift, Heavy, Hidden, InnerGenerator, OfOneProcess, stacked
from marks import linux_only, posix_only
from support import assert_same, kill

import envherd
from envherd._vector.replay import log


def opened(make, count=2, **options):
    return envherd.VectorEnv([make] * count, **{"num_workers": 0, "recover": "replay", **options})


def play(envs, steps):
    return [envs.step(np.full(envs.num_envs, step % 2))[:4] for step in range(steps)]


def resumed(make, steps=47, before=lambda envs: None, **options):
    """The mask of restored envs, and whether the next 40 steps are those of the saved envs."""
    with opened(make, **options) as envs:
        envs.reset(seed=0)
        play(envs, steps)
        before(envs)
        state = pickle.dumps(envs.state_dict())
        expected = play(envs, 40)
    with opened(make, **options) as envs:
        restored = envs.load_state_dict(pickle.loads(state))[1]["restored"]
        return restored.tolist(), pickle.dumps(play(envs, 40)) == pickle.dumps(expected)


EXACT = [True, True], True


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("make", "keep"),
    [
        (stacked(*NORMALIZED), []),
        (stacked(functools.partial(gym.wrappers.MaxAndSkipObservation, skip=2)), []),
        (InnerGenerator, []),
        (stacked(Curriculum), ["total_steps"]),
        (stacked(Curriculum, Curriculum), ["total_steps"]),
        (stacked(Hidden), ["progress"]),
    ],
    ids=["normalized", "skipping", "np_random is a property", "counter", "two of a class", "property"],
)
def test_a_resumed_run_is_the_saved_one_and_nothing_is_logged(make, keep, mode, caplog):
    assert resumed(make, keep=keep, autoreset_mode=mode) == EXACT
    assert not caplog.text


def test_a_counter_that_has_not_shown_yet_is_named_and_not_called_restored(caplog):
    assert resumed(stacked(Curriculum), steps=15) == ([False, False], False)
    assert "envs 0-1 were not restored" in caplog.text
    assert "Curriculum.total_steps differs" in caplog.text and "keep=['total_steps']" in caplog.text


def test_when_the_replay_differs_the_log_says_where_and_what_to_keep(caplog):
    assert resumed(stacked(Curriculum)) == ([False, False], False)
    assert "its results differ" in caplog.text and "Curriculum.total_steps" in caplog.text


def test_what_belongs_to_one_process_is_named_but_does_not_undo_the_flag(caplog):
    assert resumed(stacked(OfOneProcess)) == EXACT
    assert "OfOneProcess.owner" in caplog.text


def test_a_stock_env_that_a_call_has_changed_is_not_called_restored(caplog):
    make = functools.partial(gym.make, "CartPole-v1")
    assert resumed(make, before=lambda envs: envs.call("set_wrapper_attr", "force_mag", 3.0))[0] == [False, False]
    assert "CartPoleEnv.force_mag" in caplog.text


def test_calls_that_draw_or_change_what_is_kept_are_part_of_the_episode():
    def before(envs):
        envs.call("advice")
        play(envs, 1)
        envs.call("add_bonus", 0.5)

    assert resumed(stacked(Curriculum), before=before, keep=["total_steps", "bonuses"]) == EXACT


def test_the_seed_of_an_envs_generator_comes_back():
    with opened(Drift) as envs, opened(Drift) as others:
        envs.reset(seed=7)
        play(envs, 20)
        others.load_state_dict(envs.state_dict())
        assert others.np_random_seed == (7, 8)


@pytest.mark.parametrize(
    ("keep", "kind", "words"),
    [
        (["totl_steps"], ValueError, "'totl_steps', which no env"),
        (["fixed"], ValueError, "no setter"),
        (["_counter.x"], ValueError, "which no env"),
        ("total_steps", TypeError, r"keep=\['total_steps'\]"),
        (["a b"], ValueError, "attribute names"),
    ],
)
def test_a_name_that_cannot_be_kept_is_an_error_by_the_first_reset(keep, kind, words):
    with pytest.raises(kind, match=words), opened(stacked(Curriculum, Hidden), keep=keep, recover="truncate") as envs:
        envs.reset()


def test_a_name_may_be_made_by_the_first_reset_and_belong_to_only_some_envs():
    with envherd.VectorEnv([Drift, stacked(Curriculum)], num_workers=0, keep=["bonus"]) as envs:
        assert envs.reset(seed=0)[0].shape == (2, 2)


def test_without_replay_a_restart_puts_back_what_was_kept_as_the_episode_began():
    make = stacked(Curriculum, gym.wrappers.NormalizeObservation)
    options = {"recover": "truncate", "autoreset_mode": "SameStep", "keep": ["total_steps", "bonuses"]}
    with opened(make, 1, num_workers=1, max_restarts=1, **options) as envs:
        envs.reset(seed=0)
        ends = [step + 1 for step, result in enumerate(play(envs, 30)) if result[2][0]]
        kill(envs.stats()[0].pid)
        assert envs.step([0])[3][0]
        assert envs.get_attr("total_steps") == (ends[-1],)
        assert envs.get_attr("obs_rms")[0].count > ends[-1]


def test_a_restart_that_loses_an_attribute_is_not_called_recovered(caplog):
    restarts = []
    with opened(stacked(Curriculum), 1, num_workers=1, max_restarts=1, on_restart=restarts.append) as envs:
        envs.reset(seed=0)
        play(envs, 12)
        kill(envs.stats()[0].pid)
        assert not envs.step([0])[3][0]
    assert restarts[0].recovered == () and "keep=['total_steps']" in caplog.text


def test_a_monitors_lists_outlive_a_restart_and_a_load_and_each_entry_travels_once():
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    make = stacked(monitor.Monitor)
    with opened(make, 1, num_workers=1, max_restarts=1, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        ends = sum(result[2][0] for result in play(envs, 300))
        kill(envs.stats()[0].pid)
        lengths = envs.call("get_episode_lengths")
        assert len(lengths[0]) == ends and envs.call("get_total_steps") == (300,)
        state = envs.state_dict()
    assert state["envs"][0]["episode"]["kept"].keys() == {"Monitor.total_steps"}
    with opened(make, 1, autoreset_mode="SameStep") as envs:
        assert envs.load_state_dict(state)[1]["restored"].all() and envs.call("get_episode_lengths") == lengths


def test_a_state_can_be_saved_after_a_worker_is_lost_for_good():
    with opened(Drift, num_workers=2) as envs, opened(Drift) as others:
        envs.reset(seed=0)
        last = play(envs, 12)[-1][0]
        kill(envs.stats()[0].pid)
        observations, infos = others.load_state_dict(envs.state_dict())
        assert infos["restored"].all() and (observations == last).all()
        with pytest.raises(envherd.WorkerCrashed):
            play(envs, 1)


class Connecting(gym.Wrapper):
    """It gets a port at its first reset."""

    port = None
    level = 0

    def reset(self, **arguments):
        self.port = self.port or time.time_ns()
        return super().reset(**arguments)


@pytest.mark.parametrize(("call", "restored"), [(("port",), True), (("set_wrapper_attr", "level", 1), False)])
def test_a_call_before_the_first_reset_counts_only_for_what_it_changed(call, restored):
    with opened(stacked(Connecting), 1) as envs, opened(stacked(Connecting), 1) as others:
        envs.call(*call)
        envs.reset(seed=0)
        assert others.load_state_dict(envs.state_dict())[1]["restored"] == [restored]


# Settings


@pytest.mark.parametrize("workers", [0, 1])
def test_going_back_undoes_later_settings_of_every_kind(workers):
    with opened(Drift, num_workers=workers) as envs:
        envs.reset(seed=0)
        play(envs, 2)
        envs.configure("set_pull", 2.0)
        state = envs.state_dict()
        expected = play(envs, 20)
        for change in (
            lambda: envs.set_attr("pull", 9.0),
            lambda: envs.configure("set_pull", 5.0),
            lambda: envs.set_reset_options({"task": 4}),
        ):
            change()
            assert envs.load_state_dict(state)[1]["restored"].all()
            assert_same(play(envs, 20), expected)


def test_a_load_builds_no_env_again_unless_a_setting_must_be_undone():
    with opened(Drift, 1, num_workers=1) as envs:
        envs.set_attr("pull", 2.0)
        envs.reset(seed=0)
        state = envs.state_dict()
        pid = envs.stats()[0].pid
        envs.set_attr("pull", 3.0)
        envs.load_state_dict(state)
        assert envs.stats()[0].pid == pid and envs.get_attr("pull") == (2.0,)


def test_a_setting_that_one_env_refuses_is_remembered_for_those_that_took_it():
    with opened(Drift, 3, num_workers=1, max_restarts=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="negative"):
            envs.configure_each("set_pull", [2.0, -1.0, 3.0])
        assert envs.get_attr("pull") == (2.0, 1.0, 1.0)
        kill(envs.stats()[0].pid)
        assert envs.get_attr("pull") == (2.0, 1.0, 1.0)


class Interrupting(Drift):
    def set_pull(self, pull, marker):
        if not marker.exists():
            marker.touch()
            os.kill(int(marker.name), signal.SIGINT)
            while marker.stat().st_size == 0:
                time.sleep(0.01)
        self.pull = pull


@posix_only
def test_a_configure_that_ctrl_c_cut_short_is_remembered(tmp_path):
    marker = tmp_path / str(os.getpid())
    with opened(Interrupting, 1, num_workers=1, max_restarts=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(KeyboardInterrupt):
            envs.configure("set_pull", 4.0, marker)
        marker.write_text("go on")
        envs.step([1])
        kill(envs.stats()[0].pid)
        assert not envs.step([1])[3][0] and envs.get_attr("pull") == (4.0,)


def test_the_values_of_settings_count_against_the_logs_limit(monkeypatch):
    monkeypatch.setattr(log, "MAX_BYTES", 1 << 20)
    with opened(Drift, 1) as envs:
        envs.reset(seed=0)
        for _ in range(12):
            envs.set_attr("map", bytes(100_000))
        assert "its share of the 1 MB" in envs.state_dict()["envs"][0]["obstacle"]


# A load is all or nothing


def damaged(state):
    """Each of many ways to spoil the last env's entry."""
    row = state["envs"][-1]
    for holder in (row, row["episode"], row["episode"]["generators"]["global"]):
        for key in list(holder):
            if key not in ("torch", "torch_seed"):
                value = holder.pop(key)
                yield
                holder[key] = 1.5
                yield
                holder[key] = value
    row["episode"]["actions"] = row["episode"]["actions"][:-1]
    yield


def test_a_damaged_state_changes_nothing():
    with opened(Drift) as envs, opened(Drift) as others:
        envs.reset(seed=0), others.reset(seed=0)
        play(envs, 2), play(others, 2)
        state = envs.state_dict()
        play(envs, 7), play(others, 7)
        for _ in damaged(state):
            with pytest.raises(ValueError, match=r"damaged.*env 1"):
                envs.load_state_dict(state)
        assert_same(play(envs, 20), play(others, 20))


@pytest.mark.parametrize(("name", "words"), [("set_pull", "negative"), ("set_push", "env 1 does not have")])
def test_a_state_whose_setting_an_env_refuses_changes_nothing(name, words):
    with opened(Drift) as envs, opened(Drift) as others:
        envs.reset(seed=0), others.reset(seed=0)
        state = copy.deepcopy(envs.state_dict())
        play(envs, 7), play(others, 7)
        row = state["envs"][1]
        row["settings"] = row["episode"]["settings"] = [("configure", name, ((-1.0,), {}))]
        with pytest.raises(ValueError, match=words):
            envs.load_state_dict(state)
        assert_same(play(envs, 20), play(others, 20))


# Memory, and seeds


@linux_only
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_memory_replacement_is_reported_and_changes_no_result(mode, caplog):
    def opened_with(**options):
        make = stacked(Heavy, Curriculum, *NORMALIZED)
        return opened(make, recover="truncate", autoreset_mode=mode, keep=["total_steps"], **options)

    def step_both(steps):
        for _ in range(steps):
            result = envs.step([1, 2])[:4]
            assert_same(result, plain.step([1, 2])[:4])
            if mode == "Disabled" and result[2].any():
                envs.reset(options={"reset_mask": result[2]}), plain.reset(options={"reset_mask": result[2]})

    restarts = []
    options = {"num_workers": 1, "max_worker_memory": 220_000_000, "on_restart": restarts.append}
    with opened_with(**options) as envs, opened_with() as plain:
        envs.reset(seed=0), plain.reset(seed=0)
        step_both(25)
        envs.call("swell")
        while not restarts:
            step_both(1)
        step_both(40)
    assert [(each.error, each.restarts, each.envs) for each in restarts] == [(None, 0, (0, 1))]
    assert "max_worker_memory" in caplog.text


@pytest.mark.slow
@linux_only
def test_a_memory_replacement_at_a_lost_life_goes_on_with_the_game():
    pytest.importorskip("ale_py")
    wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    make = stacked(wrappers.EpisodicLifeEnv, env=functools.partial(gym.make, "ale_py:ALE/Breakout-v5", obs_type="ram"))

    def run(**options):
        with opened(make, 1, recover="truncate", **options) as envs:
            envs.reset(seed=0)
            return [envs.step([1])[:4] for _ in range(45)]

    restarts = []
    results = run(num_workers=1, max_worker_memory=1 << 20, on_restart=restarts.append)
    assert_same(results, run())
    assert [each.recovered for each in restarts] == [(0,)]


class Refusing(Drift):
    def reset(self, *, seed=None, options=None):
        assert seed is None or seed < 2**31
        return super().reset(seed=seed)


def test_seeds_that_are_made_up_fit_in_31_bits_and_those_that_did_are_the_same():
    with opened(Refusing, 12, num_workers=1, max_restarts=1, recover="truncate", autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        kill(envs.stats()[0].pid)
        play(envs, 1)
        wide = [int(np.random.SeedSequence([env, env, 1]).generate_state(1)[0]) for env in range(12)]
        assert min(wide) < 2**31 <= max(wide) and list(envs.np_random_seed) == [seed % 2**31 for seed in wide]
    with opened(Refusing, 12) as envs:
        envs.reset(seed=0)
        state = envs.state_dict()
        for row in state["envs"]:
            row["episode"] = None
        assert not envs.load_state_dict(state)[1]["restored"].any()


@posix_only
def test_a_load_undoes_a_configure_that_ctrl_c_cut_short(tmp_path):
    marker = tmp_path / str(os.getpid())
    with opened(Interrupting, 1, num_workers=1) as envs:
        envs.reset(seed=0)
        state = envs.state_dict()
        with pytest.raises(KeyboardInterrupt):
            envs.configure("set_pull", 4.0, marker)
        marker.write_text("go on")
        assert envs.load_state_dict(state)[1]["restored"].all()
        assert envs.get_attr("pull") == (1.0,)
