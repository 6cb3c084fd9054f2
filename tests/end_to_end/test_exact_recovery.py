"""A seeded mix of wrappers, calls, settings, kills, memory replacements, saves and loads, beside undisturbed envs.

For as long as an env has been called restored or recovered each time, it must give what its undisturbed twin gives.
"""

import contextlib
import os
import pickle
import random

import numpy as np
import pytest
from lasting_envs import NORMALIZED, Curriculum, Drift, Heavy, Hidden, InnerGenerator, stacked
from marks import linux_only
from support import kill

import envherd

pytestmark = pytest.mark.by_value

SOAK = "ENVHERD_SOAK" in os.environ
COUNT = 4
KEEP = ["total_steps", "bonuses", "progress"]


class Run:
    """With `keeping`, all that the envs need is kept, so each must come through everything."""

    def __init__(self, seed, stack, keeping):
        self.rng = rng = random.Random(seed)
        wrappers = [Heavy, Curriculum, Hidden, *rng.sample(NORMALIZED, rng.randrange(4))]
        rng.shuffle(wrappers)
        self.make = stacked(*wrappers, env=rng.choice([Drift, InnerGenerator]))
        self.mode = rng.choice(["NextStep", "SameStep", "Disabled"])
        self.keeping = keeping
        self.keep = KEEP if keeping else ["progress", "bonuses" if seed % 8 == 3 else "total_steps"]
        self.stack = stack
        self.claimed = np.ones(COUNT, bool)
        self.disturbances = 0
        self.plain = stack.enter_context(
            envherd.VectorEnv([self.make] * COUNT, autoreset_mode=self.mode, num_workers=0)
        )
        self.envs = self.open()
        self.both(lambda envs: envs.reset(seed=seed))

    def open(self):
        envs = envherd.VectorEnv(
            [self.make] * COUNT,
            autoreset_mode=self.mode,
            num_workers=self.rng.choice([1, 2]),
            recover="replay",
            keep=self.keep,
            max_restarts=1000,
            max_worker_memory=220_000_000,
            on_restart=self.on_restart,
        )
        return self.stack.enter_context(envs)

    def on_restart(self, restart):
        self.disturbances += 1
        # An env that is replaced between two episodes is called recovered only if it has no attributes of its own.
        if restart.error is not None or not self.keeping:
            self.claimed[sorted(set(restart.envs) - set(restart.recovered))] = False

    def both(self, act):
        return act(self.envs), act(self.plain)

    def step(self, between=lambda envs: None):
        actions = np.array([self.rng.randrange(3) for _ in range(COUNT)])
        first_ready = self.rng.random() < 0.3
        results = []
        for envs in self.envs, self.plain:
            if first_ready:
                envs.send(actions)
                between(envs)
                results.append(envs.recv(COUNT)[:4])
            else:
                results.append(envs.step(actions)[:4])
                between(envs)
            if self.mode == "Disabled" and (ended := results[-1][2] | results[-1][3]).any():
                envs.reset(options={"reset_mask": ended})
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_array_equal(ours[self.claimed], theirs[self.claimed])

    def change(self):
        value = self.rng.random()
        env = self.rng.randrange(COUNT)
        self.step(
            self.rng.choice(
                [
                    lambda envs: envs.call("advice"),
                    lambda envs: envs.call_each("add_bonus", [value], env_ids=[env]),
                    lambda envs: envs.set_attr("total_steps", int(50 * value)),
                    lambda envs: envs.configure_each("set_pull", [value], env_ids=[env]),
                    lambda envs: envs.set_reset_options({"task": value} if value < 0.8 else None),
                ]
            )
        )

    def kill(self):
        if pids := [row.pid for row in self.envs.stats() if row.pid and row.state != "starting"]:
            kill(self.rng.choice(pids))
            self.step()

    def swell(self):
        self.envs.call("swell")

    def resume(self):
        state = pickle.loads(pickle.dumps(self.envs.state_dict()))
        if self.rng.random() < 0.5:
            self.envs.close()
            self.envs = self.open()
        else:  # these go on a little, and then back
            claimed = self.claimed.copy()
            self.envs.set_attr("pull", 7.0)
            self.envs.reset(seed=1)
            self.claimed = claimed
        self.claimed &= self.envs.load_state_dict(state)[1]["restored"]
        self.disturbances += 1


@linux_only
@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(60 if SOAK else 4))
def test_an_env_that_is_called_restored_or_recovered_goes_on_as_an_undisturbed_one(seed):
    with contextlib.ExitStack() as stack:
        run = Run(seed, stack, keeping=seed % 4 != 3)
        moves = {run.step: 60, run.change: 25, run.kill: 6, run.swell: 1, run.resume: 4}
        while run.disturbances < (25 if SOAK else 8):
            run.rng.choices(list(moves), list(moves.values()))[0]()
        for _ in range(30):
            run.step()
        assert run.claimed.all() or not run.keeping
        assert "total_steps" in run.keep or not run.claimed.all()
