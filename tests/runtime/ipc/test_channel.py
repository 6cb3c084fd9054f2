"""The channel by itself: both ends in one process, with a ring small enough to wrap at every offset."""

import mmap
import random
import socket
from collections import deque

import pytest

from envherd._runtime.ipc import channel


@pytest.mark.parametrize("weak_order", [False, True])
def test_messages_of_any_size_arrive_whole_and_in_order(weak_order, monkeypatch):
    monkeypatch.setattr(channel, "WEAK_ORDER", weak_order)
    memory, sockets, notices = mmap.mmap(-1, channel.memory_size(101)), socket.socketpair(), deque()
    caller, worker = channel.Channel(memory, 101, sockets[0], notices), channel.Channel(memory, 101, sockets[1], None)
    rng, sent, warned = random.Random(0), {}, []
    with sockets[0], sockets[1]:
        for number in range(1, 3000):
            payload = rng.randbytes(rng.choice([0, 1, 20, 67, 84, 85, 300]))
            if rng.random() < 0.1:
                worker.send(channel.WARNING, 0, payload)
                warned.append(payload)
                continue
            sent[number] = channel.REPLY, payload
            if rng.random() < 0.5:
                worker.send(channel.REPLY, number, payload)
            else:
                worker.send_parts(channel.REPLY, number, [payload[:5], b"", memoryview(payload)[5:]])
            for _ in range(rng.randrange(9)):
                rng.choice([caller.drain, worker.flush])()
            assert caller.inbox.get(number, sent[number]) == sent[number]
        while caller.drain() | worker.flush():
            pass
    assert list(caller.inbox.items()) == list(sent.items())
    assert [payload for _, _, payload in notices] == warned
