"""MAPPO teaches two teams to play tag, on envherd.Collector.

    pip install ".[examples]"
    python examples/mappo.py

In mpe2's simple_tag, three chasers earn 10 whenever one of them touches the runner, who is faster and loses as much.
Each team has one actor, which sees what a single agent sees, and one critic, which sees the state of the whole game.
At the end, the chasers and random ones each play the same episodes against the trained runner.
"""

import argparse
import copy
import functools
import time

import numpy as np
import torch
from mpe2 import simple_tag_v4
from torch import nn

import envherd
from envherd.pettingzoo import Simultaneous

ENVS = 64
STEPS = 25
GROUPS = 2  # the result depends on this, and not on the number of workers
GAMMA = 0.9
LAMBDA = 0.9
CLIP = 0.2
ENTROPY_BONUS = 0.01
LEARNING_RATE = 3e-3
EPOCHS = 4
MINIBATCHES = 2
CATCH = 10  # the reward for one touch
DISTANCE_COST = 0.3
WAY_TO_RUNNER = slice(-4, -2)  # in what a chaser sees
TEAMS = {"chasers": ["adversary_0", "adversary_1", "adversary_2"], "runner": ["agent_0"]}


def make_env():
    return Simultaneous(simple_tag_v4.parallel_env(), state=True)


# The teams


def network(inputs, outputs):
    layers = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
    layers[-1].weight.data *= 0.1
    return layers


class Team(nn.Module):
    def __init__(self, env, agents):
        super().__init__()
        self.agents = agents
        self.places = [env.possible_agents.index(agent) for agent in agents]  # in a reward
        self.actor = network(env.observation_space["observation"][agents[0]].shape[0], env.action_space[agents[0]].n)
        self.critic = network(env.observation_space["state"].shape[0], 1)

    def gather(self, by_agent):
        """From `{agent: [rows, ...]}` to `[rows, the team's agents, ...]`."""
        return torch.stack([torch.as_tensor(by_agent[agent]) for agent in self.agents], 1)

    def distribution(self, seen):
        return torch.distributions.Categorical(logits=self.actor(seen), validate_args=False)

    def value(self, states):
        return self.critic(torch.as_tensor(states)).squeeze(-1)


def make_policy(teams, weights):
    """Called in the workers, on their own copies of the teams, for each version of the weights."""
    teams.load_state_dict(weights)

    @torch.no_grad()
    def act(observations):
        actions, log_probs = {}, {}
        for name, team in teams.items():
            distribution = team.distribution(team.gather(observations["observation"]))
            moves = distribution.sample()
            actions.update(zip(team.agents, moves.T, strict=True))
            log_probs[name] = distribution.log_prob(moves)
        return actions, log_probs

    return act


# The learner


def rewards_of(team, batch):
    """`[steps, envs]`, in catches. Those are rare at first, so chasers also pay for their distance to the runner."""
    rewards = batch.rewards[..., team.places].mean(-1) / CATCH  # of [steps, envs, agents]
    if team.agents == TEAMS["chasers"]:
        ways = [batch.observations["observation"][agent][..., WAY_TO_RUNNER] for agent in team.agents]
        rewards -= DISTANCE_COST * np.linalg.norm(ways, axis=-1).mean(0)
    return rewards


@torch.no_grad()
def advantages_and_targets(team, batch):
    """Generalised advantage estimates for the whole team, whose agents share their reward."""
    rewards = rewards_of(team, batch)
    values = team.value(batch.observations["state"]).numpy()
    ends = batch.terminations | batch.truncations
    following = np.concatenate([values[1:], team.value(batch.last_observations["state"])[None]])
    following[ends] = team.value(batch.final_observations["state"])  # the next row has the next episode's state
    following[batch.terminations] = 0
    errors = rewards + GAMMA * following - values
    advantages = np.zeros_like(values)
    later = 0
    for step in reversed(range(len(errors))):
        later = errors[step] + GAMMA * LAMBDA * ~ends[step] * later
        advantages[step] = later
    return advantages, advantages + values


