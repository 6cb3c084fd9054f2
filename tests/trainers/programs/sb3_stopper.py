"""Put before the recipe, it sends SIGTERM in the second of four rollouts, which ends in the middle of an episode."""

import signal

from stable_baselines3.common.buffers import RolloutBuffer

added = []
add = RolloutBuffer.add


def add_and_signal(*arguments):
    add(*arguments)
    added.append(True)
    if len(added) == 150:
        signal.raise_signal(signal.SIGTERM)


RolloutBuffer.add = add_and_signal
