"""In a worker: runs the rollouts of the groups that it holds, on a vector env's service."""

from __future__ import annotations

import dataclasses
import math
import pickle
from time import perf_counter_ns
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._collector.batch import GroupState, Part
from envherd._collector.policy import Policy
from envherd._collector.rollout import Rollout
from envherd._runtime.ipc.memory import Block
from envherd._runtime.ipc.status import NO_RESTART, PART
from envherd._runtime.worker.generators import GeneratorState
from envherd._runtime.worker.seeding import generator_states, seed_globals, set_generator_states
from envherd._runtime.worker.serving import current_session
from envherd._vector.buffers.leaves import leaves
from envherd._vector.buffers.step_buffer import Array, StepBuffer, aligned
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.service import EnvService
from envherd._vector.worker.runner import EnvRunner


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is the same for every group. `blocks` take turns to hold a batch's observations, if memory is shared."""

    steps: int
    num_envs: int
    observed: spaces.Space[Any]
    acted: spaces.Space[Any]
    blocks: tuple[Block, ...] = ()

    def _sizes(self) -> list[tuple[tuple[int, ...], np.dtype[Any], int]]:
        forms = [
            ((self.steps + 1, self.num_envs, *(leaf.space.shape or ())), np.dtype(leaf.space.dtype))
            for leaf in leaves(self.observed)
        ]
        return [(shape, dtype, aligned(math.prod(shape) * dtype.itemsize)) for shape, dtype in forms]

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self._sizes())

    def observations(self, memory: Any) -> list[Array]:
        arrays, offset = [], 0
        for shape, dtype, size in self._sizes():
            arrays.append(np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape))
            offset += size
        return arrays


@dataclasses.dataclass
class GroupStart:
    """Where one group stands. `seed` is for its generators, until it has a state of them."""

    index: int
    envs: range
    seed: int
    state: GroupState
    observations: list[Array]
    policy_fn: bytes = b""

    def enter(self) -> None:
        """Give the process this group's generators."""
        if self.state.generators is None:
            seed_globals(self.seed)
        else:
            set_generator_states(self.state.generators)


class _Ends(InfoWriter):
    """Drops the infos, and tells the rollout of each episode's end."""

    rollout: Rollout

    def __init__(self) -> None:
        super().__init__()
        self.add = lambda env, info: None

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        self.rollout.note_end(env, observation, "worker_restarted" in info)

    def attach(self, name: str, env: int, value: object) -> None:
        self.rollout.part.starts[env] = self.rollout.step, value


class _Group:
    def __init__(self, service: EnvService, plan: Plan, start: GroupStart) -> None:
        self._service, self._plan, self.start, envs = service, plan, start, start.envs
        self.policy = Policy(pickle.loads(start.policy_fn), start.index, envs, plan.acted)
        self.runner, self._ends = EnvRunner([service.slots[env] for env in envs], service.status), _Ends()
        self._buffer = StepBuffer(plan.observed, len(envs))
        self._writer = StepWriter(self._buffer, envs, envs.start, self._ends)

    def run(self, into: list[Array] | None) -> Part:
        service, plan, start, status = self._service, self._plan, self.start, self._service.status
        both, everything = (plan.observed, plan.acted), slice(None)
        rollout = self._ends.rollout = Rollout(
            self.policy, start.envs, plan.steps, start.state, both, start.observations, into
        )
        for env in start.envs if service.players else ():
            service.players[env].attach = self._ends.attach
        own = GeneratorState()
        began = perf_counter_ns()
        for step in range(plan.steps):
            status.item, status.words[PART] = None, step + 1
            actions = rollout.choose()
            # Envs that draw from the global generators have their own, and so does one that a restart has reseeded.
            swaps = service.isolated or not step
            if swaps:
                own.save()
            self.runner.step(actions, self._writer)
            if swaps and (service.isolated or not rollout.part.valid[0].all()):
                service.pause()
                own.load()
            if (done := rollout.take(self._buffer, everything)) is not None:
                self.policy.reset(done)
            status.note_step((now := perf_counter_ns()) - began, now)
            began = now
        part = rollout.finish(generator_states())
        start.state, start.observations = part.state, [each.copy() for each in self._buffer.observed]
        return part


def install(service: EnvService, plan: Plan, starts: list[GroupStart]) -> None:
    """Call it again to move the groups elsewhere, as `load_state_dict` does."""
    service.status.item, service.status.stage = None, "the loading of its policy"
    blocks = [plan.observations(block.open()) for block in plan.blocks]
    service.features["groups"] = [_Group(service, plan, start) for start in starts], blocks


def run(service: EnvService, version: int, published: int, block: int) -> list[Part]:
    """One batch, with the weights of `version`, which are among those of broadcast number `published` or later."""
    session, status, parts = current_session(), service.status, []
    groups, blocks = service.features["groups"]

    def weights() -> bytearray:
        session.wait_until(lambda: session.broadcast.version >= published)
        return bytearray(pickle.loads(session.broadcast.read()[1])[version])

    try:
        for group in groups:
            envs = group.start.envs
            status.item, status.stage = None, f"the rollout of group {group.start.index}"
            with group.policy.named():
                service.pause()
                group.start.enter()
                group.policy.load(version, weights)
                parts.append(group.run([each[:, envs.start : envs.stop] for each in blocks[block]] if blocks else None))
    except Exception as error:
        group.runner.judge(error, status)
        status.words[NO_RESTART] |= group.policy.failed  # it would do the same in a new worker
        raise
    finally:
        for player in service.players.values():
            player.attach = service.endpoint.infos.attach
    service.watch.tick()
    status.words[PART] = 0
    return parts
