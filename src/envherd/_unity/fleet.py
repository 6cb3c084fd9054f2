"""The caller's side of the players: one request at a time for each, answered in any order."""

from __future__ import annotations

import dataclasses
import mmap
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.flights import Flights
from envherd._runtime.group import Group, recipe
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.memory import Block
from envherd._runtime.options import Options
from envherd._runtime.reports import Failure
from envherd._runtime.worker import Worker
from envherd._unity.launch import TAIL_SIZE, Launch
from envherd._unity.mail import Mail, Message, SideChannels
from envherd._unity.service import PlayerService
from envherd._unity.steps import Cast, UnityStep
from envherd._vector import checks

# gRPC's handlers for fork would run, and complain, when a worker starts its player.
_QUIET_GRPC = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
_RING_SIZE = 1 << 20  # visual observations are float32

# Given a worker and its failure, a reason not to restart it although `max_restarts` would.
Veto = Callable[[Worker, Failure], str | None]


def _quieted(options: Options) -> Options:
    if callable(options.env_vars):
        return dataclasses.replace(options, env_vars=lambda index: _QUIET_GRPC | options.variables_for(index))
    return dataclasses.replace(options, env_vars=_QUIET_GRPC | options.variables_for(0))


class _Request(NamedTuple):
    messages: list[Message]
    resetting: bool


class Fleet(Flights[_Request]):
    """Worker `i` holds the player of env `i`.

    Attributes:
        specs: of every behavior that some player has shown so far.
    """

    def __init__(self, launch: Launch, channels: SideChannels, options: Options, veto: Veto | None = None) -> None:
        envs = range(launch.num_envs)
        self.specs: dict[str, Any] = {}
        self.mail = Mail(channels, len(envs))
        self._launch, self._veto = launch, veto
        self._casts = [Cast(env) for env in envs]
        self._heard: deque[tuple[int, list[Message]]] = deque()  # for the side channels, by env
        self._landed: dict[int, UnityStep] = {}
        self._unreported: set[int] = set()  # restarts that came to light in steps which a reset discarded
        super().__init__(group := Group(_quieted(options), [], _RING_SIZE))
        self._block: Block | None = None
        self._tails: mmap.mmap | bytes = b""
        try:
            group.start([self._recipe(env, launch.seed + env) for env in envs], [f"env {env}" for env in envs])
            if group.shares_memory:  # so that a player's last words can be read when its worker is gone
                self._block, self._tails = group.share(len(envs) * TAIL_SIZE)
                tag = group.send_calls(group.workers, "share_output", [(self._block,)] * len(envs))
                group.gather(group.workers, tag)
        except BaseException:
            group.close()
            raise

    def _recipe(self, env: int, seed: int) -> bytes:
        return recipe(PlayerService, self._launch, int(seed), self.mail.ids(env), self.mail.settings(env), self._block)

    def _revive(self, worker: Worker) -> bytes:
        entropy = [self._launch.seed % 2**32, worker.index, worker.restarts + 1]
        return self._recipe(worker.index, np.random.SeedSequence(entropy).generate_state(1)[0] % 2**31)

    def takes_analytics(self) -> bool:
        """Whether the first player knows the trainer's analytics channel."""
        first = self.group.workers[:1]
        answers = self.group.gather(first, self.group.send_calls(first, "takes_analytics", [()]))
        return bool(answers and pickling.loads(answers[0]))

    @property
    def out(self) -> set[int]:
        """The envs that have been sent something, and not yet received."""
        return {*(worker.index for worker, _ in self.flying.values()), *self._landed}

    def _request(self, env: int, actions: dict[str, Any] | None) -> None:
        messages = self.mail.take(env)
        self.launch(self.group.workers[env], pickle.dumps((actions, messages), 5), _Request(messages, actions is None))

    def reset(self) -> list[UnityStep]:
        """Reset every env. Steps in flight are finished first, so that their side channel messages arrive."""
        if self._launch.file_name is not None:  # the Editor may only be paused, and would not connect again
            self.group.recover(self._revive)
        self._unreported.update(step.env_id for step in self.recv(len(self.out)) if step.worker_restarted)
        with uninterrupted():
            for env in range(len(self._casts)):
                self._request(env, None)
        steps = self.recv(len(self._casts))
        while self._unreported:
            steps[self._unreported.pop()].worker_restarted = True
        return steps

    def send(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self.group.check_open()
        checks.check_unsent(envs, self.out)
        checked = [self._casts[env].checked(each, self.specs) for env, each in zip(envs, actions, strict=True)]
        with uninterrupted():
            for env, each in zip(envs, checked, strict=True):
                self._request(env, each)

    def recv(self, min_envs: int, timeout: float | None = None) -> list[UnityStep]:
        """Every step that is ready, once `min_envs` are, in the order of their envs."""
        try:
            self.wait(lambda: len(self._landed) >= min_envs, timeout)
        finally:
            while self._heard:
                self.mail.deliver(*self._heard.popleft())
        landed, self._landed = self._landed, {}
        return [landed[env] for env in sorted(landed)]

    def land(self, worker: Worker, note: _Request, answer: Payload) -> None:
        env = worker.index
        steps, messages, specs, restarted = pickle.loads(answer)
        self.specs.update(specs)
        self.mail.arrived(env, note.messages)
        self._heard.append((env, messages))
        step, cast = UnityStep(steps), self._casts[env]
        step.env_id, step.worker_restarted = env, restarted
        if note.resetting:
            cast.clear()
        elif restarted:
            cast.interrupt(step, self.specs)
        cast.note(step, answer)
        self._landed[env] = step

    def mend(self, worker: Worker, tag: int) -> None:
        env, failure = worker.index, worker.trouble(tag)
        assert failure is not None
        if failure.raised is None and self._launch.file_name is not None:
            printed = self._tails[env * TAIL_SIZE : (env + 1) * TAIL_SIZE]
            failure = dataclasses.replace(failure, advice=f"{self._launch.quote(env, printed)}\n  {failure.advice}")
        remark = self._veto(worker, failure) if self._veto else None
        if remark is None:
            remark = self.group.restart(worker, failure, self._revive, tag)
        if remark is not None:
            raise failure.error(remark=remark)
