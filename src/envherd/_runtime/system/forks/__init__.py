"""Short-lived forks of a worker, which change nothing that the worker has. Linux only."""
