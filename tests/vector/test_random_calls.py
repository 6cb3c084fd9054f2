"""Random sequences of a vector env's public calls, valid and not, with SyncVectorEnv as the model."""

import copy
import functools
import random

import numpy as np
import pytest
from envs import Random
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import assert_same

import envherd

pytestmark = pytest.mark.by_value

COUNT = 4
ENV_FNS = [functools.partial(Random, spaces.Box(-1, 1, (2,)), spaces.Discrete(3), "regular")] * COUNT
MISTAKES = [
    (ValueError, lambda envs: envs.step(np.zeros(COUNT + 1, int))),
    (TypeError, lambda envs: envs.step(1)),
    (AttributeError, lambda envs: envs.get_attr("no_such_thing")),
    (ValueError, lambda envs: envs.call("step", 0)),
    (ValueError, lambda envs: envs.set_attr("level", [1])),
    (ValueError, lambda envs: envs.reset(seed=[1])),
    (ValueError, lambda envs: envs.reset(options={"reset_mask": np.zeros(COUNT, bool)})),
    (ValueError, lambda envs: envs.send([0], [COUNT])),
    (NoAsyncCallError, lambda envs: envs.step_wait()),
    (NoAsyncCallError, lambda envs: envs.recv()),
]


def step_in_some_way(envs, actions, rng):
    way = rng.randrange(4)
    if way < 2:
        return envs.step(actions if way else list(actions))
    if way == 2:
        envs.step_async(actions)
        with pytest.raises(AlreadyPendingCallError):
            rng.choice([envs.reset, envs.render, lambda: envs.step(actions)])()
        return envs.step_wait()
    order = rng.sample(range(COUNT), COUNT)
    for part in order[:1], order[1:]:
        envs.send(actions[part], part)
    with pytest.raises(ValueError, match="already sent"):
        envs.send([0], order[:1])
    return envs.recv(min_envs=COUNT)[:5]


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_any_sequence_of_calls_gives_the_models_results(mode, workers):
    rng = random.Random(f"{mode}{workers}")
    model = SyncVectorEnv(ENV_FNS, autoreset_mode=mode)
    with envherd.VectorEnv(ENV_FNS, autoreset_mode=mode, num_workers=workers) as envs:
        ended = np.zeros(COUNT, bool)
        assert_same(envs.reset(seed=0), model.reset(seed=0))
        for _ in range(600):
            choice = rng.random()
            if choice < 0.1 or (mode is AutoresetMode.DISABLED and ended.any()):
                mask = ended | (np.arange(COUNT) == rng.randrange(COUNT))
                arguments = {
                    "seed": rng.choice([None, rng.randrange(99)]),
                    "options": rng.choice([None, {"reset_mask": mask}]),
                }
                assert_same(envs.reset(**arguments), model.reset(**copy.deepcopy(arguments)))
                ended[:] = False
            elif choice < 0.2:
                levels = [rng.random() for _ in range(COUNT)]
                envs.set_attr("level", levels), model.set_attr("level", levels)
                assert envs.get_attr("level") == model.get_attr("level")
            elif choice < 0.4:
                kind, mistake = rng.choice(MISTAKES)
                with pytest.raises(kind):
                    mistake(envs)
            else:
                actions = np.array([rng.randrange(3) for _ in range(COUNT)])
                expected = model.step(actions)
                assert_same(step_in_some_way(envs, actions, rng), expected)
                ended = expected[2] | expected[3]
