"""A single-file PPO with the rollout loop of CleanRL's scripts."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import envherd

NUM_ENVS, NUM_STEPS, ITERATIONS = 8, 128, 15


def make_env():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
actor, critic = network(2), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=5e-3)

# In place of gym.vector.SyncVectorEnv.
envs = envherd.VectorEnv([make_env] * NUM_ENVS, autoreset_mode="SameStep")
next_obs, _ = envs.reset(seed=0)
returns = []

for _ in range(ITERATIONS):
    rollout = []
    for _ in range(NUM_STEPS):
        with torch.no_grad():
            ob = torch.as_tensor(next_obs)
            action = Categorical(logits=actor(ob)).sample()
        next_obs, reward, terminated, truncated, infos = envs.step(action.numpy())
        rollout.append((ob, action, torch.Tensor(reward), torch.Tensor(~(terminated | truncated))))
        if "final_info" in infos:  # a dict of arrays, with a mask beside each key
            final = infos["final_info"]
            returns.extend(final["episode"]["r"][final["_episode"]])

    obs, actions, rewards, alive = map(torch.stack, zip(*rollout, strict=True))
    with torch.no_grad():
        old_logprobs = Categorical(logits=actor(obs)).log_prob(actions)
        values = critic(torch.cat([obs, torch.as_tensor(next_obs)[None]])).squeeze(-1)
        advantages = rewards + 0.98 * alive * values[1:] - values[:-1]
        for t in reversed(range(NUM_STEPS - 1)):
            advantages[t] += 0.98 * 0.95 * alive[t] * advantages[t + 1]
        targets = advantages + values[:-1]
        advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(10):
        ratio = (Categorical(logits=actor(obs)).log_prob(actions) - old_logprobs).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        (nn.functional.mse_loss(critic(obs).squeeze(-1), targets) - gain).backward()
        optimizer.step()

envs.close()
print("mean return:", np.mean(returns[-20:]))
