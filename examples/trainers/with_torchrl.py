"""TorchRL's collector on envherd's workers."""

from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, RewardSum, TransformedEnv

import envherd

envs = envherd.make_vec("CartPole-v1", 4, autoreset_mode="Disabled")  # TorchRL does the resets
env = TransformedEnv(GymWrapper(envs, categorical_action_encoding=True), RewardSum())
env.set_seed(0)

collector = Collector(env, env.rand_action, frames_per_batch=200, total_frames=800)  # your policy goes here
returns = []
for batch in collector:
    returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
collector.shutdown()
print("mean return:", sum(returns) / len(returns))
