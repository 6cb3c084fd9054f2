"""With `recover="replay"` a crash changes nothing, and a state can be saved and loaded."""

import functools
import os
import pathlib
import pickle
import random
import stat
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AutoresetMode
from marks import linux_only, posix_only, with_numpy_1_26, with_numpy_2
from support import assert_same, kill, note, segfault

import envherd

pytestmark = pytest.mark.by_value

STORED = pathlib.Path(__file__).parent / "stored"


def actions_for(envs, steps):
    envs.action_space.seed(5)
    return [envs.action_space.sample() for _ in range(steps)]


def play(envs, actions, kills=()):
    results = []
    for step, action in enumerate(actions):
        if step in kills:
            kill(envs.stats()[step % envs.num_workers].pid)
        results.append(envs.step(action))
        if (
            envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED
            and (ended := results[-1][2] | results[-1][3]).any()
        ):
            envs.reset(options={"reset_mask": ended})
    return [each[:4] for each in results]


def run_twice(make, steps, kills, **options):
    """The results without the kills, and with them."""
    results = []
    for each in ((), kills):
        with envherd.VectorEnv([make] * 4, num_workers=2, max_restarts=len(kills), recover="replay", **options) as envs:
            envs.reset(seed=3)
            results.append(play(envs, actions_for(envs, steps), each))
            assert sum(row.restarts for row in envs.stats()) == len(each)
    return results


class Windy(CartPoleEnv):
    def step(self, action):
        self.state = np.array(self.state) + (random.random() + np.random.random()) / 1000
        return super().step(action)


class Clocked(CartPoleEnv):
    """Only its first step of an episode depends on the time, so a check of the end alone would pass."""

    def reset(self, **arguments):
        self.first = True
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        reward, self.first = time.time() if self.first else reward, False
        return observation, reward, *rest


class Fragile(CartPoleEnv):
    def reset(self, **arguments):
        self.age = 0
        return super().reset(**arguments)

    def step(self, action):
        self.age += 1
        if self.age == 4:
            segfault()
        return super().step(action)


class Scripted(CartPoleEnv):
    """Calls `before_step` with the number of restarts and of its steps so far. It never falls."""

    def __init__(self, before_step):
        super().__init__()
        self.before_step, self.steps, self.theta_threshold_radians = before_step, 0, 1e9

    def step(self, action):
        self.steps += 1
        self.before_step(envherd.worker_info().restarts, self.steps)
        return super().step(action)


def killed_at_step_12(before_step, **options):
    """Whether that step is truncated, and the number of restarts."""
    make = functools.partial(Scripted, before_step)
    with envherd.VectorEnv([make], max_restarts=20, recover="replay", **options) as envs:
        envs.reset(seed=0)
        return play(envs, [[0], [1]] * 6, {11})[-1][3][0], envs.stats()[0].restarts


class Leaky(CartPoleEnv):
    def step(self, action):
        vars(self).setdefault("kept", []).append(b"x" * (2 << 20))
        return super().step(action)


class Levelled(CartPoleEnv):
    def set_level(self, level):
        self.force_mag = level


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_kills_change_no_result(mode):
    make = functools.partial(gym.make, "CartPole-v1")
    assert_same(*run_twice(make, 80, {0, 7, 8, 22, 37, 61}, autoreset_mode=mode))


def test_the_global_generators_are_replayed_too():
    assert_same(*run_twice(Windy, 60, {5, 30, 41}))


@pytest.mark.slow
@pytest.mark.parametrize(("package", "name"), [("mujoco", "Hopper-v5"), ("ale_py", "ale_py:ALE/Pong-v5")])
def test_simulators_replay(package, name):
    pytest.importorskip(package)
    assert_same(*run_twice(functools.partial(gym.make, name), 70, {20, 45}))


def test_an_env_with_a_clock_is_truncated_and_the_log_says_why(caplog):
    with envherd.VectorEnv([Clocked], max_restarts=1, recover="replay") as envs:
        envs.reset(seed=0)
        truncations = [each[3][0] for each in play(envs, [[0], [1], [0], [1]], {3})]
    assert truncations == [False, False, False, True]
    assert "step 1" in caplog.text