def rows_of(array):
    """From [steps, envs, ...] to a row for each step of each env."""
    return torch.as_tensor(array).flatten(0, 1)


def learn(team, optimizer, batch, old_log_probs):
    """Nobody leaves a game of tag. Where agents do, weigh each one's gain by `observations["agent_mask"]`."""
    advantages, targets = map(rows_of, advantages_and_targets(team, batch))
    advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-8))[:, None]
    seen = team.gather({agent: rows_of(array) for agent, array in batch.observations["observation"].items()})
    moves = team.gather({agent: rows_of(array) for agent, array in batch.actions.items()})
    states = rows_of(batch.observations["state"])
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(moves)).chunk(MINIBATCHES):
            distribution = team.distribution(seen[rows])
            ratio = (distribution.log_prob(moves[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            error = team.value(states[rows]) - targets[rows]
            loss = error.square().mean() - (gain + ENTROPY_BONUS * distribution.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(team.parameters(), 0.5, foreach=True)
            optimizer.step()


# The match


def catches(teams, random_chasers, episodes):
    """The number in each episode. Every trained agent takes its likeliest action."""

    @torch.no_grad()
    def act(observations, playing):
        actions = {}
        for name, team in teams.items():
            moves = team.distribution(team.gather(observations["observation"])).mode
            if random_chasers and name == "chasers":  # by seed and step, so that no timing changes what is drawn
                pairs = zip(playing.seeds, playing.steps, strict=True)
                moves = np.array([np.random.default_rng(pair).integers(5, size=len(team.agents)) for pair in pairs])
            actions.update(zip(team.agents, moves.T, strict=True))
        return actions

    report = envherd.evaluate_policy(act, {"tag": make_env}, episodes, seed=1_000_000, success=None)
    return report.tasks["tag"].returns[:, teams["chasers"].places[0]] / CATCH  # of [episodes, agents]


# The run


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="(0)")
    parser.add_argument("--updates", type=int, default=40, help=f"batches of {ENVS * STEPS} steps (40)")
    parser.add_argument("--episodes", type=int, default=100, help="of each final match (100)")
    parser.add_argument(
        "--workers", type=int, choices=range(GROUPS + 1), default=GROUPS, help=f"0 collects in this process ({GROUPS})"
    )
    args = parser.parse_args()
    for name, least in {"seed": 0, "updates": 0, "episodes": 2}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(args, name)}")
    return args


def main():
    args = parse_arguments()
    began = time.monotonic()
    torch.set_num_threads(1)  # so that the sums do not depend on the machine's cores
    torch.manual_seed(args.seed)
    with make_env() as env:
        teams = nn.ModuleDict({name: Team(env, agents) for name, agents in TEAMS.items()})
    optimizers = {name: torch.optim.Adam(team.parameters(), LEARNING_RATE, eps=1e-5) for name, team in teams.items()}

    with envherd.Collector(
        [make_env] * ENVS,
        functools.partial(make_policy, copy.deepcopy(teams)),
        teams.state_dict(),
        steps=STEPS,
        seed=args.seed * ENVS,
        groups=GROUPS,
        num_workers=args.workers,
    ) as collector:
        for update in range(1, args.updates + 1):
            batch = collector.collect()
            for name, team in teams.items():
                learn(team, optimizers[name], batch, rows_of(batch.extras[name]))
            collector.publish(teams.state_dict())
            if update % 10 == 0:
                chasers, runner = (batch.episode_returns[:, team.places].mean() for team in teams.values())
                print(
                    f"{update * ENVS * STEPS:9,} steps  the chasers earn {chasers:5.1f}  the runner {runner:6.1f}  "
                    f"{time.monotonic() - began:5.1f} s",
                    flush=True,
                )

    for name, random_chasers in {"Trained": False, "Random": True}.items():
        counts = catches(teams, random_chasers, args.episodes)
        error = counts.std(ddof=1) / len(counts) ** 0.5
        print(f"{name} chasers catch the runner {counts.mean():.2f} times an episode (standard error {error:.2f}).")


if __name__ == "__main__":
    main()
