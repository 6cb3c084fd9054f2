"""PPO on envherd.Collector, for any Gymnasium env with Discrete or Box actions.

    pip install ".[examples]"
    python examples/ppo.py CartPole-v1
    python examples/ppo.py CartPole-v1 --loop       # the same learner on a plain SyncVectorEnv loop
    python examples/ppo.py CartPole-v1 --first_ready --lag 1    # one policy in this process, as for a GPU

    pip install "gymnasium[mujoco]"
    python examples/ppo.py HalfCheetah-v5 --total_steps 1000000

The folder given by --out gets a checkpoint and a learning curve. On SIGTERM the run saves and stops, and --resume
carries on to the very weights of an unbroken run. (Not with --loop, whose envs cannot be saved and so begin anew.
With --first_ready no step is lost, but timing decides which action gets which random number, so no two runs are equal.)

If an episode's last info has "is_success" or "success", the success rate is logged beside the return.
"""

import argparse
import contextlib
import copy
import functools
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import envherd

GAMMA, LAMBDA, CLIP, EPOCHS, MINIBATCHES = 0.99, 0.95, 0.2, 6, 8
CHECKPOINT_FORMAT, SECONDS_BETWEEN_CHECKPOINTS = 1, 60
# A run can be resumed only with the values of these that it began with.
FIXED = ("env", "seed", "total_steps", "envs", "steps", "groups", "lag", "learning_rate", "loop", "first_ready")
SUCCESS_KEYS = ("is_success", "success")


def make_env(name):
    env = gym.make(name)
    if not isinstance(env.observation_space, spaces.Box) or len(env.observation_space.shape) != 1:
        env = gym.wrappers.FlattenObservation(env)
    return gym.wrappers.ClipAction(env) if isinstance(env.action_space, spaces.Box) else env


# The agent


class Moments(nn.Module):
    """A running mean and variance. They are buffers, so they go to the workers with the weights."""

    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))

    def update(self, rows):
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.variance += share * (rows.var(0, correction=0) - self.variance + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, rows):
        rows = torch.as_tensor(rows, dtype=torch.float32)
        return ((rows - self.mean) / (self.variance + 1e-8).sqrt()).clamp(-10, 10)


