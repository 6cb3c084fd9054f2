"""The service that a worker runs for one player."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable
from typing import Any

from mlagents_envs.side_channel import SideChannel

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.memory import Block
from envherd._runtime.ipc.status import STEPS
from envherd._runtime.worker.identity import worker_info
from envherd._runtime.worker.serving import current_status
from envherd._unity.launch import TAIL_SIZE, Launch, Tail
from envherd._unity.side_channels import Message

_EDITOR_PORT = 5004


class _Relay(SideChannel):  # type: ignore[misc]
    """Stands for a side channel that lives in the caller."""

    def __init__(self, channel_id: uuid.UUID, received: list[Message]) -> None:
        super().__init__(channel_id)
        self._received = received

    def on_message_received(self, msg: Any) -> None:
        self._received.append((self.channel_id.bytes, bytes(msg.get_raw_bytes())))


class PlayerService:
    """A request is a pickle of the actions (None for a reset) and the messages to send.

    A reply is a pickle of the steps by behavior, the messages received, the specs if there are new ones,
    and whether this is the first reply since a restart.
    """

    def __init__(
        self, launch: Launch, seed: int, channel_ids: list[uuid.UUID], settings: list[Message], tails: Block | None
    ) -> None:
        from envherd._unity.player import UnityPlayer  # here, so that the caller need not load gRPC

        me = worker_info()
        assert me is not None
        self._status = current_status()
        self._status.noun = "env"
        self._status.item = me.index
        self._status.stage = "the start of its player"
        self._restarted = me.restarts > 0
        self._received: list[Message] = []
        self._relays = {each.bytes: _Relay(each, self._received) for each in channel_ids}
        self._known = 0
        if launch.base_port is not None:
            port = launch.base_port + me.index
        else:
            port = _EDITOR_PORT if launch.file_name is None else me.free_port()
        self._env = me.index
        self._tail = Tail()
        if tails is not None:
            self.share_output(tails)
        self._player = UnityPlayer(launch, me.index, port, seed, list(self._relays.values()), self._tail)
        self._queue(settings)

    def share_output(self, tails: Block) -> None:
        self._tail.move(memoryview(tails.open())[self._env * TAIL_SIZE : (self._env + 1) * TAIL_SIZE])

    def _queue(self, messages: list[Message]) -> None:
        for channel, data in messages:
            self._relays[channel].message_queue.append(data)

    def takes_analytics(self) -> bool:
        return bool(self._player.academy_capabilities.trainingAnalytics)

    def handle(self, request: Payload) -> bytes:
        actions, messages = pickle.loads(request)
        self._queue(messages)
        player = self._player
        restarted = self._restarted
        if actions is None or restarted:  # the actions were for agents that are gone
            self._status.stage = "reset"
            player.watched(player.reset)
        else:
            self._status.stage = "step"
            for behavior, action in actions.items():
                player.set_actions(behavior, action)
            player.watched(player.step)
            self._status.words[STEPS] += 1
        specs = player.behavior_specs
        steps = {behavior: player.get_steps(behavior) for behavior in specs}
        reply = pickle.dumps((steps, self._received, dict(specs) if len(specs) > self._known else {}, restarted), 5)
        self._received.clear()
        self._known = len(specs)
        self._restarted = False
        return reply

    def closers(self) -> list[Callable[[], object]]:
        return [self._player.close]
