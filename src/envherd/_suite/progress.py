"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

# Takes the number of episodes that are done, and the words to go beside it.
Show = Callable[[int, str], None]
_ESTIMATE_SECONDS = 3600  # over Rich's own half a minute, a slow simulator may finish no episode


def _is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", bool)())


@contextlib.contextmanager
def progress_bar(wanted: bool, total: int, done: int, words: str) -> Iterator[Show]:
    """Draws on stderr, if that is a terminal."""
    # Imported here, so that workers do not load Rich.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, force_jupyter=False)
    if not (wanted and _is_terminal(sys.stderr) and not console.is_dumb_terminal):
        yield lambda done, words: None
        return
    bar = Progress(
        BarColumn(30),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=_ESTIMATE_SECONDS,
        # Rich prints above the bar what it redirects, which must not take a piped stdout away from its pipe.
        redirect_stdout=_is_terminal(sys.stdout),
    )
    row = bar.add_task(words, total=total, completed=done)
    with bar:
        yield lambda done, words: bar.update(row, completed=done, description=words)