def network(inputs, outputs, last_gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs, outputs = int(spaces.flatdim(observation_space)), int(spaces.flatdim(action_space))
        self.normalize, self.returns = Moments(inputs), Moments()
        self.actor, self.critic = network(inputs, outputs, 0.01), network(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if isinstance(action_space, spaces.Box) else None

    def distribution(self, inputs):
        if self.log_std is None:
            return torch.distributions.Categorical(logits=self.actor(inputs), validate_args=False)
        normal = torch.distributions.Normal(self.actor(inputs), self.log_std.exp(), validate_args=False)
        return torch.distributions.Independent(normal, 1, validate_args=False)

    def value(self, observations):
        return self.critic(self.normalize(observations)).squeeze(-1)


def make_policy(agent, weights):
    """Called for each version of the weights, with a copy of the agent that the learner does not touch."""
    agent.load_state_dict(weights)

    @torch.no_grad()
    def act(observations):
        distribution = agent.distribution(agent.normalize(observations))
        actions = distribution.sample()
        return actions, {"log_prob": distribution.log_prob(actions)}

    return act


# The learner


def discounted_sums(terms, factor, ended):
    """For each step, its term and the later ones of its episode."""
    sums, later = torch.empty_like(terms), 0
    for step in reversed(range(len(terms))):
        later = sums[step] = terms[step] + factor * later * ~ended[step]
    return sums


@torch.no_grad()
def advantages_and_targets(agent, batch):
    terminated, truncated = torch.as_tensor(batch.terminations), torch.as_tensor(batch.truncations)
    ended, rewards = terminated | truncated, torch.as_tensor(batch.rewards, dtype=torch.float32)
    agent.returns.update(discounted_sums(rewards, GAMMA, ended).flatten())
    rewards = rewards / (agent.returns.variance + 1e-8).sqrt()

    values = agent.value(batch.observations)
    following = torch.cat([values[1:], agent.value(batch.last_observations)[None]])
    # After an episode's end the next row is a new episode's. One that was only cut short is worth its last state.
    following[ended] = agent.value(batch.final_observations)
    following[terminated] = 0
    errors = (rewards + GAMMA * following - values) * torch.as_tensor(batch.valid)
    advantages = discounted_sums(errors, GAMMA * LAMBDA, ended)
    return advantages, advantages + values


def learn(agent, optimizer, batch):
    advantages, targets = advantages_and_targets(agent, batch)
    valid = torch.as_tensor(batch.valid)  # false for a transition that a worker's restart made up
    observations, actions, old_log_probs, advantages, targets = (
        torch.as_tensor(each)[valid]
        for each in (batch.observations, batch.actions, batch.extras["log_prob"], advantages, targets)
    )
    inputs, advantages = agent.normalize(observations), (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(inputs)).chunk(MINIBATCHES):
            ratio = (agent.distribution(inputs[rows]).log_prob(actions[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            error = agent.critic(inputs[rows]).squeeze(-1) - targets[rows]
            optimizer.zero_grad()
            (0.5 * error**2 - gain).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimizer.step()
    agent.normalize.update(observations.float())


# For comparison: what the Collector takes the place of


class PlainLoop:
    def __init__(self, env_fns, policy_fn, weights, steps, seed):
        self.envs = gym.vector.SyncVectorEnv(env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        self.policy_fn, self.act, self.steps = policy_fn, policy_fn(weights), steps
        self.seen, self.totals = self.envs.reset(seed=seed)[0], np.zeros(len(env_fns))

    def collect(self):
        rows = []
        finals = []
        returns = []
        last_infos = []
        for _ in range(self.steps):
            actions, extras = self.act(self.seen)
            following, rewards, terminations, truncations, infos = self.envs.step(actions.numpy())
            rows.append((self.seen, actions.numpy(), extras["log_prob"].numpy(), rewards, terminations, truncations))
            self.seen, self.totals = following, self.totals + rewards
            for env in np.flatnonzero(terminations | truncations):
                finals.append(infos["final_obs"][env])
                returns.append(self.totals[env])
                self.totals[env] = 0
                last = infos["final_info"]  # under each key a column for all envs, and under "_key" who gave it
                last_infos.append({key: last[key][env] for key in SUCCESS_KEYS if key in last and last[f"_{key}"][env]})
        observations, actions, log_probs, rewards, terminations, truncations = map(np.stack, zip(*rows, strict=True))
        return SimpleNamespace(
            observations=observations,
            actions=actions,
            extras={"log_prob": log_probs},
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            valid=np.ones(rewards.shape, bool),
            last_observations=self.seen,
            final_observations=np.array(finals).reshape(-1, self.seen.shape[1]),
            episode_returns=np.array(returns),
            episode_infos=last_infos,
        )

    def publish(self, weights):
        self.act = self.policy_fn(weights)

    def close(self):
        self.envs.close()


# Checkpoints and reports


def save(path, **parts):
    """Write in full, then rename: a run that is killed keeps its last checkpoint."""
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        pickle.dump({"format": CHECKPOINT_FORMAT, **parts}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def load(path, settings):
    """It is a pickle, so load only your own."""
    try:
        saved = pickle.loads(path.read_bytes())
        if saved["format"] > CHECKPOINT_FORMAT:
            raise SystemExit(f"{path} has format {saved['format']}: resume it with a newer ppo.py.")
        began_with = {"first_ready": False, **saved["settings"]}  # earlier checkpoints lack that flag
    except FileNotFoundError:
        raise SystemExit(f"There is no {path} to resume from. Check --out, or leave out --resume.") from None
    except (OSError, ValueError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise SystemExit(f"{path} is not a checkpoint of ppo.py, or is damaged ({error}).") from None
    for name, value in began_with.items():
        if settings.get(name, False) != value:
            raise SystemExit(f"{path} began with {name} {value}, not {settings.get(name)}. Resume with the same flags.")
    return saved


def success_of(info):
    """Whether the episode with this last info succeeded. None if the env does not say."""
    for key in SUCCESS_KEYS:
        if info.get(key) is not None:
            return bool(info[key])
    return None


def summary(episodes, successes):
    """Of the last 100 episodes. Some envs report only their successes, so an episode with no report has failed."""
    mean_return = np.mean([total for _, total in episodes[-100:]]) if episodes else np.nan
    text = f"return {mean_return:7.1f}"
    if any(success is not None for success in successes):
        text += f"  success {np.mean([bool(success) for success in successes[-100:]]):4.0%}"
    return f"{text} (last 100)"


def show_progress(done, updates, text):
    """A terminal gets one line that is redrawn, and a log file a line for each update."""
    line = f"[{'#' * (20 * done // updates):.<20}] {text}"
    print(*(("\r", line) if sys.stdout.isatty() else (line, "\n")), sep="", end="", flush=True)


def draw(path, title, episodes):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps, returns = np.array(episodes).reshape(-1, 2).T
    means = [returns[max(0, end - 99) : end + 1].mean() for end in range(len(returns))]
    axes.plot(steps, returns, ".", alpha=0.2, label="an episode")
    axes.plot(steps, means, label="mean of the last 100")
    axes.set(xlabel="env steps", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("env", nargs="?", default="CartPole-v1", help="a Gymnasium id (CartPole-v1)")
    add("--seed", type=int, default=0, help="(0)")
    add("--total_steps", type=int, default=100_000, help="env steps, counting those before --resume (100000)")
    add("--envs", type=int, default=16, help="(16)")
    add("--steps", type=int, default=128, help="steps of each env in a batch (128)")
    add("--groups", type=int, default=2, help="groups of envs: the result depends on this, not on --workers (2)")
    add("--workers", type=int, help="processes; 0 runs everything in this one (chosen by envherd)")
    add("--lag", type=int, choices=(0, 1), default=0, help="1 collects the next batch while learning (0)")
    add("--learning_rate", type=float, default=1e-3, help="at the start; it falls to 0 (0.001)")
    add("--keep", action="append", default=[], metavar="NAME", help="an env attribute to save, which outlives episodes")
    add("--loop", action="store_true", help="collect with a plain SyncVectorEnv loop")
    add("--first_ready", action="store_true", help="run one policy here, on whichever envs are ready; for slow envs")
    add("--out", type=Path, help="folder for checkpoint.pkl and curve.png (runs/ppo-ENV-SEED)")
    add("--resume", action="store_true", help="carry on from the checkpoint")
    args = parser.parse_args()
    for name in ("total_steps", "envs", "steps", "groups", "learning_rate"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be more than 0, got {getattr(args, name)}")
    if min(args.seed, args.workers or 0) < 0:
        parser.error("--seed and --workers cannot be negative")
    if args.loop and args.first_ready:
        parser.error("--loop and --first_ready are two ways to collect: pass one of them")
    if args.envs * args.steps < MINIBATCHES:
        parser.error(f"a batch, --envs x --steps, needs at least {MINIBATCHES} steps")
    name = f"ppo-{args.env.replace('/', '-').replace(':', '-')}-{args.seed}{'-loop' * args.loop}"
    args.out, args.groups = args.out or Path("runs") / name, min(args.groups, args.envs)
    return args


# The run


def open_collector(args, agent):
    env_fns = [functools.partial(make_env, args.env)] * args.envs
    policy_fn = functools.partial(make_policy, copy.deepcopy(agent))
    seed = args.seed * args.envs  # env i gets seed + i, and two runs should share none
    if args.loop:
        return PlainLoop(env_fns, policy_fn, agent.state_dict(), args.steps, seed)
    return envherd.Collector(
        env_fns,
        policy_fn,
        agent.state_dict(),
        args.steps,
        seed,
        lag=args.lag,
        groups=None if args.first_ready else args.groups,
        policy_in="caller" if args.first_ready else "workers",
        first_ready=args.first_ready,
        num_workers="auto" if args.workers is None else args.workers,
        recover="replay",  # keeps each env's episode, for state_dict() and for a worker that crashes
        keep=args.keep,
        max_restarts=0 if args.workers == 0 else 3,
    )


def restore(collector, state):
    """Put the envs back where they were. envherd logs what is wrong with each one that is not."""
    try:
        restored = collector.load_state_dict(state)
    except ValueError as error:
        raise SystemExit(f"The envs in the checkpoint cannot be loaded: {error}") from None
    if not restored.all():
        print(
            f"Envs {np.flatnonzero(~restored).tolist()} are not exactly as they were, so this run may differ from an "
            "unbroken one. The log says why. If it names attributes, pass --keep for each, to have them saved."
        )


def main():
    args, began = parse_arguments(), time.monotonic()
    checkpoint, settings = args.out / "checkpoint.pkl", {name: getattr(args, name) for name in FIXED}
    saved = load(checkpoint, settings) if args.resume else None
    if checkpoint.exists() and not args.resume:
        raise SystemExit(f"{checkpoint} exists. Pass --resume to carry on from it, or another --out.")
    try:
        with make_env(args.env) as env:
            observed, acted = env.observation_space, env.action_space
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise SystemExit(f"{args.env} cannot be made: {error}") from None
    discrete = isinstance(acted, spaces.Discrete) and acted.start == 0
    if not discrete and not (isinstance(acted, spaces.Box) and len(acted.shape) == 1):
        raise SystemExit(f"{args.env} acts in {acted}. This example needs a flat Box, or a Discrete that starts at 0.")

    torch.set_num_threads(1)  # the fastest for so small a network, and the sums do not depend on the machine's cores
    torch.manual_seed(args.seed)
    agent = Agent(observed, acted)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    done, episodes, size = 0, [], args.envs * args.steps
    successes = []
    if saved:
        agent.load_state_dict(saved["agent"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["generator"])
        done, episodes = saved["updates"], saved["episodes"]
        successes = saved.get("successes", [])  # not every checkpoint of format 1 has them
    updates, stop, last_saved = max(1, args.total_steps // size), [], time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))  # the update that is under way is finished first
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{args.env}: {updates} updates of {size} steps, from update {done}")

    with contextlib.closing(open_collector(args, agent)) as collector:
        if saved and not args.loop:
            restore(collector, saved["collector"])
        while done < updates:
            batch = collector.collect()
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - done / updates)
            learn(agent, optimizer, batch)
            collector.publish(agent.state_dict())

            done += 1
            episodes += [(done * size, total) for total in batch.episode_returns.tolist()]
            successes += [success_of(info) for info in batch.episode_infos]
            text = f"{done * size:9,} steps  {summary(episodes, successes)}  {time.monotonic() - began:5.1f} s"
            show_progress(done, updates, text)
            stopping = bool(stop)  # read once, so that it never stops without having saved
            if stopping or done == updates or time.monotonic() - last_saved > SECONDS_BETWEEN_CHECKPOINTS:
                save(
                    checkpoint,
                    settings=settings,
                    updates=done,
                    episodes=episodes,
                    successes=successes,
                    agent=agent.state_dict(),
                    optimizer=optimizer.state_dict(),
                    generator=torch.get_rng_state(),
                    collector=None if args.loop else collector.state_dict(),
                )
                last_saved = time.monotonic()
            if stopping:
                break
    draw(args.out / "curve.png", args.env, episodes)
    print(f"\nThe checkpoint and the learning curve are in {args.out}")
    if done < updates:
        print(f"Stopped after update {done}. Pass --resume to carry on.")
        sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
