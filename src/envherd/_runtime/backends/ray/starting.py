"""Starts the Ray actor on each node."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from time import monotonic
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envherd._runtime.backends.ray import bootstrap, shipping
from envherd._runtime.backends.ray.settings import RayOptions
from envherd._runtime.backends.ray.transport import MAX_CALLS, NodeLink
from envherd.errors import WorkerCrashed, WorkerTimeout


@functools.cache
def _actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(bootstrap)  # type: ignore[no-untyped-call]
    # No CPU of its own: `Reservations` reserves the workers', and it runs while they wait.
    options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": MAX_CALLS, "enable_task_events": False}
    return ray.remote(**options)(bootstrap.EnvherdNode)


def start_nodes(
    nodes: Sequence[str], settings: RayOptions, timeout: float | None, arguments: tuple[Any, ...]
) -> list[NodeLink]:
    """Start an actor on each of `nodes`, with the caller's code. `arguments` go to its `NodeServer`."""
    deadline = None if timeout is None else monotonic() + timeout
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}  # type: ignore[no-untyped-call]
    context = ray.get_runtime_context()
    # Otherwise Ray kills the reaper along with the actor, before it has ended what the workers started.
    variables = {"RAY_kill_child_processes_on_worker_exit": "0", **settings.runtime_env.get("env_vars", {})}
    runtime_env = {**settings.runtime_env, "env_vars": variables}
    inherited = dict(context.runtime_env)
    in_effect = {**inherited, **runtime_env, "env_vars": {**inherited.get("env_vars", {}), **variables}}
    links: list[NodeLink] = []

    def result(link: NodeLink, call: Any) -> Any:
        try:
            return ray.get(call, timeout=None if deadline is None else max(0.001, deadline - monotonic()))
        except GetTimeoutError:
            raise WorkerTimeout(
                f"Ray node {link.name} was not ready after start_timeout={timeout:g} seconds. "
                "If it is still installing a runtime env, raise start_timeout=."
            ) from None
        except RayError as error:
            raise WorkerCrashed(
                f"envherd could not start on Ray node {link.name}. Each node needs the caller's version of Python "
                f"and the packages that envherd depends on; ray_options['runtime_env'] can install them.\n{error}"
            ) from None

    try:
        for node in nodes:
            where = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = _actor_class().options(scheduling_strategy=where, runtime_env=runtime_env).remote()
            links.append(NodeLink(node, f"{addresses[node]} ({node[:8]})", actor))
        here = context.get_node_id()
        describe = functools.cache(shipping.describe)
        surveys = [link.actor.survey.remote(describe(link.node == here)) for link in links]
        pickles: dict[tuple[str, ...], Any] = {}
        openings = []
        for link, survey in zip(links, surveys, strict=True):
            lacking = tuple(result(link, survey))
            if lacking and lacking not in pickles:
                pickles[lacking] = ray.put(shipping.read(describe(link.node == here)["roots"], list(lacking)))
            openings.append(link.actor.open.remote(pickles.get(lacking, {}), in_effect, arguments))
        for link, opening in zip(links, openings, strict=True):
            result(link, opening)
    except BaseException:
        for link in links:
            ray.kill(link.actor)
        raise
    return links