def test_a_crash_that_comes_back_is_not_retried_for_ever(caplog):
    with envherd.VectorEnv([Fragile], max_restarts=5, recover="replay") as envs:
        envs.reset(seed=0)
        assert play(envs, [[0], [1], [0], [1]])[-1][3][0]
        assert envs.stats()[0].restarts == 2
    assert "twice at the same step" in caplog.text


def test_a_step_that_hangs_in_a_replay_is_held_to_timeout(caplog):
    def hang_once(restarts, steps):
        time.sleep(999 * ((restarts, steps) == (1, 3)))

    assert killed_at_step_12(hang_once, timeout=2) == (False, 2)
    assert "after timeout=2 seconds without an answer during the replay" in caplog.text


def test_a_replay_may_take_longer_than_start_timeout():
    assert killed_at_step_12(lambda restarts, _: time.sleep(restarts * 1.0), start_timeout=10) == (False, 1)


def test_a_replay_that_keeps_failing_at_other_steps_ends_as_a_truncation(caplog):
    assert killed_at_step_12(lambda restarts, steps: restarts == steps and segfault()) == (True, 6)
    assert "replay has failed 5 times in a row" in caplog.text


def test_configure_is_done_again_and_other_calls_are_named(caplog):
    seen = []
    with envherd.VectorEnv([Levelled] * 2, num_workers=2, max_restarts=2, on_restart=seen.append) as envs:
        envs.reset(seed=0)
        envs.call("set_level", 3.0)
        play(envs, [[0, 0]], {0})
        assert envs.get_attr("force_mag") == (10.0, 3.0)
        assert "set_level" in caplog.text
        envs.configure("set_level", 4.0)
        play(envs, [[0, 0]], {0})
        assert envs.get_attr("force_mag") == (4.0, 4.0)
    assert [(each.worker, each.envs, each.restarts) for each in seen] == [(0, (0,), 1), (0, (0,), 2)]
    assert isinstance(seen[0].error, envherd.WorkerCrashed)


@pytest.mark.slow
@linux_only
@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_leaking_env_stays_under_max_worker_memory_with_no_episode_cut():
    steps = 10_000 if "ENVHERD_SOAK" in os.environ else 700
    plain = gym.vector.SyncVectorEnv([CartPoleEnv])
    with envherd.VectorEnv([Leaky], max_worker_memory=400e6) as envs:
        envs.reset(seed=0), plain.reset(seed=0)
        first = envs.stats()[0].pid
        for action in actions_for(envs, steps):
            assert_same(envs.step(action)[:4], plain.step(action)[:4])
            assert envs.stats()[0].memory < 700e6
        assert envs.stats()[0].pid != first


def test_a_loaded_state_goes_on_as_the_saved_one_did():
    with envherd.VectorEnv([Levelled] * 3, num_workers=2, recover="replay") as envs:
        envs.reset(seed=1)
        envs.configure("set_level", 5.0)
        actions = actions_for(envs, 90)
        last = play(envs, actions[:47])[-1][0]
        state, expected = pickle.loads(pickle.dumps(envs.state_dict())), play(envs, actions[47:])
    with envherd.VectorEnv([Levelled] * 3, num_workers=1, recover="replay") as envs:
        observations, infos = envs.load_state_dict(state)
        assert_same(observations, last)
        assert infos["restored"].all()
        assert_same(play(envs, actions[47:]), expected)


def test_a_state_that_does_not_fit_is_refused_and_the_envs_stay_usable():
    with (
        envherd.make_vec("CartPole-v1", 2, recover="replay") as envs,
        envherd.make_vec("Acrobot-v1", 2, recover="replay") as others,
    ):
        envs.reset(seed=0), others.reset(seed=0)
        state = envs.state_dict()
        for wrong, words in [
            (others.state_dict(), "other envs"),
            ({**state, "envs": state["envs"][:1]}, "num_envs"),
            ({**state, "format": 99}, "Upgrade"),
        ]:
            with pytest.raises(ValueError, match=words):
                envs.load_state_dict(wrong)
        assert envs.step([0, 1])[1].tolist() == [1, 1]


@with_numpy_1_26
def test_the_stored_state_of_format_1_opens():
    """It holds two CartPoles, reset with seed 0, after these actions."""
    plain = gym.make_vec("CartPole-v1", 2, "sync")
    plain.reset(seed=0)
    expected = [plain.step(np.array([step % 2, 1]))[0] for step in range(25)]
    with envherd.make_vec("CartPole-v1", 2, recover="replay") as envs:
        observations, infos = envs.load_state_dict(pickle.loads((STORED / "state-1.pickle").read_bytes()))
    assert_same(observations, expected[-1])
    assert infos["restored"].all()


