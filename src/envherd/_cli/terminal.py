"""What the commands share towards the user: arguments, progress, and output that suits any console."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from envherd._cli.target import TargetError
from envherd.errors import ResourceLimitError

# Takes what is being done, and the share of the whole that is finished.
Advance = Callable[[str, float], None]


def seconds_above_zero(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"must be a number of seconds above 0, got {value:g}")
    return value


EnvArgument = Annotated[
    str, typer.Argument(metavar="ENV", help="A Gymnasium id, module:factory or file.py:factory.", show_default=False)
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Pass on what the env prints, logs and warns.")]
TimeoutOption = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="How long the env may be silent.", callback=seconds_above_zero),
]


def _console(stream: TextIO) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def output() -> Console:
    """The console for results. It reads no markup, so users' text stays text."""
    return _console(sys.stdout)


def say(console: Console, text: str, indent: int = 0, style: str | None = None) -> None:
    """Print prose, wrapped between words only. Lines that begin with a space are code, and stay whole."""
    for line in text.splitlines() or [""]:
        width = max(20, min(console.width, 100) - indent)
        rows = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        for row in [line] if line.startswith(" ") or not rows else rows:
            console.print(" " * indent * bool(row) + row, style=style, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


@contextlib.contextmanager
def working(verbose: bool = False) -> Iterator[Advance]:
    """Show progress on stderr, keep workers' output off stdout, and end the command if it cannot be done."""
    console = _console(sys.stderr)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    live = console.is_terminal and not console.is_dumb_terminal
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = progress.add_task("", total=1)

    def advance(doing: str, done: float) -> None:
        if not live and doing != progress.tasks[0].description:
            console.print(f"[{done:4.0%}] {doing}", soft_wrap=True)
        progress.update(task, description=doing, completed=done)

    try:
        with contextlib.ExitStack() as stack:
            if live:
                stack.enter_context(progress)
            sink = sys.stderr if verbose else stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stdout(sink))
            stack.enter_context(contextlib.redirect_stderr(sink))
            yield advance
    except (TargetError, ResourceLimitError) as error:
        say(console, f"envherd: {error}", style="red")
        raise typer.Exit(2) from None
