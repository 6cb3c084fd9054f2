"""Masked PPO learns Connect Four by playing both sides, on envherd.Collector.

    pip install ".[examples]"
    python examples/self_play.py

One network moves for both players, for the game shows each of them the board from its own side. It never meets
another opponent in training. At the end it plays against random moves, from each seat.
"""

import argparse
import copy
import functools
import time

import numpy as np
import torch
from pettingzoo.classic import connect_four_v3
from torch import nn

import envherd
from envherd.pettingzoo import TurnBased

ENVS = 128
STEPS = 32
GROUPS = 2  # the result depends on this, and not on the number of workers
GAMMA = 0.95  # a quick win is worth more than a slow one
LAMBDA = 0.7
CLIP = 0.2
ENTROPY_BONUS = 0.15  # without it the two sides settle on a few games, and learn nothing of any other
LEARNING_RATE = 2e-3
EPOCHS = 2
MINIBATCHES = 8


def make_game():
    return TurnBased(connect_four_v3.env())


# The agent


def surroundings_of_moves(boards):
    """For each column, the 7 x 7 cells around the one where a piece would land. They hold every line through it.

    `boards` is [positions, 6 rows from the top, 7 columns, the mover's pieces and the other's].
    """
    empty = 1 - boards.sum(-1, keepdim=True)
    landing_rows = (empty.sum((1, 3)).long() - 1).clamp(min=0)
    padded = nn.functional.pad(torch.cat([boards, empty], -1), (0, 0, 3, 3, 3, 3))
    windows = padded.unfold(1, 7, 1).unfold(2, 7, 1)  # one for each cell
    return windows[torch.arange(len(boards))[:, None], landing_rows, torch.arange(7)].flatten(2)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        # One small network judges each of the 7 moves, so what it learns about one column holds for all.
        self.body = nn.Sequential(nn.Linear(3 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.actor = nn.Linear(32, 1)
        self.critic = nn.Linear(7 * 32, 1)

    def forward(self, observations):
        """The distribution of the moves, and what each position is worth to the player who is to move."""
        boards = torch.as_tensor(observations["observation"], dtype=torch.float32)
        legal = torch.as_tensor(observations["action_mask"], dtype=torch.bool)
        features = self.body(surroundings_of_moves(boards))
        logits = self.actor(features).squeeze(-1).masked_fill(~legal, -1e9)
        values = self.critic(features.flatten(1)).squeeze(-1)
        return torch.distributions.Categorical(logits=logits, validate_args=False), values


def make_policy(agent, weights):
    """Called in the workers, on their own copies of the agent, for each version of the weights."""
    agent.load_state_dict(weights)

    @torch.no_grad()
    def act(observations):
        distribution, values = agent(observations)
        moves = distribution.sample()
        return moves, {"log_prob": distribution.log_prob(moves), "value": values}

    return act


# The learner


def advantages_of(batch, last_values):
    """Generalised advantage estimates, each from the side of the player who moved."""
    movers = batch.observations["player"]
    rewards = np.take_along_axis(batch.rewards, movers[..., None], axis=-1).squeeze(-1)  # of [steps, envs, players]
    values = batch.extras["value"]
    following = np.concatenate([values[1:], last_values[None]])
    # The next position is the opponent's, whose gain is the mover's loss. After a game's end it is another game's.
    discounts = np.where(batch.terminations | batch.truncations, 0, -GAMMA)
    errors = rewards + discounts * following - values
    advantages = np.zeros_like(values)
    later = 0
    for step in reversed(range(len(errors))):
        later = errors[step] + LAMBDA * discounts[step] * later
        advantages[step] = later
    return advantages


def rows_of(array):
    """From [steps, envs, ...] to a row for each move."""
    return torch.as_tensor(array).flatten(0, 1)


def learn(agent, optimizer, batch):
    with torch.no_grad():
        _, last_values = agent(batch.last_observations)
    advantages = rows_of(advantages_of(batch, last_values.numpy()))
    targets = advantages + rows_of(batch.extras["value"])
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    observations = {key: rows_of(array) for key, array in batch.observations.items()}
    moves = rows_of(batch.actions)
    old_log_probs = rows_of(batch.extras["log_prob"])
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(moves)).chunk(MINIBATCHES):
            # The masks are among the observations, so the ratio compares two distributions over the same moves.
            distribution, values = agent({key: array[rows] for key, array in observations.items()})
            ratio = (distribution.log_prob(moves[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            loss = (values - targets[rows]) ** 2 - gain - ENTROPY_BONUS * distribution.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimizer.step()


# The match


@torch.no_grad()
def wins_against_random(agent, seat, games, seed):
    """How many games the agent wins with its likeliest moves. Seat 0 begins. A draw is no win."""
    rng = np.random.default_rng([seed, seat])
    game = make_game()
    wins = 0
    for _ in range(games):
        observation, _ = game.reset()
        over = False
        while not over:
            if observation["player"] == seat:
                distribution, _ = agent({key: value[None] for key, value in observation.items()})
                move = distribution.mode.item()
            else:
                move = rng.choice(np.flatnonzero(observation["action_mask"]))
            observation, rewards, over, _, _ = game.step(move)
        wins += int(rewards[seat] > 0)
    game.close()
    return wins


# The run


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="(0)")
    parser.add_argument("--updates", type=int, default=60, help=f"batches of {ENVS * STEPS} moves (60)")
    parser.add_argument("--games", type=int, default=200, help="against the random player, from each seat (200)")
    parser.add_argument(
        "--workers", type=int, choices=range(GROUPS + 1), default=GROUPS, help=f"0 runs all in this process ({GROUPS})"
    )
    args = parser.parse_args()
    for name, least in {"seed": 0, "updates": 0, "games": 1}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(args, name)}")
    return args


def main():
    args = parse_arguments()
    began = time.monotonic()
    torch.set_num_threads(1)  # so that the sums do not depend on the machine's cores
    torch.manual_seed(args.seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)

    with envherd.Collector(
        [make_game] * ENVS,
        functools.partial(make_policy, copy.deepcopy(agent)),
        agent.state_dict(),
        steps=STEPS,
        seed=args.seed,
        groups=GROUPS,
        num_workers=args.workers,
    ) as collector:
        for update in range(1, args.updates + 1):
            batch = collector.collect()
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (update - 1) / args.updates)
            learn(agent, optimizer, batch)
            collector.publish(agent.state_dict())
            if update % 10 == 0:
                first_wins = np.mean(batch.episode_returns[:, 0] > 0)  # a return has an entry for each player
                print(
                    f"{update * ENVS * STEPS:9,} moves  games last {batch.episode_lengths.mean():4.1f} moves  "
                    f"the first player wins {first_wins:4.0%}  {time.monotonic() - began:5.1f} s",
                    flush=True,
                )

    for seat, name in enumerate(("first", "second")):
        wins = wins_against_random(agent, seat, args.games, args.seed)
        print(f"Moving {name}, it beat a random player in {wins} of {args.games} games ({wins / args.games:.1%}).")


if __name__ == "__main__":
    main()
