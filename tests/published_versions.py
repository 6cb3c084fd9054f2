"""What every back end must do with the versions that a group publishes."""

import contextlib

import pytest

from envherd._runtime.ipc.broadcast import LARGE, VersionGone
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.worker.serving import current_session


class Reader:
    def last_byte(self, version, newest):
        session = current_session()
        session.wait_until(lambda: session.broadcast.version >= newest)
        return session.broadcast.read_version(version)[-1]

    def closers(self):
        return []


def check_kept_versions(options):
    group = WorkerGroup(options, [])
    with contextlib.closing(group):
        workers = group.start([service_spec(Reader)])
        for version, size in enumerate([10, LARGE, 10, 200_000, LARGE], start=1):
            assert group.publish([bytes(size), bytes([version])], keep=[1, 2, 4]) == version
        for _ in range(2):
            for version in (1, 2, 4, 5):
                assert group.call(workers, "last_byte", version, 5) == [version]
                assert group.read_published(version)[-1] == version
            with pytest.raises(VersionGone):
                group.call(workers, "last_byte", 3, 5)
            with pytest.raises(VersionGone):
                group.read_published(3)
            group.renew(workers[0])  # a later process finds the same
