import functools
import random
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from envs import Random, Scripted, scripted, zeros
from gymnasium import spaces
from support import assert_same, kill, segfault

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import envherd
from envherd.sb3 import VecEnv

pytestmark = pytest.mark.by_value

BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (8, 8, 3), np.uint8)
SPACES = [BOX, IMAGE, spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]


@pytest.mark.parametrize("seed", range(10))
def test_results_equal_dummy_vec_envs(seed):
    rng = random.Random(seed)
    parts = rng.sample(SPACES, 2)
    observation_space = [*SPACES, spaces.Dict(a=parts[0], b=parts[1]), spaces.Tuple(parts)][seed % 7]
    action_space, count = rng.choice(SPACES), rng.randint(1, 6)
    env_fns = [functools.partial(Random, observation_space, action_space, [True, "regular", False][seed % 3])] * count
    theirs = DummyVecEnv(env_fns)
    action_space.seed(seed)
    results = []
    with VecEnv(env_fns, num_workers=rng.choice(["auto", *range(1, count + 1)])) as ours:
        for envs in (ours, theirs):
            envs.seed(seed)
            envs.set_options([{"o": 1} if env % 2 else {} for env in range(count)])
        for step in range(50):
            actions = np.array([action_space.sample() for _ in range(count)])
            act = (lambda envs: envs.reset()) if step % 20 == 0 else (lambda envs, a=actions: envs.step(a))
            results.append([(act(envs), list(envs.reset_infos)) for envs in (ours, theirs)])
    for number, (one, other) in enumerate(results):
        assert_same(one, other, f"result {number}")


@pytest.mark.slow
def test_attributes_methods_and_images():
    class Local(gym.Wrapper):
        pass

    env_fns = scripted(3)
    with VecEnv([lambda: Local(env_fns[0]()), *env_fns[1:]], start_method="spawn", num_workers=2) as envs:
        assert envs.env_is_wrapped(Local) == [True, False, False]
        assert envs.get_attr("index", [-1, 0, 0]) == [2, 0, 0]
        assert envs.env_method("run", lambda: 4, indices=np.int64(1)) == [4]
        assert callable(envs.get_attr("pid", 1)[0])
        assert envs.has_attr("level")
        assert not envs.has_attr("levle")
        with pytest.warns(RuntimeWarning, match="outermost wrapper"):
            envs.set_attr("level", [5], indices=0)
        assert envs.get_attr("level") == [[5], 0, 0]
        assert envs.get_attr("unwrapped", 0)[0].level == 0
        assert envs.metadata["render_fps"] == 7
        assert [image[0, 0, 0] for image in envs.get_images()] == [0, 1, 2]
        assert envs.render().shape == (4, 4, 3)
        with pytest.raises(IndexError, match="from -3 to 2"):
            envs.get_attr("index", 3)


def test_a_restart_is_a_truncation():
    with VecEnv(scripted(2, {1: {2: segfault}}), max_restarts=1, recover="truncate") as envs:
        envs.reset()
        envs.set_attr("level", 3)
        envs.step(zeros(envs))
        observations, rewards, dones, infos = envs.step(zeros(envs))
        assert envs.get_attr("level") == [3, 3]
    assert (observations.tolist(), rewards.tolist(), dones.tolist()) == ([[0, 0, 2], [1, 0, 0]], [1, 0], [False, True])
    assert infos[1].pop("terminal_observation").tolist() == [1, 0, 1]
    assert infos == [{"TimeLimit.truncated": False}, {"TimeLimit.truncated": True, "worker_restarted": True}]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_ppo_solves_cartpole():
    import torch

    torch.set_num_threads(1)
    with make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=VecEnv) as envs:
        assert envs.env_is_wrapped(Monitor) == [True] * 8
        settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        model = PPO("MlpPolicy", envs, learning_rate=1e-3, seed=0, **settings)
        for _ in range(10):
            model.learn(10_000)
            if (score := evaluate_policy(model, envs, 16)[0]) >= 475:
                break
    assert score >= 475


