"""Evaluate Meta-World's scripted policies on its ten MT10 tasks.

    pip install ".[video]" metaworld "mujoco==3.3.*"
    python examples/evaluate_suite.py --out runs/mt10

Stop it whenever you like: the same command plays only the episodes that are missing. To film on a machine without a
display, set MUJOCO_GL=egl. For a policy of your own, replace `act` and `policy_id`.
"""

import argparse
import functools
import warnings

import gymnasium as gym
import metaworld
import numpy as np
from metaworld.env_dict import MT10_V3
from metaworld.policies import ENV_POLICY_MAP

import envherd

# The scripted policies overshoot on purpose, and leave it to the env to clip their actions.
warnings.filterwarnings("ignore", message=r"Constant\(s\) may be too high")
POLICIES = {name: ENV_POLICY_MAP[name]() for name in MT10_V3}


class GoalFromSeed(gym.Wrapper):
    """Meta-World's `reset` ignores its seed. Here the seed picks one of the benchmark's 50 goals."""

    def __init__(self, env, goals):
        super().__init__(env)
        self.goals = goals
        env.set_task(goals[0])
        # The space that the env was built with hides the goal, which MT10 shows.
        self.observation_space = env.sawyer_observation_space

    def reset(self, *, seed=None, options=None):
        self.env.set_task(self.goals[seed % len(self.goals)])
        return self.env.reset(seed=seed, options=options)


class EndOnSuccess(gym.Wrapper):
    """Meta-World goes on for 500 steps, whatever happens."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or bool(info["success"]), truncated, info


def make_env(name, goals, render_mode=None):
    env = MT10_V3[name](render_mode=render_mode, camera_name="corner")
    return EndOnSuccess(GoalFromSeed(env, goals))


def make_tasks(render_mode=None):
    """A factory for each task. The goals take seconds to draw, so that is done once, here."""
    goals = metaworld.MT10(seed=0).train_tasks
    return {
        name: functools.partial(make_env, name, [goal for goal in goals if goal.env_name == name], render_mode)
        for name in MT10_V3
    }


def act(observations, episodes):
    policy = POLICIES[episodes.task]
    return np.stack([policy.get_action(observation) for observation in observations])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=50, help="for each task; 50 plays each goal once")
    parser.add_argument("--num-envs", type=int, help="by default one for each core")
    parser.add_argument("--videos", type=int, default=0, help="how many episodes of each task to film; needs --out")
    parser.add_argument("--out", help="a folder that gets each episode as it ends")
    arguments = parser.parse_args()
    report = envherd.evaluate_policy(
        act,
        make_tasks("rgb_array" if arguments.videos else None),
        episodes=arguments.episodes,
        num_envs=arguments.num_envs,
        success="success",
        videos=arguments.videos,
        out=arguments.out,
        policy_id="scripted",
        max_restarts=3,
    )
    print(report)


if __name__ == "__main__":
    main()
