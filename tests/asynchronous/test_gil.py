"""When a busy thread pauses for the event loop. The `async_envs` benchmark measures what that gains."""

import pytest

from envherd._async import gil


class Clock:
    def __init__(self):
        self.wall = 0.0
        self.processor = 0.0
        self.pauses = 0

    def perf_counter(self):
        return self.wall

    def thread_time(self):
        return self.processor

    def sleep(self, seconds):
        assert seconds > 0  # a sleep of no time keeps the core
        self.wall += seconds
        self.pauses += 1


@pytest.mark.parametrize(("share", "least", "most"), [(1.0, 30, 50), (0.5, 0, 0)])
def test_a_thread_pauses_every_few_milliseconds_unless_it_waits_anyway(monkeypatch, share, least, most):
    clock = Clock()
    monkeypatch.setattr(gil, "time", clock)
    pauses = gil.GilPauses()
    for _ in range(1000):  # 100 ms
        clock.wall += 0.0001
        clock.processor += 0.0001 * share
        pauses.pause_if_busy()
    assert least <= clock.pauses <= most
