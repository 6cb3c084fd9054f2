"""Keeps the state of PettingZoo's classes: see `_vector/worker/wrappers.py`. It does not import PettingZoo."""

from __future__ import annotations

from envherd._vector.worker.wrappers import VIDEO, Support

SUPPORT = {
    # Whose turn follows those of the finished players. It is made when a player first finishes, and no reset clears it.
    "pettingzoo.utils.env.AECEnv": Support(lasting=("_skip_agent_selection",)),
    # It remembers the dtypes of the actions so far, for speed.
    "envherd._pettingzoo.joint_env.JointEnv": Support(incidental=("_codec",)),
    "pettingzoo.utils.wrappers.record_video.RecordVideo": VIDEO,
    "pettingzoo.utils.wrappers.record_video_parallel.RecordVideoParallel": VIDEO,
}
