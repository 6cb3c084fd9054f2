"""The shares of time, and the advice."""

import time

import numpy as np
import pytest
from test_collector import cartpole

import envherd
from envherd._collector.plan import Times
from envherd._collector.timing import Window, gains


def sleepy(weights):
    def act(observations):
        time.sleep(0.002)
        return np.zeros(len(observations), int)

    return act


@pytest.mark.parametrize(
    "options", [{}, {"policy_in": "caller"}, {"policy_in": "caller", "first_ready": True, "lag": 1}], ids=str
)
def test_the_shares_account_for_what_was_slept(options):
    with envherd.Collector([cartpole] * 2, sleepy, steps=10, num_workers=1, **options) as collector:
        assert collector.stats().policy == 0
        began = time.perf_counter()
        collector.collect()
        collector.set_reset_options(None)  # now nothing is collected
        time.sleep(0.1)
        stats = collector.stats()
        whole = time.perf_counter() - began
    assert stats.policy + stats.envs + stats.learner == pytest.approx(1)
    assert stats.policy >= 0.02 / whole and stats.learner >= 0.1 / whole and stats.envs > 0
    assert stats.rows_per_call == stats.as_dict()["envherd/rows_per_call"]
    assert 1 <= stats.rows_per_call <= 2 if options.get("first_ready") else stats.rows_per_call == 2
    assert " rows a call" in repr(stats) and stats[0].steps >= 20


def window(collecting, policy, busy, learning=0.0, computing=0.0):
    times = Times(collecting, policy, calls=100, rows=100 * len(busy))
    return Window(collecting + learning, learning, computing, times, busy, max(busy))


@pytest.mark.parametrize(
    ("seen", "first_ready", "worth_saying"),
    [
        (window(10, 0.5, [2] * 8), False, ["first_ready=True"]),
        (window(10, 0.5, [2] * 8, computing=8), False, []),
        (window(10, 0.5, [2] * 8, learning=20), False, []),
        (window(10, 4, [2] * 8), False, []),
        (window(10, 0.5, [9] + [1] * 7), False, []),
        (window(10, 0.5, [9] + [1] * 7), True, ["rollouts=8"]),
        (window(10, 0.5, [9] * 8), True, []),
        (window(10, 0.5, [9] * 8, learning=10), True, ["lag=1"]),
        (window(10, 0.5, [9] * 8, learning=10, computing=15), True, []),
    ],
)
def test_only_a_change_that_doubles_the_rate_is_named(seen, first_ready, worth_saying):
    found = gains(seen, lag=0, in_caller=True, first_ready=first_ready, by_rollouts=False)
    assert [change for change, gain in found.items() if gain >= 1.9] == worth_saying


def test_the_log_names_a_change_once(caplog, monkeypatch):
    monkeypatch.setattr("envherd._collector.timing._LEAST_SECONDS", 0)
    monkeypatch.setattr("envherd._collector.timing._WORTH_SAYING", 0)
    with envherd.Collector([cartpole], sleepy, steps=2, policy_in="caller", num_workers=1) as collector:
        for _ in range(12):
            collector.collect()
    assert ["with first_ready=True, your loop" in record.getMessage() for record in caplog.records] == [True]
