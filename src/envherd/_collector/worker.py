"""In a worker: runs the rollouts of the groups that it holds, on a vector env's service."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections import deque
from time import perf_counter_ns
from typing import Any

from envherd._actors.codec import decode
from envherd._collector.batch import BatchPart
from envherd._collector.infos import InfoSelection
from envherd._collector.plan import Group, Plan
from envherd._collector.policy.acting import Policy, ReadWeights
from envherd._collector.probe import PolicyProbe
from envherd._collector.recording import Recording
from envherd._collector.rollout import ALL_ROWS, Rollout, play
from envherd._runtime.ipc.status import NO_RESTART, PART
from envherd._runtime.worker.serving import current_session
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.local_envs import LocalEnvs
from envherd._vector.replay.log import Progress
from envherd._vector.service import EnvService
from envherd._vector.worker.sampling import Sample


def select_infos(service: EnvService, keys: tuple[str, ...], with_steps: bool) -> None:
    for slot in service.slots.values():
        slot.put_in_front(functools.partial(InfoSelection, keys=keys, with_steps=with_steps))


def _ignore(env: int, info: Any) -> None:
    pass


class _LocalGroup:
    """A group in its worker, and its rollouts' `Envs`. `send` takes the whole step."""

    def __init__(
        self, service: EnvService, plan: Plan, group: Group, policy_fn: bytes, memories: dict[int, Any]
    ) -> None:
        self._status = service.status
        self._plan = plan
        self._group = group
        self.index = group.index
        self._service = service
        loaded = pickle.loads(policy_fn)
        self.policy = Policy(loaded, group, plan, memories)
        is_probed = service.sampler is not None and group.index == 0
        self._probe = PolicyProbe(plan, group, policy_fn, loaded) if is_probed else None
        self._envs = LocalEnvs(service, group.envs)
        self._began = 0

    def send(self, actions: Any) -> None:
        if (sampler := self._service.sampler) is None:
            self._envs.step(actions)
        else:
            sampler.step(self._envs.step, actions)

    def receive(self, recording: Recording) -> Array | None:
        """Also marks the step as done in the worker's status, so that a hang from here on is blamed on no env."""
        status = self._status
        now = perf_counter_ns()
        status.note_step(now - self._began, now)
        self._began = now
        status.item = None
        status.words[PART] += 1
        return recording.take(self._envs.buffer, ALL_ROWS)

    def run(
        self, version: int, read_weights: ReadWeights, block: list[Array | None] | None
    ) -> tuple[BatchPart, Progress]:
        self._status.item = None
        self._status.stage = f"the rollout of group {self.index}"
        self._status.words[PART] = 1
        rollout = Rollout(self._plan, self._group, self.policy, self, version, read_weights, block)
        recording = rollout.recording
        began = self._began = perf_counter_ns()
        try:
            with self._envs.stepping(recording.infos.note if self._plan.info_keys else _ignore, recording.note_end):
                play(deque([rollout]))
        except Exception:
            self._status.words[NO_RESTART] |= self.policy.failed  # it would do the same in a new worker
            raise
        part = rollout.part
        assert part is not None
        part.times = self.policy.take_times()._replace(collecting=(perf_counter_ns() - began) / 1e9)
        if block is not None:  # the caller reads those from the block
            pairs = zip(part.observations, block, strict=True)
            part.observations = [own if shared is None else None for own, shared in pairs]
        return part, self._envs.progress()._replace(sample=self._sample(read_weights))

    def _sample(self, read_weights: ReadWeights) -> Sample | None:
        sampler = self._service.sampler
        if sampler is None or not sampler.is_full:
            return None
        sample = sampler.take()
        if self._probe is None or not sample.may_share:
            return sample
        rows = -(-self._plan.num_envs // self._service.layout.sample_for)
        return sample._replace(policy=self._probe.costs(rows, self._envs.buffer, read_weights))


@dataclasses.dataclass
class _Installed:
    groups: list[_LocalGroup]
    blocks: list[list[Array | None]]


def install(service: EnvService, plan: Plan, groups: list[Group], policy_fns: list[bytes]) -> None:
    """Call it again to move the groups elsewhere, as `load_state_dict` does."""
    service.status.item = None
    service.status.stage = "the loading of its policy"
    memories: dict[int, Any] = {}
    service.features["collector"] = _Installed(
        [_LocalGroup(service, plan, group, code, memories) for group, code in zip(groups, policy_fns, strict=True)],
        [plan.observations(block.open()) for block in plan.blocks],
    )


def _read_weights(published: int) -> Any:
    session = current_session()
    session.wait_until(lambda: session.broadcast.version >= published)
    return decode(session.broadcast.read_version(published))[0]


def has_reset(service: EnvService, published: int) -> bool:
    installed: _Installed = service.features["collector"]
    service.pause()
    return installed.groups[0].policy.has_reset(functools.partial(_read_weights, published))


def run(service: EnvService, version: int, published: int, block: int) -> tuple[dict[int, BatchPart], list[Progress]]:
    """One batch, with the weights of `version`, which have the number `published` in the broadcast."""
    installed: _Installed = service.features["collector"]
    read_weights = functools.partial(_read_weights, published)
    into = installed.blocks[block] if installed.blocks else None
    results = {group.index: group.run(version, read_weights, into) for group in installed.groups}
    service.watch.tick()
    service.status.words[PART] = 0
    return {index: part for index, (part, _) in results.items()}, [progress for _, progress in results.values()]
