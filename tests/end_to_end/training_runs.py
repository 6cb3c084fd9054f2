"""Two training runs that can be stopped and resumed, on envs that kill their own workers when they are told to.

Each function trains up to a given update, from the checkpoint in its folder if there is one, and leaves a new one.
"""

import functools
import io
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import torch
from doomed_envs import ENVS, STEPS, make_normalized

import envherd


def _load(folder):
    path = folder / "checkpoint.pkl"
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _save(folder, earlier, restarts, **state):
    """`recoveries` has an entry for each restart of the whole run: whether it brought all of its envs back."""
    recoveries = [tuple(restart.recovered) == tuple(restart.envs) for restart in restarts]
    state["recoveries"] = (earlier["recoveries"] if earlier else []) + recoveries
    state["generators"] = random.getstate(), np.random.get_state(), torch.get_rng_state()
    (folder / "checkpoint.pkl").write_bytes(pickle.dumps(state))


def _set_generators(saved):
    random.setstate(saved["generators"][0])
    np.random.set_state(saved["generators"][1])
    torch.set_rng_state(saved["generators"][2])


def _env_fns(folder):
    return [functools.partial(make_normalized, folder, index) for index in range(ENVS)]


def ppo(folder, updates, num_workers):
    """SB3's PPO. The wrappers' statistics are kept with no option: `keep` names only what times the kills."""
    from stable_baselines3 import PPO

    from envherd.sb3 import VecEnv

    saved = _load(folder)
    restarts = []
    options = {"recover": "replay", "max_restarts": 100, "keep": ["steps_taken"], "on_restart": restarts.append}
    with VecEnv(_env_fns(folder), num_workers=num_workers, **options) as envs:
        if saved:
            model = PPO.load(io.BytesIO(saved["model"]), envs, force_reset=False)
            _, infos = envs.load_state_dict(saved["envs"])
            assert all(info["restored"] for info in infos)
            _set_generators(saved)
        else:
            model = PPO("MlpPolicy", envs, n_steps=STEPS, n_epochs=2, seed=0)
        model.learn(updates * STEPS * ENVS - model.num_timesteps, reset_num_timesteps=False)
        archive = io.BytesIO()
        model.save(archive)
        weights = model.policy.state_dict()
        _save(folder, saved, restarts, model=archive.getvalue(), envs=envs.state_dict(), weights=weights)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(3, 16)
        self.head = torch.nn.Linear(16, 1)

    def forward(self, observations, memory):
        memory = self.cell(torch.as_tensor(observations, dtype=torch.float32), memory)
        return torch.distributions.Normal(self.head(memory), 0.5), memory


class Actor:
    """Each group's copy outlives the versions of the weights, and its `memory` with it."""

    def __init__(self):
        self.network = Recurrent()
        self.memory = torch.zeros(ENVS // 2, 16)

    def load(self, weights):
        self.network.load_state_dict(weights)
        return self

    @torch.no_grad()
    def __call__(self, observations):
        before = self.memory
        distribution, self.memory = self.network(observations, before)
        return distribution.sample(), {"memory": before}

    def reset(self, done):
        self.memory = self.memory * torch.as_tensor(~done)[:, None]


def _reinforce(network, optimizer, batch):
    assert batch.valid.all()
    memory = torch.as_tensor(batch.extras["memory"][0])
    ended = torch.as_tensor(batch.terminations | batch.truncations)
    loss = 0
    for step in range(STEPS):
        distribution, memory = network(batch.observations[step], memory)
        log_probs = distribution.log_prob(torch.as_tensor(batch.actions[step])).sum(-1)
        loss -= (log_probs * torch.as_tensor(batch.rewards[step:].mean(axis=0))).mean()
        memory = memory * ~ended[step, :, None]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gru(folder, updates, num_workers):
    """A policy gradient on a `Collector`, with a batch in flight at each save."""
    saved = _load(folder)
    restarts = []
    torch.manual_seed(0)
    network = Recurrent()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    if saved:
        network.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
    with envherd.Collector(
        _env_fns(folder),
        Actor().load,
        network.state_dict(),
        steps=STEPS,
        seed=0,
        lag=1,
        groups=2,
        num_workers=num_workers,
        recover="replay",
        max_restarts=100,
        keep=["memory", "steps_taken"],
        on_restart=restarts.append,
    ) as collector:
        if saved:
            assert collector.load_state_dict(saved["collector"]).all()
        while collector.weights_version < updates:
            _reinforce(network, optimizer, collector.collect())
            collector.publish(network.state_dict())
        state = collector.state_dict()
    _save(folder, saved, restarts, collector=state, weights=network.state_dict(), optimizer=optimizer.state_dict())


if __name__ == "__main__":
    name, folder, updates, num_workers = sys.argv[1:]
    torch.set_num_threads(1)
    {"ppo": ppo, "gru": gru}[name](Path(folder), int(updates), int(num_workers))
