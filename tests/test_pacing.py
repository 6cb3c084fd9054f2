"""When the policy gets one batch, and when two halves."""

import pytest

from envherd._pacing import PolicyTimes


def settled_rows(policy_seconds, step_seconds, first_call=0.0):
    times = PolicyTimes()
    seen = set()
    for _ in range(60):
        rows = times.pace(8, step_seconds if isinstance(step_seconds, list) else [step_seconds] * 8).rows
        times.note(rows, policy_seconds(rows) + (0 if rows in seen else first_call))
        seen.add(rows)
    return rows


@pytest.mark.parametrize("first_call", [0.0, 30.0], ids=["eager", "compiled for each shape"])
@pytest.mark.parametrize(
    ("policy_seconds", "step_seconds", "rows"),
    [
        (lambda rows: 0.005, 0.0001, 8),
        (lambda rows: 0.005, 0.002, 8),
        (lambda rows: 0.005, [0.002] * 7 + [0.02], 4),
        (lambda rows: 0.005, 0.01, 4),
        (lambda rows: 0.001 * rows, 0.002, 4),
        (lambda rows: 0.00001, 0.0001, 8),
    ],
)
def test_batches_are_halved_only_where_that_is_faster(policy_seconds, step_seconds, rows, first_call):
    assert settled_rows(policy_seconds, step_seconds, first_call) == rows
