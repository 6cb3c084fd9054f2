"""Taking jobs back from a worker that holds several."""

import pytest
from support import wait_until

from envherd._jobs.send_ahead import DECLINED, HEADER, SendAheadScheduler, is_taken_back
from envherd._runtime.ipc.status import DONE
from envherd._runtime.options import Options
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.worker.serving import current_session


class Recording:
    """A service that notes the jobs that it carries out. Job 1 waits for a file."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []

    def handle(self, request):
        request_id, job, _ = HEADER.unpack(request)
        if is_taken_back(current_session(), request_id):
            return DECLINED
        self.jobs.append(job)
        if job == 1:
            (self.folder / "begun").touch()
            wait_until((self.folder / "go on").exists)
        return b"done"

    def carried_out(self):
        return self.jobs

    def closers(self):
        return []


class Handing(SendAheadScheduler):
    """Hands out the jobs in `again`, and reads no answer."""

    go_on = finished = raised = lost = None

    def new_job(self):
        return None

    def payload(self, job, request_id):
        return HEADER.pack(request_id, job, 0)


@pytest.mark.parametrize("times", [1, 2])
def test_a_job_that_was_taken_back_is_not_carried_out(times, tmp_path):
    group = WorkerGroup(Options(), [])
    try:
        group.start([service_spec(Recording, tmp_path)])
        group.call(group.workers, "carried_out")
        scheduler = Handing(group)
        (slot,) = scheduler.slots
        slot.capacity = 4
        scheduler.again.extend(range(4))
        scheduler.hand_out()
        wait_until((tmp_path / "begun").exists)
        assert slot.worker.process.status.words[DONE] == next(iter(slot.worker.requests))
        for _ in range(times):
            scheduler.take_back(slot)
        (tmp_path / "go on").touch()
        assert list(scheduler.again) == [2, 3]
        assert group.call(group.workers, "carried_out") == [[0, 1]]
    finally:
        group.close()
