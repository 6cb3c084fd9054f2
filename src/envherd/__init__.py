"""Parallel workers for reinforcement learning that start from any script and say what went wrong."""

import importlib
from typing import TYPE_CHECKING

from envherd.errors import RemoteError, ResourceLimitError, WorkerCrashed, WorkerError, WorkerTimeout

if TYPE_CHECKING:
    from envherd._actors.learner import Actors
    from envherd._async.envs import AsyncEnvs
    from envherd._collector.batch import Batch
    from envherd._collector.collector import Collector
    from envherd._external.env import ExternalEnv
    from envherd._pool.evaluator import Evaluator
    from envherd._pool.pool import Pool
    from envherd._runtime.worker.identity import worker_info
    from envherd._suite.evaluate import evaluate_policy
    from envherd._vector.gym_env import VectorEnv
    from envherd._vector.make import make_vec

__all__ = [
    "Actors",
    "AsyncEnvs",
    "Batch",
    "Collector",
    "Evaluator",
    "ExternalEnv",
    "Pool",
    "RemoteError",
    "ResourceLimitError",
    "VectorEnv",
    "WorkerCrashed",
    "WorkerError",
    "WorkerTimeout",
    "evaluate_policy",
    "make_vec",
    "worker_info",
]

# Loaded on first use: the reaper imports this package, and must stay small and free of NumPy's threads.
_HOMES = {
    "Actors": "envherd._actors.learner",
    "AsyncEnvs": "envherd._async.envs",
    "Batch": "envherd._collector.batch",
    "Collector": "envherd._collector.collector",
    "Evaluator": "envherd._pool.evaluator",
    "ExternalEnv": "envherd._external.env",
    "Pool": "envherd._pool.pool",
    "VectorEnv": "envherd._vector.gym_env",
    "evaluate_policy": "envherd._suite.evaluate",
    "make_vec": "envherd._vector.make",
    "worker_info": "envherd._runtime.worker.identity",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("RemoteExit", "RemoteTraceback"):  # not exported, but pickles name them as tracebacks do
            return getattr(importlib.import_module("envherd._runtime.diagnostics.messages"), name)
        if name not in _HOMES:
            raise AttributeError(f"module 'envherd' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
