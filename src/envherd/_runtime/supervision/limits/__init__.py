"""Applies the user's limits to workers: the timeouts, `max_restarts` and `max_worker_memory`."""
