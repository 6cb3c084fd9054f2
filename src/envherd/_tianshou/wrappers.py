"""Keeps the state of Tianshou's `PettingZooEnv`: see `_vector/worker/wrappers.py`. It does not import Tianshou."""

from __future__ import annotations

from envherd._vector.worker.wrappers import Support

# No reset clears `rewards`, and a step writes only the entries of the agents that are still in the game.
SUPPORT = {"tianshou.env.pettingzoo_env.PettingZooEnv": Support(lasting=("rewards",))}