@pytest.mark.skipif(
    np.__version__.startswith("1."), reason="under NumPy 1, Pendulum's results differ from those stored"
)
def test_a_stored_state_of_format_1_with_settings_opens():
    """Two Pendulums with absolute rewards, as below."""
    wrappers = [functools.partial(gym.wrappers.TransformReward, func=abs)]
    options = {"recover": "replay", "autoreset_mode": "SameStep", "num_workers": 0}
    with envherd.make_vec("Pendulum-v1", 2, wrappers, **options) as envs:
        envs.set_attr("max_speed", 6)
        envs.reset(seed=1)
        actions = [np.full((2, 1), step / 9, np.float32) for step in range(220)]
        play(envs, actions[:4])
        envs.set_attr("g", [5.0, 7.0])
        expected = play(envs, actions[4:])[5:]
    with envherd.make_vec("Pendulum-v1", 2, wrappers, **options) as envs:
        assert envs.load_state_dict(pickle.loads((STORED / "settings-1.pickle").read_bytes()))[1]["restored"].all()
        assert_same(play(envs, actions[9:]), expected)


def replay(path):
    return subprocess.run([sys.executable, "-m", "envherd", "replay", path], capture_output=True, text=True, timeout=90)


@pytest.mark.slow
@posix_only
def test_a_recorded_crash_comes_back(tmp_path):
    with envherd.VectorEnv([CartPoleEnv, Fragile], record=tmp_path) as envs:
        envs.reset(seed=0)
        with pytest.raises(envherd.WorkerCrashed, match="envherd replay") as caught:
            play(envs, [[0, 0]] * 4)
    (path,) = tmp_path.iterdir()
    assert str(path) in str(caught.value)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    done = replay(path)
    assert (done.returncode, "SIGSEGV" in done.stdout, "came back" in done.stdout) == (1, True, True), done
    path.write_bytes(path.read_bytes()[:-5])
    done = replay(path)
    assert (done.returncode, "damaged" in done.stdout) == (2, True), done


def test_the_stored_record_of_format_1_opens():
    """It holds a CartPole that is given the action 7 in its third step."""
    done = replay(STORED / "record-1.envherd")
    assert (done.returncode, "came back" in done.stdout, "AssertionError" in done.stdout) == (1, True, True), done


@with_numpy_2
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="holds the bytecode of Python 3.11")
def test_the_stored_record_of_format_2_opens_with_its_programs_settings():
    """It holds an Acrobot in a wrapper of the script's. The step fails because the script cut the torques short."""
    done = replay(STORED / "record-2.envherd")
    assert (done.returncode, "It came back" in done.stdout, "acrobot.py" in done.stdout) == (1, True, True), done


@with_numpy_2
def test_a_collectors_stored_record_of_format_1_opens():
    """Its policy raises a ValueError at the first step."""
    done = replay(STORED / "collector-record-1.envherd")
    assert (done.returncode, "It came back" in done.stdout, "broadcast" in done.stdout) == (1, True, True), done


def needing(licence):
    return Fragile() if licence.read_text() else segfault()


