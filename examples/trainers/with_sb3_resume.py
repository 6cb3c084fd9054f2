"""SB3's PPO saves and stops on SIGTERM. Run it again, and it goes on to the very weights of an unbroken run."""

import io
import pickle
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from envherd.sb3 import VecEnv

TOTAL_STEPS = 2048
CHECKPOINT = Path("checkpoint.pkl")
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())


class StoppablePPO(PPO):
    def train(self):
        super().train()
        if stop.is_set():  # only here, between an update and the next rollout, is nothing half done
            save(self)
            sys.exit(128 + signal.SIGTERM)


def save(model):
    normalizer = model.get_vec_normalize_env()
    archive = io.BytesIO()
    model.save(archive)
    state = {
        "model": archive.getvalue(),
        "envs": normalizer.venv.state_dict(),
        "normalizer": normalizer,
        "returns": normalizer.returns,  # a pickled VecNormalize leaves them out
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    partial = CHECKPOINT.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(state))
    partial.replace(CHECKPOINT)  # a job that is killed as it writes keeps its last checkpoint


def load(envs):
    state = pickle.loads(CHECKPOINT.read_bytes())
    normalizer = state["normalizer"]
    normalizer.set_venv(envs)
    normalizer.returns = state["returns"]
    model = StoppablePPO.load(io.BytesIO(state["model"]), normalizer, force_reset=False)
    _, infos = envs.load_state_dict(state["envs"])
    if not all(info["restored"] for info in infos):
        sys.exit("Some envs are not as they were. The log says why.")
    # These come last, for loading a model seeds them and draws from them.
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    return model


with make_vec_env("Pendulum-v1", 4, vec_env_cls=VecEnv, vec_env_kwargs={"recover": "replay"}) as envs:
    if CHECKPOINT.exists():
        model = load(envs)
    else:
        options = {"n_steps": 128, "n_epochs": 2, "learning_rate": lambda remaining: 1e-3 * remaining}
        model = StoppablePPO("MlpPolicy", VecNormalize(envs), seed=0, **options)
    model.learn(TOTAL_STEPS - model.num_timesteps, reset_num_timesteps=False)
    model.save("final.zip")
