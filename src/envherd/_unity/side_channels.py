"""Side channels stay in the caller. This carries their messages to and from the players."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mlagents_envs.side_channel import IncomingMessage, SideChannel
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel

# The bytes of a channel's id, and what was sent on it.
Message = tuple[bytes, bytes]
SideChannels = Sequence[Any] | Callable[[int], Sequence[Any]]


def _setting(channel: Any, data: bytes) -> Hashable | None:
    """What a message sets, if its channel is one whose messages are known to be settings."""
    if isinstance(channel, EngineConfigurationChannel):
        return int(IncomingMessage(data).read_int32())
    if isinstance(channel, EnvironmentParametersChannel | FloatPropertiesChannel):
        return str(IncomingMessage(data).read_string())
    return None


def _by_id(channels: Any) -> dict[bytes, Any]:
    if not isinstance(channels, Sequence) or not all(isinstance(channel, SideChannel) for channel in channels):
        raise TypeError(
            f"side_channels must be a list of SideChannels, or a function from an env's index to one, got {channels!r}"
        )
    by_id = {channel.channel_id.bytes: channel for channel in channels}
    if len(by_id) < len(channels):
        raise ValueError(f"an env's side channels must have different ids, got {[c.channel_id for c in channels]}")
    return by_id


class SideChannelRouter:
    """A channel that several envs have sends to each of them, and hears from each."""

    def __init__(self, given: SideChannels, count: int) -> None:
        self.channels = [_by_id(given(env) if callable(given) else given) for env in range(count)]
        self._outboxes: list[list[Message]] = [[] for _ in range(count)]
        self._settings: list[dict[Hashable, Message]] = [{} for _ in range(count)]
        self._started = [False] * count

    def ids(self, env: int) -> list[uuid.UUID]:
        return [channel.channel_id for channel in self.channels[env].values()]

    def take(self, env: int) -> list[Message]:
        """The messages that wait to go to an env."""
        for key, channel in self.channels[env].items():
            if channel.message_queue:
                messages = [(key, bytes(data)) for data in channel.message_queue]
                channel.message_queue = []
                for channels, outbox in zip(self.channels, self._outboxes, strict=True):
                    if channels.get(key) is channel:
                        outbox += messages
        messages = self._outboxes[env]
        self._outboxes[env] = []
        return messages

    def arrived(self, env: int, messages: list[Message]) -> None:
        """Note what a player has been told, as far as its successor must be told the same."""
        settings = self._settings[env]
        for number, (key, data) in enumerate(messages):
            setting = _setting(self.channels[env][key], data)
            if setting is not None:
                settings[key, setting] = key, data
            elif not self._started[env]:
                settings[number] = key, data
        self._started[env] = True

    def settings(self, env: int) -> list[Message]:
        """The latest value of each setting, and all else that was sent with the first reset."""
        return list(self._settings[env].values())

    def deliver(self, env: int, messages: list[Message]) -> None:
        for key, data in messages:
            self.channels[env][key].on_message_received(IncomingMessage(data))