@pytest.mark.slow
@posix_only
def test_a_failure_has_not_come_back_if_the_env_cannot_be_built(tmp_path):
    (licence := tmp_path / "licence").write_text("valid")
    with envherd.VectorEnv([lambda: needing(licence)], record=tmp_path / "records") as envs:
        envs.reset(seed=0)
        with pytest.raises(envherd.WorkerCrashed):
            play(envs, [[0]] * 4)
    for spoil in (licence.unlink, licence.touch):  # the factory then raises, or crashes as the step did
        spoil()
        done = replay(next((tmp_path / "records").iterdir()))
        assert (done.returncode, "cannot be built" in done.stdout, "came back" in done.stdout) == (2, True, False), done


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"failure"', b'"failur"'),
        (b'"format": 1', b'"format": "1"'),
        (b'"path": []', b'"path": [1]'),
        (b'"gymn', b'"'),
    ],
)
def test_a_damaged_header_is_named(old, new, tmp_path):
    (path := tmp_path / "damaged.envherd").write_bytes((STORED / "record-1.envherd").read_bytes().replace(old, new, 1))
    done = replay(path)
    assert (done.returncode, "its header" in " ".join(done.stdout.split()), done.stderr) == (2, True, ""), done


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "name"), [("PPO", "CartPole-v1"), ("SAC", "Hopper-v5")])
def test_sb3_learns_the_same_weights_through_kills(algorithm, name):
    sb3 = pytest.importorskip("stable_baselines3")
    pytest.importorskip("mujoco")
    from envherd.sb3 import VecEnv

    def train(kills):
        envs = VecEnv([functools.partial(gym.make, name)] * 2, num_workers=2, max_restarts=50, recover="replay")
        sizes = {"n_steps": 64, "n_epochs": 1} if algorithm == "PPO" else {"train_freq": 8, "buffer_size": 1000}
        model = getattr(sb3, algorithm)("MlpPolicy", envs, seed=0, device="cpu", batch_size=32, **sizes)

        def strike(*_):
            if model.num_timesteps // 2 in kills:
                kill(envs.stats()[model.num_timesteps // 2 % 2].pid)
            return True

        model.learn(512, callback=strike)
        restarts = sum(row.restarts for row in envs.stats())
        envs.close()
        return restarts, b"".join(each.detach().numpy().tobytes() for each in model.policy.parameters())

    assert train(random.Random(0).sample(range(1, 250), 50)) == (50, train([])[1])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_pettingzoo_envs_replay(mode):
    pytest.importorskip("mpe2")
    from mpe2 import simple_spread_v4 as spread

    from envherd.pettingzoo import ParallelVectorEnv

    results = []
    for kills in ((), {4, 25, 33}):
        options = {"num_workers": 2, "max_restarts": 3, "recover": "replay", "autoreset_mode": mode}
        with ParallelVectorEnv([spread.parallel_env] * 2, **options) as envs:
            envs.reset(seed=0)
            results.append([])
            for step in range(40):
                if step in kills:
                    kill(envs.stats()[step % 2].pid)
                results[-1].append(envs.step({agent: np.array([step % 5, 1]) for agent in envs.possible_agents})[:4])
    assert_same(*results)


@pytest.mark.slow
def test_a_monitor_file_has_each_episode_once_through_replays(tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    from envherd.sb3 import VecEnv

    envs = VecEnv([lambda: monitor.Monitor(CartPoleEnv(), str(tmp_path))], max_restarts=3, recover="replay")
    envs.reset()
    lengths = []
    for step in range(80):
        if step in (15, 33, 60):
            kill(envs.stats()[0].pid)
        lengths += [info["episode"]["l"] for info in envs.step(np.array([0]))[3] if "episode" in info]
    envs.close()
    assert len(lengths) > 5
    assert monitor.load_results(str(tmp_path))["l"].tolist() == lengths


def test_a_successor_waits_until_it_can_start(tmp_path):
    def make():
        note(tmp_path, time.monotonic_ns())
        if 2 <= len(os.listdir(tmp_path)) <= 4:
            raise ConnectionError("no licence")
        return CartPoleEnv()

    with envherd.VectorEnv([make], max_restarts=10, recover="replay") as envs:
        envs.reset(seed=0)
        assert not play(envs, [[0], [1]], {1})[-1][3][0]
    assert np.diff(sorted(map(int, os.listdir(tmp_path))))[-1] > 0.9e9


def test_a_step_before_reset_costs_no_restart():
    with envherd.make_vec("CartPole-v1", 2, max_restarts=3) as envs:
        with pytest.raises(gym.error.ResetNeeded):
            envs.step([0, 0])
        envs.reset(seed=0)
        with pytest.raises(AssertionError, match="invalid"):
            envs.step([0, 7])
        assert not any(row.restarts for row in envs.stats())


def test_kills_at_the_same_step_of_different_episodes_are_no_repeat():
    """A later episode may come to lie where an earlier one lay in memory."""
    restarts = []
    options = {"recover": "replay", "max_restarts": 20, "on_restart": restarts.append}
    with envherd.make_vec("CartPole-v1", 1, **options) as envs:
        for number in range(12):
            for _ in range(2 + number % 3):
                envs.reset(seed=number)
                envs.step([0])
            kill(envs.stats()[0].pid)
            envs.step([0])
    assert [bool(each.recovered) for each in restarts] == [True] * 12
