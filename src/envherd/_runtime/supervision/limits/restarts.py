"""The restart policy: whether a worker may be restarted once more."""

from __future__ import annotations

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import Options
from envherd._runtime.supervision.handle import WorkerHandle

# After a start that failed, the next waits for the first of these seconds, and each later one twice as long.
_FIRST_PAUSE = 0.25
_MAX_PAUSE = 30.0
_MAX_START_FAILURES = 8


class RestartPolicy:
    """Applies `max_restarts` and `restart_window`."""

    def __init__(self, options: Options) -> None:
        self._allowed = options.max_restarts
        self._window = options.restart_window

    def refusal(self, worker: WorkerHandle, failure: Failure, now: float, tries: int) -> str | None:
        """None if the worker may restart; otherwise the remark to add to its error, which may be empty.

        `tries` counts the restarts already spent on the work in hand. Whatever the window, work that fails
        every time must end in its error.
        """
        times = worker.restart_times
        window = self._window
        while window is not None and times and times[0] < now - window:
            times.popleft()
        if failure.death.final:
            return "No restart can help. Close these workers, and make new ones."
        if not failure.place.restart_helps:
            return ""
        if not self._allowed:
            is_an_error = failure.raised and not failure.lost_a_process
            return "" if is_an_error or failure.starting else "To carry on after this, pass max_restarts=."
        if max(len(times), tries) >= self._allowed:
            within = f" within restart_window={window:g} seconds" if window and len(times) >= tries else ""
            starts = f" It failed to start {worker.start_failures} times in a row." if worker.start_failures > 1 else ""
            return f"It had used up max_restarts={self._allowed}{within}.{starts}"
        if worker.start_failures >= _MAX_START_FAILURES:
            return f"It failed to start {worker.start_failures} times in a row, so it was not restarted again."
        return None

    def pause(self, worker: WorkerHandle) -> float:
        """The seconds that a worker's next process waits before it starts."""
        return min(_MAX_PAUSE, _FIRST_PAUSE * 2.0 ** (worker.start_failures - 1)) if worker.start_failures else 0.0
