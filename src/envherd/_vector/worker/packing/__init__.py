"""Several envs in one process: which may share one, and what keeps them apart there."""
