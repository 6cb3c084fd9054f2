"""The table of pending requests, and the group's wait on it, on a fake back end."""

import signal

import pytest
from fakes import FakeBackend

import envherd
from envherd._runtime.diagnostics.failure import Kind
from envherd._runtime.options import Options
from envherd._runtime.supervision import group as module
from envherd._runtime.supervision.requests import Request


@pytest.fixture
def backend(monkeypatch):
    fake = FakeBackend()
    monkeypatch.setattr(module, "open_backend", lambda *_, **__: fake)
    return fake


def asked(count, max_busy=None, **options):
    group = module.WorkerGroup(Options(inherit="none", **options), [], successor=lambda worker: b"")
    group.start([b""] * count)
    group.requests.max_busy = max_busy
    requests = [group.requests.submit(Request(worker, group.requests.new_id(), b"")) for worker in group.workers]
    return group, requests


def answer(request):
    return lambda: request.worker.process.answer(request.id, b"%d" % request.id)


def test_a_wait_ends_at_its_count_and_a_deadline_loses_nothing(backend):
    group, requests = asked(3)
    backend.script += [answer(requests[2]), answer(requests[0])]
    assert group.wait(requests, 1)
    assert [request.answer for request in requests] == [None, None, b"3"]
    assert not group.wait(requests, deadline=0)
    assert [request.pending for request in requests] == [False, True, False]
    backend.script.append(answer(requests[1]))
    assert group.wait(requests) and [request.answer for request in requests] == [b"1", b"2", b"3"]


def test_a_lost_workers_requests_go_to_its_successor_until_the_restarts_run_out(backend):
    group, (request,) = asked(1, max_restarts=1)
    first = request.worker.process
    backend.script += [first.die, lambda: request.worker.process.die()]
    with pytest.raises(envherd.WorkerCrashed, match="used up max_restarts=1"):
        group.wait([request])
    assert request.worker.process is not first and request.worker.process.received == [request.id]
    assert not request.pending


def test_an_exception_restarts_only_a_request_that_asks_for_it(backend):
    group, (plain, fragile) = asked(2, max_restarts=1)
    fragile.restart_on_error = True
    for request in (plain, fragile):
        request.worker.process.fail(request.id, KeyError("level"))
    with pytest.raises(KeyError):
        group.wait([plain])
    backend.script.append(answer(fragile))
    assert group.wait([fragile]) and [worker.restarts for worker in group.workers] == [0, 1]


def test_requests_are_held_back_in_order_and_a_cancelled_one_is_never_sent(backend):
    group, requests = asked(3, max_busy=1)
    assert [worker.process.received for worker in group.workers] == [[1], [], []]
    group.requests.cancel([requests[1]])
    answer(requests[0])()
    group.requests.release()
    assert [worker.process.received for worker in group.workers] == [[1], [], [3]]


def test_a_timeout_is_raised_as_one_although_the_answer_comes_just_after(backend, monkeypatch):
    group, (request,) = asked(1, timeout=1)
    group.supervise()
    request.worker.failure = request.worker.failure_now(Kind.TIMED_OUT, limit=1)
    monkeypatch.setattr(backend, "refresh", answer(request), raising=False)
    with pytest.raises(envherd.WorkerTimeout):
        group.restart_or_raise(request)


def interrupt_after_the_next_send(process):
    def send(*message):
        del process.send
        process.send(*message)
        signal.raise_signal(signal.SIGINT)

    process.send = send


@pytest.mark.parametrize("max_busy", [None, 1])
def test_a_request_that_ctrl_c_follows_counts_as_sent(backend, max_busy):
    group, (first,) = asked(1, max_busy)
    process = first.worker.process
    second = Request(first.worker, group.requests.new_id(), b"")
    interrupt_after_the_next_send(process)
    with pytest.raises(KeyboardInterrupt):
        group.requests.submit(second)
    group.requests.release()
    assert process.last_sent == second.id and process.received == [first.id, second.id]


def test_a_request_that_was_held_back_is_sent_once_despite_ctrl_c(backend):
    group, (first, second) = asked(2, max_busy=1)
    interrupt_after_the_next_send(second.worker.process)
    backend.script += [answer(first), answer(second)]
    with pytest.raises(KeyboardInterrupt):
        group.wait([first, second])
    assert group.wait([second])
    group.requests.release()
    assert second.worker.process.received == [second.id]
