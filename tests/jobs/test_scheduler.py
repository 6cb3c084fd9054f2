"""The scheduler of all front ends, in process, against workers that the test moves by hand."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from envherd._jobs.scheduler import Scheduler, Slot
from envherd._runtime.diagnostics.failure import Failure, Kind
from envherd._runtime.ipc.channel import ERROR, REPLY
from envherd._runtime.serialization.exceptions import Place
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import PendingRequests, Request

CRASH = Failure(Kind.CRASHED, 0, 1, "", Place("a job"), False)


class Process:
    def __init__(self):
        self.unread = deque()
        self.carried_out = []
        self.is_large = False

    def send(self, kind, request_id, payload):
        self.unread.append((request_id, payload))


class Group:
    """What a scheduler uses of a `WorkerGroup`, and the moves of its workers."""

    def __init__(self, count):
        self.workers = [WorkerHandle(index, "", b"") for index in range(count)]
        self.requests = PendingRequests(self.workers)
        self.memory_limit = SimpleNamespace(is_passed=lambda worker: worker.process.is_large)
        self.revision = 0
        self.refusal = None
        self.processes = []
        self.replaced_for_size = 0
        for worker in self.workers:
            worker.exception = lambda _: CRASH
            self.renew(worker)
            self.start(worker)

    def renew(self, worker):
        assert not worker.requests, "the new process would be sent the requests of the old one"
        worker.process = Process()
        worker.inbox = {}
        worker.ready = False
        worker.failure = None
        self.processes.append(worker.process)

    def replace_large(self, worker):
        self.replaced_for_size += 1
        self.renew(worker)

    def restart(self, worker, failure):
        if self.refusal is None:
            self.renew(worker)
        return self.refusal

    def start(self, worker):
        worker.ready = True
        self.revision += 1

    def answer(self, worker, kind=REPLY):
        if worker.process.unread and worker.failure is None:
            request_id, job = worker.process.unread.popleft()
            worker.process.carried_out.append(job)
            worker.inbox[request_id] = kind, job

    def crash(self, worker):
        worker.failure = CRASH
        self.revision += 1


class Names(Scheduler):
    """A job is a name. One that begins with "fresh" needs a fresh process. A lost job is given up."""

    def __init__(self, workers, jobs, max_jobs=None):
        group = Group(workers)
        super().__init__(group, map(Slot, group.workers), max_jobs)
        self.queue = deque(jobs)
        self.done = []
        self.given_up = []

    def next_job(self, slot):
        return self.queue.popleft() if self.queue else None

    def put_back(self, job):
        self.queue.appendleft(job)

    def needs_fresh_process(self, slot, job):
        return job.startswith("fresh")

    def begin(self, slot, job):
        assert slot.worker.ready and slot.worker.failure is None
        self.group.requests.submit(Request(slot.worker, self.group.requests.new_id(), job))

    def answered(self, slot, answer):
        assert answer == slot.jobs[0]
        self.done.append(answer)
        self.finish(slot)

    def lost(self, slot, job, failure):
        self.given_up += [job] if job else []
        self.restart_or_retire(slot, failure, "the test goes on with %d workers")

    def turn(self):
        """Returns what each slot then holds."""
        self.collect()
        self.hand_out()
        return [list(slot.jobs) for slot in self.slots]


def test_jobs_are_dealt_round_in_order_and_the_emptiest_slot_goes_first():
    names = Names(2, "abcdef")
    for slot in names.slots:
        slot.capacity = 2
    assert names.turn() == [["a", "c"], ["b", "d"]]
    first, second = names.group.workers
    for worker in (first, second, second):
        names.group.answer(worker)
    assert names.turn() == [["c", "f"], ["e"]]


def test_a_loss_costs_only_the_job_at_work_and_an_earlier_answer_counts():
    names = Names(1, "abcde")
    names.slots[0].capacity = 4
    names.turn()
    (worker,) = names.group.workers
    names.group.answer(worker)
    names.group.crash(worker)
    assert names.turn() == [[]]
    assert (names.done, names.given_up, list(names.queue)) == (["a"], ["b"], ["c", "d", "e"])
    assert names.awaited() == [worker]


def test_a_fresh_job_takes_an_unused_process_and_else_reserves_a_slot_without_holding_others_up():
    names = Names(2, ["a"])
    group = names.group
    first, second = group.workers
    names.turn()
    group.answer(first)
    names.queue += ["fresh 1"]
    assert names.turn() == [[], ["fresh 1"]]
    assert len(group.processes) == 2
    group.answer(second)
    names.queue += ["fresh 2", "b"]
    assert names.turn() == [["fresh 2"], ["b"]]
    assert [slot.is_reserved for slot in names.slots] == [True, False]
    group.crash(first)
    assert names.turn() == [[], ["b"]]
    assert (names.given_up, list(names.queue)) == ([], ["fresh 2"])


def test_a_worker_that_may_not_restart_leaves_its_jobs_to_the_others(caplog):
    names = Names(2, [])
    names.group.refusal = "It had used up max_restarts=0."
    names.group.crash(names.group.workers[0])
    names.queue += "ab"
    assert names.turn() == [["a"]]
    assert "goes on with 1 workers" in caplog.text and "used up" in caplog.text


def test_a_large_process_gets_no_more_jobs_and_is_replaced_once_it_has_none():
    names = Names(1, "abc")
    names.slots[0].capacity = 2
    (worker,) = names.group.workers
    worker.process.is_large = True
    names.turn()
    names.group.answer(worker)
    assert (names.turn(), names.group.replaced_for_size) == ([["b"]], 0)
    names.group.answer(worker)
    assert (names.turn(), names.group.replaced_for_size) == ([[]], 1)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_workers_do_each_job_ends_once_and_in_a_process_that_may_have_it(seed):
    chance = random.Random(seed)
    jobs = [f"{'fresh' if seed % 2 and chance.random() < 0.3 else 'job'} {number}" for number in range(60)]
    max_jobs = chance.choice([1, 3, 100])
    names = Names(3, jobs, max_jobs)
    group = names.group
    faults = 0
    for _ in range(20_000):
        slot = chance.choice(names.slots)
        worker = slot.worker
        move = chance.random()
        if move < 0.02:
            faults += 1
            group.crash(worker)
        elif move < 0.04:
            faults += 1
            group.answer(worker, ERROR)
        elif move < 0.06:
            worker.process.is_large = True
        elif move < 0.2:
            slot.capacity = 1 if seed % 2 else chance.randint(1, 4)
            group.start(worker)
        elif move < 0.7:
            group.answer(worker)
        elif not any(names.turn()) and not names.queue:
            break
    assert Counter(names.done + names.given_up) == Counter(jobs)
    assert len(names.given_up) <= faults
    for process in group.processes:
        assert len(process.carried_out) <= max_jobs
        assert not any(job.startswith("fresh") for job in process.carried_out[1:])