def test_make_vec_env_costs_the_workers_no_import_of_torch(tmp_path):
    def imported():
        return {"torch", "stable_baselines3"} & set(sys.modules)

    def import_sb3():
        import stable_baselines3.common.env_util

        return stable_baselines3.common.monitor.Monitor is stable_baselines3.common.env_util.Monitor is Monitor

    settings = {"env_kwargs": {"length": 2}, "monitor_dir": tmp_path, "vec_env_cls": VecEnv}
    with make_vec_env(Scripted, 2, **settings) as envs:
        envs.reset()
        envs.step(zeros(envs))
        assert [info["episode"]["r"] for info in envs.step(zeros(envs))[3]] == [2, 2]
        assert envs.env_is_wrapped(Monitor) == [True, True]
        assert envs.env_method("run", lambda: Monitor) == [Monitor, Monitor]
        assert envs.env_method("run", imported) == [set(), set()]
        # Imported after all, the package has the same class as the envs are already wrapped in.
        assert envs.env_method("run", import_sb3, indices=0) == [True]
        assert envs.env_is_wrapped(Monitor) == [True, True]
    assert (tmp_path / "1.monitor.csv").read_text().splitlines()[2].startswith("2.0,2,")


class Masked(Scripted):
    def action_masks(self):
        self.asked = getattr(self, "asked", 0) + 1
        return np.arange(3) != (self.time + self.level) % 3


def test_action_masks_come_with_the_step_and_are_never_stale():
    env_fns = [functools.partial(Masked, length=length) for length in (2, 5)]
    with VecEnv(env_fns, num_workers=1) as ours:
        theirs, requests = DummyVecEnv(env_fns), ours._group.requests
        ours.reset(), theirs.reset()
        for step in range(12):
            if step == 6:
                ours.set_attr("level", 1), theirs.set_attr("level", 1)
            before = requests.new_id()
            assert_same(ours.env_method("action_masks"), theirs.env_method("action_masks"))
            assert (requests.new_id() == before + 1) == (step not in (0, 6))
            ours.step(np.zeros(2, int)), theirs.step(np.zeros(2, int))
        for _ in range(5):  # nobody asks, so the workers stop computing them
            ours.step(np.zeros(2, int))
        assert ours.get_attr("asked") == [14, 14]


def test_a_set_attr_that_hides_an_inner_attribute_warns_once_with_a_call_that_works():
    def make():
        return Monitor(gym.make("CartPole-v1"))

    with VecEnv([make] * 2, num_workers=1, max_restarts=1) as envs, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("fresh", "fresh", "total_steps"):  # none of them is an inner layer's
            envs.set_attr(name, 1)
        for env in range(2):
            envs.set_attr("length", 2.0, indices=env)
        (warning,) = caught
        assert "configure('set_wrapper_attr', 'length', value)" in str(warning.message)
        assert warning.filename == __file__
        envs.configure("set_wrapper_attr", "gravity", 1.0)
        envs.configure("set_wrapper_attr", "force_mag", 2.0)
        envs.configure("set_wrapper_attr", "gravity", 3.0)
        kill(envs.stats()[0].pid)
        envs.reset()
        assert [(env.length, env.gravity, env.force_mag) for env in envs.get_attr("unwrapped")] == [(0.5, 3, 2)] * 2


@pytest.mark.slow
def test_by_default_an_off_policy_learner_stores_nothing_of_a_restart():
    def stored(kill_at):
        with VecEnv([lambda: gym.make("CartPole-v1")] * 2, num_workers=1, max_restarts=1) as envs:

            def after_step(*_):
                if model.num_timesteps == kill_at:
                    kill(envs.stats()[0].pid)
                return True

            model = DQN("MlpPolicy", envs, buffer_size=100, seed=0)
            model.learn(60, callback=after_step)
            assert envs.stats()[0].restarts == bool(kill_at)
        buffer = model.replay_buffer
        return buffer.observations, buffer.next_observations, buffer.rewards, buffer.dones

    assert_same(stored(kill_at=10), stored(kill_at=None))


def test_a_crash_that_the_default_replay_runs_into_again_costs_one_restart():
    with VecEnv(scripted(1, on={2: segfault}, always=True), max_restarts=1) as envs:
        envs.reset()
        envs.step(zeros(envs))
        assert envs.step(zeros(envs))[3][0]["worker_restarted"]
        with pytest.raises(envherd.WorkerCrashed, match="used up max_restarts=1"):
            for _ in range(2):
                envs.step(zeros(envs))
