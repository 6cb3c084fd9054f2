"""The watchdog, on a fake back end. The tests say what time it is."""

import pytest
from fakes import FakeBackend, ready_worker

from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Kind
from envherd._runtime.ipc.status import BEAT, ITEM, PART, STEPS
from envherd._runtime.options import Options
from envherd._runtime.supervision.limits.watchdog import Watchdog


def watched(**options):
    backend, worker = FakeBackend(), ready_worker()
    worker.process.last_sent = 1
    watchdog = Watchdog(backend, Options(**options))
    return backend, worker, lambda now: watchdog.look([worker], now)


def test_it_warns_once_and_then_kills_but_never_early():
    backend, worker, look = watched(warn_after=2, timeout=5)
    assert look(100) == look(102) == []
    (slow,) = look(102.1)
    assert slow.kind is Kind.SLOW and "sim.py" in messages.describe(slow)
    assert look(105) == [] and worker.failure is None and not backend.stopped
    look(105.1)
    assert (worker.failure.kind, worker.failure.limit, backend.stopped) == (Kind.TIMED_OUT, 5, [worker.process])


@pytest.mark.parametrize("counter", [BEAT, ITEM, STEPS])
def test_progress_starts_the_clock_again(counter):
    _, worker, look = watched(timeout=5)
    for now in range(0, 40, 4):
        worker.process.status.words[counter] += 1
        look(now)
    assert worker.failure is None
    look(41.1)
    assert worker.failure.kind is Kind.TIMED_OUT


def test_a_worker_that_has_answered_is_never_late():
    _, worker, look = watched(timeout=5)
    look(0)
    worker.process.answer(1)
    assert look(1000) == [] and worker.failure is None


def test_a_start_is_timed_from_the_spawn_against_its_own_limit():
    _, worker, look = watched(timeout=1, start_timeout=10)
    worker.ready, worker.spawned = False, 50
    look(59)
    assert worker.failure is None
    look(60.1)
    assert "start_timeout=10" in messages.headline(worker.failure)


def test_each_step_of_a_replay_is_timed_as_a_step_and_the_rest_of_the_start_anew():
    _, worker, look = watched(timeout=5, start_timeout=10)
    worker.ready, words = False, worker.process.status.words
    for now in range(0, 40, 4):
        words[PART], words[BEAT] = words[PART] + 1, words[BEAT] + 1
        look(now)
    words[PART] = 0
    look(40), look(49.9)
    assert worker.failure is None
    look(50.1)
    assert "start_timeout=10" in messages.headline(worker.failure)
