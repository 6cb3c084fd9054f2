"""Reserves a cluster's resources, and says on which node each worker is to run."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from envherd._runtime.backends.ray.settings import RayOptions
from envherd.errors import ResourceLimitError

_log = logging.getLogger("envherd")
# How long Ray may take to grant what it has just shown as free, and to show as free what was given back.
_GRANT_WAIT = 10.0
_RELEASE_WAIT = 2.0


@dataclasses.dataclass(eq=False)
class Reservation:
    """What was reserved for one worker. Several workers share a reservation when there are too few."""

    node: str
    gpus: str | None
    workers: int = 0


class Reservations:
    """The reservations of one group. They fill as few nodes as they can, because each node costs a call."""

    def __init__(self, settings: RayOptions, threads: int, private: bool) -> None:
        self._settings = settings
        self._threads = threads
        self._need = settings.need(threads)
        self._strict = settings.num_cpus is not None or len(self._need) > 1
        # On a Ray of our own the machine is shared as local workers share it, whatever our other groups hold.
        self._unreserved = private and not self._strict
        self._reservations: list[Reservation] = []
        self._groups: list[tuple[str, PlacementGroup]] = []
        self._lost: set[str] = set()
        self._size = 0

    def _fit(self, resources: Mapping[str, float]) -> int:
        return min(int(resources.get(name, 0) / amount + 1e-6) for name, amount in self._need.items())

    def _free(self) -> dict[str, dict[str, float]]:
        free: Any = available_resources_per_node()  # type: ignore[no-untyped-call]
        return {node: resources for node, resources in free.items() if node not in self._lost}

    def _totals(self) -> dict[str, dict[str, float]]:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return {
            node["NodeID"]: node["Resources"] for node in nodes if node["Alive"] and node["NodeID"] not in self._lost
        }

    def size(self) -> int:
        """How many workers could each have had a reservation and cores to themselves, when the group first asked."""
        if not self._size:
            nodes = self._totals() if self._unreserved else self._free()
            self._size = sum(
                min(self._fit(node), math.ceil(node.get("CPU", 0) / self._threads)) for node in nodes.values()
            )
        return max(1, self._size)

    def take(self, count: int) -> list[Reservation]:
        """Reservations for `count` new workers. Raises ResourceLimitError if the cluster cannot give them."""
        self.size()
        wanted = sum(reservation.workers for reservation in self._reservations) + count
        if self._unreserved:
            self._reservations += (Reservation(next(iter(self._totals())), None) for _ in range(count))
        deadline = time.monotonic() + self._settings.resource_timeout
        while len(self._reservations) < wanted:
            # To hold a part while waiting for the rest could starve another job that does the same.
            if not self._strict or sum(map(self._fit, self._free().values())) >= wanted - len(self._reservations):
                self._reserve(wanted - len(self._reservations))
            if len(self._reservations) >= (wanted if self._strict else 1):
                break
            if time.monotonic() >= deadline:
                raise self._shortage(wanted if self._strict else 1)
            time.sleep(0.1)
        if len(self._reservations) < wanted:
            _log.warning(
                "envherd: %d workers share the %g CPUs that the Ray cluster had free; %g more would give each its "
                "own. To make this an error, pass ray_options={'num_cpus': %g}.",
                *(wanted, len(self._reservations) * self._need["CPU"]),
                *((wanted - len(self._reservations)) * self._need["CPU"], self._need["CPU"]),
            )
        return [self._emptiest() for _ in range(count)]

    def take_another(self) -> Reservation:
        """For a worker whose node was lost: a new reservation if one is free, or else a share of one that remains."""
        if not self._unreserved and all(reservation.workers for reservation in self._reservations):
            self._reserve(1)
        return self._emptiest() if self._reservations else self.take(1)[0]

    def _emptiest(self) -> Reservation:
        reservation = min(self._reservations, key=lambda reservation: reservation.workers)
        reservation.workers += 1
        return reservation

    def _reserve(self, count: int) -> None:
        """Add as many as `count` reservations, from what is free now."""
        ours = {reservation.node for reservation in self._reservations}
        room = {node: self._fit(resources) for node, resources in self._free().items()}
        asked = []
        for node in sorted(room, key=lambda node: (node not in ours, -room[node], node)):
            if share := min(count, room[node]):
                count -= share
                group = placement_group([self._need] * share, bundle_label_selector=[{"ray.io/node-id": node}] * share)
                self._groups.append((node, group))
                asked.append((node, group, share))
        deadline = time.monotonic() + _GRANT_WAIT
        for node, group, share in asked:
            if group.wait(max(1, int(deadline - time.monotonic()))):
                self._reservations += (Reservation(node, gpus) for gpus in self._gpus(group, share))
            else:  # another job was quicker, or the node has just gone
                self._groups.remove((node, group))
                remove_placement_group(group)

    def _gpus(self, group: PlacementGroup, count: int) -> list[str | None]:
        """CUDA_VISIBLE_DEVICES for each bundle. Ray tells it only to a task that runs there."""
        if "GPU" not in self._need:
            return [None] * count
        ask: Any = ray.remote(lambda: ",".join(map(str, ray.get_gpu_ids())))
        bundles = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(count))
        asked = [ask.options(num_cpus=0, num_gpus=self._need["GPU"], scheduling_strategy=b).remote() for b in bundles]
        return list(ray.get(asked, timeout=60 + count))

    def _shortage(self, wanted: int) -> ResourceLimitError:
        count = wanted - len(self._reservations)
        free = self._free()
        totals = self._totals()
        missing = []
        for name, amount in self._need.items():
            have, total = (sum(node.get(name, 0) for node in nodes.values()) for nodes in (free, totals))
            if have < amount * count - 1e-6:
                missing.append(f"{amount * count - have:,.10g} {name} ({have:,.10g} of {total:,.10g} free)")
        each = ", ".join(f"{amount:,.10g} {name}" for name, amount in self._need.items())
        room = sum(map(self._fit, free.values()))
        lack = f"lacks {' and '.join(missing)}" if missing else f"has room for {room}, as a worker cannot span nodes"
        more = "more " if self._reservations else ""
        return ResourceLimitError(
            f"{count} {more}worker{'s' * (count != 1)} cannot be placed: each needs {each}, "
            f"and the Ray cluster of {len(totals)} node{'s' * (len(totals) != 1)} {lack}. Add nodes, close what holds "
            "them (`ray status`), use fewer workers, or ask for less in ray_options. To wait for nodes that are "
            f"still starting, raise ray_options['resource_timeout'] from {self._settings.resource_timeout:g} seconds."
        )

    def lose(self, node: str) -> None:
        """Give up a node for good."""
        self._lost.add(node)
        self._reservations = [reservation for reservation in self._reservations if reservation.node != node]
        for group in [group for place, group in self._groups if place == node]:
            self._groups.remove((node, group))
            if ray.is_initialized():
                remove_placement_group(group)

    def release(self) -> None:
        """Give everything back, and wait until the next group would see it as free."""
        groups = [group for _, group in self._groups]
        self._groups = []
        if not groups or not ray.is_initialized():
            return
        for group in groups:
            remove_placement_group(group)
        deadline = time.monotonic() + _RELEASE_WAIT
        while time.monotonic() < deadline:
            names = " ".join(name for resources in self._free().values() for name in resources)
            if not any(group.id.hex() in names for group in groups):
                break
            time.sleep(0.01)
