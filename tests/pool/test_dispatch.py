"""Taking jobs back from a worker that holds several."""

import pytest
from support import wait_until

from envherd._pool.dispatch import DECLINED, HEADER, Dispatcher, is_taken_back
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


class Handing(Dispatcher):
    """Hands out the jobs in `again`, and reads no answer."""

    go_on = finished = raised = lost = None

    def next_job(self):
        return None

    def payload(self, job, request_id):
        return HEADER.pack(request_id, job, 0)


@pytest.mark.parametrize("times", [1, 2])
def test_a_job_that_was_taken_back_is_not_carried_out(times, tmp_path):
    group = WorkerGroup(Options(), [])
    try:
        group.start([service_spec(Recording, tmp_path)])
        group.call(group.workers, "carried_out")
        dispatcher = Handing(group)
        (queue,) = dispatcher.queues
        queue.depth = 4
        dispatcher.again.extend(range(4))
        dispatcher._fill(0.0)
        wait_until((tmp_path / "begun").exists)
        assert queue.worker.process.status.words[DONE] == queue.jobs[0].request.id
        for _ in range(times):
            dispatcher.take_back(queue)
        (tmp_path / "go on").touch()
        assert list(dispatcher.again) == [2, 3]
        assert group.call(group.workers, "carried_out") == [[0, 1]]
    finally:
        group.close()
