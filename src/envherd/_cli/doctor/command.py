"""The arguments of `envherd doctor`, and what it prints."""

from __future__ import annotations

import contextlib
import dataclasses
import getpass
import os
import re
import sys
from typing import Annotated

import typer

from envherd._cli import terminal
from envherd._cli.doctor import machine, mpi
from envherd._cli.finding import Finding, counted
from envherd._runtime import system
from envherd._runtime.options import MAX_WORKERS


def _anonymous(finding: Finding) -> Finding:
    """Without the user's folders and name, which an error's text or stack may hold."""
    folders = [(sys.prefix, "<python>"), (os.path.expanduser("~"), "~")]
    rules = [(rf"(?<!\w){re.escape(folder)}(?!\w)", mask) for folder, mask in folders if len(folder) > 4]
    with contextlib.suppress(KeyError, OSError, ImportError):  # the user has no name
        rules.append((rf"(?<=[/\\]){re.escape(getpass.getuser())}(?!\w)", "<user>"))

    def masked(text: str) -> str:
        for pattern, mask in rules:
            text = re.sub(pattern, mask, text)
        return text

    return Finding(finding.topic, finding.level, *map(masked, (finding.text, finding.fix, finding.evidence)))


def doctor(
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_WORKERS, metavar="N", help="How many workers to start. [default: one for each usable core]"
        ),
    ] = None,
    as_json: terminal.JsonOption = False,
) -> None:
    """Test this machine, in a form fit for a bug report."""
    workers = workers or system.machine.usable_cores()
    with terminal.working() as advance:
        advance(f"starting {counted(workers, 'worker')}", 0)
        trial, bytes_each = machine.start_and_stop(workers)
        advance("reading the limits", 0.6)
        findings = [*machine.software(), machine.cores(), machine.thread_variables(), machine.ceilings()]
        room = machine.room(workers, bytes_each)
        if room.level == trial.level == "fault":  # both have one cause, which is reported once
            trial = Finding("workers", "skipped", f"There is no room to start {workers:,}.")
        findings += [room, machine.shared_memory(), mpi.finding(), trial]
    findings = list(map(_anonymous, findings))
    passed = all(finding.level != "fault" for finding in findings)
    if as_json:
        terminal.print_json({"passed": passed, "findings": list(map(dataclasses.asdict, findings))})
    else:
        terminal.print_findings(terminal.output(), findings)
    if not passed:
        raise typer.Exit(1)
