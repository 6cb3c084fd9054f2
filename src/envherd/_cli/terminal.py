"""What the commands share towards the user: arguments, progress, and output that suits any console."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from envherd._cli.finding import Finding, counted
from envherd._cli.target import TargetError
from envherd.errors import ResourceLimitError

# Takes what is being done, and the share of the whole that is finished.
Advance = Callable[[str, float], None]
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}


def seconds_above_zero(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"must be a number of seconds above 0, got {value:g}")
    return value


EnvArgument = Annotated[
    str, typer.Argument(metavar="ENV", help="A Gymnasium id, module:factory or file.py:factory.", show_default=False)
]
PythonOption = Annotated[
    str | None,
    typer.Option(
        "--python", metavar="PYTHON", help="Run the env in this interpreter, venv or conda folder, or command."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Pass on what the env prints, logs and warns.")]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long the env may be silent.", callback=seconds_above_zero)
]


def printable(text: str) -> str:
    """Text that cannot drive a terminal: control characters, but for line breaks and tabs, are spelt out."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


class _Printable(io.TextIOBase):
    """Passes on what an env prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        self._stream.flush()
        return len(text)


def _console(stream: TextIO) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def output() -> Console:
    """The console for results. It reads no markup, so users' text stays text."""
    return _console(sys.stdout)


def say(console: Console, text: str, indent: int = 0, style: str = "", label: Text | None = None) -> None:
    """Print prose, wrapped between words only. Lines that begin with a space are code, and stay whole.

    `label` takes the place of the first line's indent.
    """
    for line in printable(text).splitlines() or [""]:
        width = max(20, min(console.width, 100) - indent)
        rows = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        for row in [line] if line.startswith(" ") or not rows else rows:
            console.print(Text.assemble(label or (" " * indent if row else ""), (row, style)), soft_wrap=True)
            label = None


def print_findings(console: Console, findings: Sequence[Finding]) -> None:
    """Print each finding with its fix, and then how many call for action."""
    width = max(len(finding.topic) for finding in findings)
    for finding in findings:
        word = finding.level.upper() if finding.level == "fault" else finding.level
        label = Text.assemble((f"{word:<8} ", _STYLES[finding.level]), (f"{finding.topic:<{width}}  ", "bold"))
        say(console, finding.text, len(label), label=label)
        if finding.evidence:
            say(console, finding.evidence, len(label) - 2, "dim")
        if finding.fix:
            say(console, f"Fix: {finding.fix}", len(label), "cyan")
    totals = (counted(sum(finding.level == level for finding in findings), level) for level in ("fault", "warning"))
    say(console, f"\n{', '.join(totals)}.", style="bold")


def print_code(console: Console, code: str) -> None:
    say(console, "\n" + textwrap.indent(code, "    "), style="bold")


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
            sink: Any = (
                _Printable(sys.stderr) if verbose else stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            )
            stack.enter_context(contextlib.redirect_stdout(sink))
            stack.enter_context(contextlib.redirect_stderr(sink))
            yield advance
    except (TargetError, ResourceLimitError) as error:
        say(console, f"envherd: {error}", style="red")
        raise typer.Exit(2) from None


@contextlib.contextmanager
def passing_output() -> Iterator[None]:
    """What workers print goes to stderr, as text."""
    sink: Any = _Printable(sys.stderr)
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield
