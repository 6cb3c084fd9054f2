"""The restart policy, and the seeds that restarts get."""

import dataclasses

from fakes import ready_worker

from envherd._runtime.diagnostics.failure import Kind
from envherd._runtime.options import Options
from envherd._runtime.supervision.limits.restarts import RestartPolicy
from envherd._runtime.worker.randomness.seeding import derive_seed


def refusal(worker, now=0, tries=0, failure=None, **options):
    return RestartPolicy(Options(**options)).refusal(worker, failure or worker.failure_now(Kind.CRASHED), now, tries)


def test_restarts_count_within_the_window():
    worker = ready_worker()
    assert "pass max_restarts=" in refusal(worker)
    worker.restart_times += [10, 20]
    assert refusal(worker, 1000, max_restarts=3) is None
    assert refusal(worker, 1000, max_restarts=2) == "It had used up max_restarts=2."
    assert "restart_window=30" in refusal(worker, 40, max_restarts=2, restart_window=30)
    assert refusal(worker, 40.1, max_restarts=2, restart_window=30) is None


def test_work_that_always_fails_ends_whatever_the_window():
    assert refusal(ready_worker(), tries=1, max_restarts=2, restart_window=1) is None
    assert refusal(ready_worker(), tries=2, max_restarts=2, restart_window=1) == "It had used up max_restarts=2."


def test_a_failure_that_a_restart_would_not_help_gets_none():
    worker = ready_worker()
    failure = worker.failure_now(Kind.RAISED)
    failure = dataclasses.replace(failure, place=failure.place._replace(restart_helps=False))
    assert refusal(worker, failure=failure, max_restarts=9) == ""


def test_derived_seeds_are_those_of_the_first_release():
    assert (derive_seed(7, 2, 1), derive_seed(7, spawn_key=(2, 1)), derive_seed(7, bits=64)) == (
        1060258595,
        2731737470,
        16920295385781661272,
    )
