"""The caller's side of the players: one request at a time for each, answered in any order."""

from __future__ import annotations

import dataclasses
import functools
import mmap
import pickle
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.memory import Block
from envherd._runtime.options import Options
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.randomness.seeding import derive_seed
from envherd._unity.launch import TAIL_SIZE, Launch
from envherd._unity.service import PlayerService
from envherd._unity.side_channels import Message, SideChannelRouter, SideChannels
from envherd._unity.steps import ActiveAgents, UnityStep
from envherd._vector import checks

# gRPC's handlers for fork would run, and complain, when a worker starts its player.
_QUIET_GRPC = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
_RING_SIZE = 1 << 20  # visual observations are float32


def _quieted(options: Options) -> Options:
    if callable(options.env_vars):
        return dataclasses.replace(options, env_vars=lambda index: _QUIET_GRPC | options.variables_for(index))
    return dataclasses.replace(options, env_vars=_QUIET_GRPC | options.variables_for(0))


class Players:
    """Worker `i` holds the player of env `i`.

    Attributes:
        specs: of every behavior that some player has shown so far.
    """

    def __init__(self, launch: Launch, channels: SideChannels, options: Options) -> None:
        envs = range(launch.num_envs)
        self.specs: dict[str, Any] = {}
        self.router = SideChannelRouter(channels, len(envs))
        self._launch = launch
        self._in_flight: list[Request] = []
        self._agents = [ActiveAgents(env) for env in envs]
        self._heard: deque[tuple[int, list[Message]]] = deque()  # for the side channels, by env
        self._ready: dict[int, UnityStep] = {}
        self._unreported: set[int] = set()  # restarts that came to light in steps which a reset discarded
        group = WorkerGroup(_quieted(options), [], _RING_SIZE, successor=self._successor, annotate=self._quote_player)
        self.group = group
        self._block: Block | None = None
        self._tails: mmap.mmap | bytes = b""
        with group.closed_on_error():
            group.start([self._spec(env, launch.seed + env) for env in envs], [f"env {env}" for env in envs])
            if group.shares_memory:  # so that a player's last words can be read when its worker is gone
                self._block, self._tails = group.share(len(envs) * TAIL_SIZE)
                group.call(group.workers, "share_output", self._block)
        self._weak = weakref.proxy(self)  # the group must not keep its owner from being collected

    def _spec(self, env: int, seed: int) -> bytes:
        return service_spec(
            PlayerService, self._launch, int(seed), self.router.ids(env), self.router.settings(env), self._block
        )

    def _successor(self, worker: WorkerHandle) -> bytes:
        return self._spec(
            worker.index, derive_seed(self._launch.seed % 2**32, worker.index, worker.restarts + 1) % 2**31
        )

    def takes_analytics(self) -> bool:
        """Whether the first player knows the trainer's analytics channel."""
        return bool(self.group.call(self.group.workers[:1], "takes_analytics")[0])

    @property
    def out(self) -> set[int]:
        """The envs that have been sent something, and not yet received."""
        return {*(request.worker.index for request in self._in_flight if request.pending), *self._ready}

    def _request(self, env: int, actions: dict[str, Any] | None) -> None:
        messages = self.router.take(env)
        request = Request(self.group.workers[env], self.group.requests.new_id(), pickle.dumps((actions, messages), 5))
        request.restart_on_error = True
        request.on_answer = functools.partial(Players._take, self._weak, env, messages, actions is None)
        self._in_flight.append(self.group.requests.submit(request))

    def reset(self) -> list[UnityStep]:
        """Reset every env. Steps in flight are finished first, so that their side channel messages arrive."""
        if self._launch.file_name is not None:  # the Editor may only be paused, and would not connect again
            self.group.recover()
        self._unreported.update(step.env_id for step in self.recv(len(self.out)) if step.worker_restarted)
        with uninterrupted():
            for env in range(len(self._agents)):
                self._request(env, None)
        steps = self.recv(len(self._agents))
        while self._unreported:
            steps[self._unreported.pop()].worker_restarted = True
        return steps

    def send(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self.group.check_open()
        checks.check_unsent(envs, self.out)
        checked = [self._agents[env].checked(each, self.specs) for env, each in zip(envs, actions, strict=True)]
        with uninterrupted():
            for env, each in zip(envs, checked, strict=True):
                self._request(env, each)

    def recv(self, min_envs: int, timeout: float | None = None) -> list[UnityStep]:
        """Every step that is ready, once `min_envs` are, in the order of their envs."""
        self._in_flight = [request for request in self._in_flight if request.pending]
        try:
            self.group.wait_or_time_out("recv", self._in_flight, min_envs - len(self._ready), timeout)
        finally:
            while self._heard:
                self.router.deliver(*self._heard.popleft())
        ready = self._ready
        self._ready = {}
        return [ready[env] for env in sorted(ready)]

    def _take(self, env: int, sent: list[Message], resetting: bool, answer: Payload) -> None:
        steps, messages, specs, restarted = pickle.loads(answer)
        self.specs.update(specs)
        self.router.arrived(env, sent)
        self._heard.append((env, messages))
        step = UnityStep(steps)
        agents = self._agents[env]
        step.env_id = env
        step.worker_restarted = restarted
        if resetting:
            agents.clear()
        elif restarted:
            agents.interrupt(step, self.specs)
        agents.note(step, answer)
        self._ready[env] = step

    def _quote_player(self, failure: Failure) -> Failure:
        if failure.raised is not None or self._launch.file_name is None:
            return failure
        printed = self._tails[failure.worker * TAIL_SIZE : (failure.worker + 1) * TAIL_SIZE]
        return dataclasses.replace(failure, note=self._launch.quote(failure.worker, printed))
