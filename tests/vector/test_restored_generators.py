"""What a load or a restart puts back of generators, beyond their next numbers."""

import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
from support import kill

import envherd


class Spawning(gym.Env):
    """Each episode draws from a child of its own, which is gone by the next."""

    observation_space = gym.spaces.Box(0, 1, (), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind):
        self.parent = None if kind == "np_random" else getattr(np.random, kind)()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return np.array(0.0), {}

    def step(self, action):
        (child,) = (self.parent or self.np_random).spawn(1)
        self.left -= 1
        return np.array(0.0), np.random.default_rng(child).random(), not self.left, False, {}


def rewards(envs):
    return [envs.step([0])[1][0] for _ in range(9)]


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy 1.25 added it")
@pytest.mark.parametrize("kind", ["np_random", "default_rng", "PCG64", "SeedSequence"])
def test_the_children_of_numpys_generators_go_on(kind):
    env_fns = [functools.partial(Spawning, kind)]
    with envherd.VectorEnv(env_fns, num_workers=0, recover="replay") as envs:
        envs.reset(seed=0)
        rewards(envs)
        state = envs.state_dict()
        expected = rewards(envs) + rewards(envs)
    with envherd.VectorEnv(env_fns, recover="replay", max_restarts=1) as envs:
        assert envs.load_state_dict(state)[1]["restored"].all()
        first = rewards(envs)
        kill(envs.stats()[0].pid)
        assert first + rewards(envs) == expected


@pytest.mark.slow
def test_torch_goes_on_in_a_process_that_has_yet_to_import_it(run):
    pytest.importorskip("torch")
    run(f"""
        import sys
        sys.path[:] = {sys.path!r}
        import gymnasium as gym
        import numpy as np
        import envherd

        def noise():
            return __import__("torch").rand(()).item()

        class Noisy(gym.Wrapper):
            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, noise(), *rest

        def policy_fn(weights):
            return lambda seen: (np.zeros(len(seen), int), {{"noise": np.full(len(seen), noise())}})

        def opened(**options):
            env_fns = [lambda: Noisy(gym.make("CartPole-v1", max_episode_steps=3))] * 2
            return envherd.Collector(env_fns, policy_fn, steps=3, groups=2, recover="replay", **options)

        def following(collector):
            batch = collector.collect()
            return batch.rewards.tolist(), batch.extras["noise"].tolist()

        with opened(num_workers=1) as collector:
            collector.collect()
            state = collector.state_dict()
            expected = following(collector)
        assert "torch" not in sys.modules
        with opened(num_workers=0) as collector:
            assert collector.load_state_dict(state).all()
            state = collector.state_dict()  # what waits for the import is saved too
            assert collector.load_state_dict(state).all() and "torch" not in sys.modules
            assert following(collector) == expected
    """)
