"""The worker's side of `VectorEnv.branch`. The caller's is `engine/branches.py`."""
