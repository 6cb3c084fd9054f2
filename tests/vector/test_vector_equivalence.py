"""Seeded property tests: results equal SyncVectorEnv's."""

import functools
import random

import gymnasium as gym
import numpy as np
import pytest
from envs import Random, Words
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from support import assert_same

import envherd

LEAVES = [
    spaces.Box(-1, 1, (3,), np.float32),
    spaces.Box(0, 255, (40, 40, 3), np.uint8),
    spaces.Box(-1, 1, (), np.float64),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(4),
    spaces.Text(6),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.Sequence(spaces.Discrete(4)),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    Words(),
]


def random_space(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(LEAVES)
    children = [random_space(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return spaces.Tuple(children) if rng.random() < 0.5 else spaces.Dict({f"k{i}": s for i, s in enumerate(children)})


@pytest.mark.parametrize("seed", range(36))
def test_results_equal_sync_vector_envs(seed):
    rng = random.Random(seed)
    observation_space = LEAVES[seed] if seed < len(LEAVES) else random_space(rng)
    action_space = LEAVES[-1 - seed] if seed < len(LEAVES) else random_space(rng, seed % 2)
    count, mode = rng.randint(1, 7), list(AutoresetMode)[seed % 3]
    infos = rng.choice([True, True, "regular", False])
    env_fns = [functools.partial(Random, observation_space, action_space, infos)] * count
    theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
    arguments = {"num_workers": rng.choice(["auto", *range(1, count + 2)]), "shared_memory": rng.random() < 0.75}
    with envherd.VectorEnv(env_fns, autoreset_mode=mode.value, **arguments) as ours:
        for name in ("observation_space", "action_space", "single_observation_space", "metadata", "num_envs"):
            assert getattr(ours, name) == getattr(theirs, name)
        kept = [(ours.reset(seed=seed, options={"o": 1}), theirs.reset(seed=seed, options={"o": 1}))]
        theirs.action_space.seed(seed)
        for _ in range(40):
            actions = theirs.action_space.sample()
            kept.append((ours.step(actions), theirs.step(actions)))
            ended = kept[-1][1][2] | kept[-1][1][3]
            mask = np.array([rng.random() < 0.05 for _ in range(count)]) | (ended & (mode is AutoresetMode.DISABLED))
            if mask.any():
                seeds = [rng.choice([None, rng.randrange(99)]) for _ in range(count)]
                kept.append(tuple(envs.reset(seed=seeds, options={"reset_mask": mask}) for envs in (ours, theirs)))
        assert ours.np_random_seed == theirs.np_random_seed
    # Compared last, which shows that no later step, nor closing, touches a result.
    for number, (one, other) in enumerate(kept):
        assert_same(one, other, f"result {number}")


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("num_workers", [2, 5])
def test_first_ready_gives_each_env_its_lockstep_trajectory(mode, num_workers):
    space = spaces.Dict({"box": LEAVES[0], "text": spaces.Text(4)})
    env_fns = [functools.partial(Random, space, spaces.Discrete(3), "regular")] * 5
    theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
    theirs.reset(seed=1)
    expected = [theirs.step(np.full(5, step % 3)) for step in range(30)]
    rng, steps, idle = random.Random(0), np.zeros(5, int), list(range(5))
    with envherd.VectorEnv(env_fns, autoreset_mode=mode, num_workers=num_workers) as ours:
        ours.reset(seed=1)
        while steps.min() < 30:
            chosen = rng.sample(idle, rng.randint(min(1, len(idle)), len(idle)))
            ours.send(steps[chosen] % 3, chosen)
            observations, rewards, terminations, truncations, infos, ids = ours.recv()
            for row, env in enumerate(ids):
                want = expected[steps[env]]
                assert_same(observations["box"][row], want[0]["box"][env])
                assert observations["text"][row] == want[0]["text"][env]
                assert (rewards[row], terminations[row], truncations[row]) == tuple(part[env] for part in want[1:4])
                assert_same(infos["array"][row], want[4]["array"][env])
                if "final_obs" in want[4] and want[4]["_final_obs"][env]:
                    assert_same(infos["final_obs"][row], want[4]["final_obs"][env])
                    assert infos["final_info"]["int"][row] == want[4]["final_info"]["int"][env]
            steps[ids] += 1
            idle = [env for env in {*idle} - {*chosen} | {*ids.tolist()} if steps[env] < 30]


@pytest.mark.skipif(
    gym.__version__.startswith(("1.1.", "1.2.", "1.3.")), reason="there DictInfoToList fails on episode statistics"
)
def test_gymnasiums_vector_wrappers_work_on_ours():
    def wrap(envs):
        envs = wrappers.RecordEpisodeStatistics(wrappers.RescaleAction(envs, -1.0, 1.0))
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(envs)))
        return wrappers.DictInfoToList(wrappers.FlattenObservation(wrappers.ClipReward(envs, -5, 5)))

    env_fns = [lambda: gym.make("Pendulum-v1", max_episode_steps=9)] * 3
    ours, theirs = wrap(envherd.VectorEnv(env_fns)), wrap(SyncVectorEnv(env_fns))
    assert_same(ours.reset(seed=3), theirs.reset(seed=3))
    episodes = 0
    for actions in np.random.default_rng(0).normal(size=(25, 3, 1)).astype(np.float32):
        one, other = ours.step(actions), theirs.step(actions)
        for info in (*one[4], *other[4]):
            episodes += info.get("episode", {}).pop("t", None) is not None
        assert_same(one, other)
    ours.close()
    assert episodes == 12
