"""The caller's end of a local worker's channel."""

import mmap
import socket
from collections import deque

from envherd._runtime.backends.local.backend import _LocalProcess
from envherd._runtime.ipc import channel
from envherd._runtime.ipc.status import DONE


def test_a_late_lockstep_answer_is_fenced_where_loads_may_be_reordered(monkeypatch):
    fenced = []
    monkeypatch.setattr(channel, "WEAK_ORDER", True)
    monkeypatch.setattr(channel, "fence", lambda: fenced.append(dict(process.inbox)))
    with socket.socket() as wakeup:
        process = _LocalProcess(mmap.mmap(-1, channel.memory_size(128)), 128, wakeup, deque())
        process.awaited_signal = process.status.words[DONE] = 5
        assert process.drain() and process.inbox == {5: (channel.REPLY, b"")}
    assert fenced == [{}]
