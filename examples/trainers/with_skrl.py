"""skrl's PPO on envherd's workers."""

import gymnasium as gym
import numpy as np
from skrl.agents.torch.ppo import PPO, PPO_CFG
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model

import envherd

set_seed(0)
envs = envherd.make_vec("CartPole-v1", 8, [gym.wrappers.RecordEpisodeStatistics], autoreset_mode="SameStep")
env = wrap_env(envs, wrapper="gymnasium")

common = {"observation_space": env.observation_space, "action_space": env.action_space, "device": env.device}
network = [{"name": "net", "input": "OBSERVATIONS", "layers": [64], "activations": "tanh"}]
models = {
    "policy": categorical_model(**common, network=network, output="ACTIONS"),
    "value": deterministic_model(**common, network=network, output="ONE"),
}
cfg = PPO_CFG(rollouts=64, learning_rate=3e-3)
cfg.experiment.write_interval = cfg.experiment.checkpoint_interval = 0
memory = RandomMemory(memory_size=cfg.rollouts, num_envs=env.num_envs, device=env.device)
agent = PPO(models=models, memory=memory, cfg=cfg, **common)
SequentialTrainer(env=env, agents=agent, cfg={"timesteps": 1500, "headless": True}).train()

print("mean return:", np.mean([returns[-1] for returns in envs.get_attr("return_queue")]))
envs.close()
