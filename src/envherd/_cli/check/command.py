"""The arguments of `envherd check`, and what it prints."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated

import typer

from envherd._cli import terminal
from envherd._cli.check.examination import Examination
from envherd._cli.target import parse_target
from envherd._runtime import system
from envherd._runtime.options import MAX_ENVS


def _code(examination: Examination, num_envs: int) -> str | None:
    if examination.safe_to_pack is None:
        return None
    pack = examination.safe_to_pack and not examination.waits
    workers = min(system.machine.usable_cores(), num_envs) if pack else num_envs
    return examination.target.code(num_envs, None if pack == examination.packed_by_default else workers)


def _time_if_given(value: float | None) -> float | None:
    return None if value is None else terminal.seconds_above_zero(value)


def check(
    env: terminal.EnvArgument,
    num_envs: Annotated[
        int,
        typer.Option(
            "--num-envs", "-n", min=1, max=MAX_ENVS, metavar="N", help="How many envs the printed code makes."
        ),
    ] = 16,
    steps: Annotated[
        int | None,
        typer.Option(min=30, max=10**12, metavar="N", help="The most random steps to watch. [default: 3000]"),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The most time for those steps. [default: 5]", callback=_time_if_given),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="MINUTES", help="Play for so long, to find what is rare.", callback=_time_if_given),
    ] = None,
    python: terminal.PythonOption = None,
    timeout: terminal.TimeoutOption = 30,
    as_json: terminal.JsonOption = False,
    verbose: terminal.VerboseOption = False,
) -> None:
    """Run your env in workers, and say what is wrong with it."""
    with terminal.working(verbose) as advance:
        longest = min(filter(None, (seconds, minutes and 60 * minutes)), default=math.inf if steps else 5)
        examination = Examination(parse_target(env, python), steps or (10**12 if minutes else 3000), longest, timeout)
        examination.run(advance)
    findings = examination.findings
    code = _code(examination, num_envs)
    passed = all(finding.level != "fault" for finding in findings)
    if as_json:
        verdicts = {
            "passed": passed,
            "safe_to_pack": examination.safe_to_pack,
            "waits": examination.waits,
            "replays": examination.replays,
        }
        terminal.print_json({"env": env, **verdicts, "findings": list(map(dataclasses.asdict, findings)), "code": code})
    else:
        console = terminal.output()
        terminal.say(console, f"{env}\n\n", style="bold")
        terminal.print_findings(console, findings)
        if code is not None:
            terminal.say(console, "Use:" if passed else "Once the faults are mended, check again. For now:")
            terminal.print_code(console, code)
    if not passed:
        raise typer.Exit(1)
