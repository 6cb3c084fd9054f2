"""Whether a worker may be restarted once more."""

from __future__ import annotations

from envherd._runtime.options import Options
from envherd._runtime.reports import Failure
from envherd._runtime.worker import Worker

_MOST_START_FAILURES = 3


def refusal(worker: Worker, failure: Failure, options: Options, now: float, tries: int) -> str | None:
    """None if the worker may restart; otherwise the remark to add to its error, which may be empty.

    `tries` counts the restarts already spent on the request in hand. Whatever the window, a request
    that fails every time must end in its error.
    """
    times, window = worker.restart_times, options.restart_window
    while window is not None and times and times[0] < now - window:
        times.popleft()
    if not options.max_restarts:
        return "" if failure.raised or failure.starting else "To carry on after this, pass max_restarts=."
    if worker.start_failures >= _MOST_START_FAILURES:
        return f"It failed to start {worker.start_failures} times in a row, so it was not restarted again."
    if max(len(times), tries) >= options.max_restarts:
        within = f" within restart_window={window:g} seconds" if window and len(times) >= tries else ""
        return f"It had used up max_restarts={options.max_restarts}{within}."
    return None
