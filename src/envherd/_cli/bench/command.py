"""The arguments of `envherd bench`, and what it prints."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.text import Text

from envherd._cli import terminal
from envherd._cli.bench.contenders import APART, ASYNC, LIMIT, OWN, PACKED, SYNC, Contest, Costs, Row, survey
from envherd._cli.finding import counted
from envherd._cli.sandbox import SandboxError, isolated
from envherd._cli.target import TargetError, parse_target
from envherd._runtime import system
from envherd._runtime.options import MAX_ENVS
from envherd._runtime.system import limits

_FEW = 8
_MANY = 64
# By default, many envs are tried only if one process builds them all, and steps them all, within these seconds.
_MAX_BUILD = 10.0
_MAX_STEP = 0.5
# Packing an env that is not known to be safe is advised only for a gain that is more than noise.
_WORTH_PACKING = 1.1
_BUSY = 0.4


def _too_heavy(costs: Costs) -> bool:
    memory = limits.tightest("memory")
    return (
        _MANY * costs.build > _MAX_BUILD
        or _MANY * costs.step > _MAX_STEP
        or (memory is not None and _MANY * costs.memory > memory.room)
    )


def _advice(contest: Contest, num_envs: int, rows: list[Row]) -> tuple[str, str | None]:
    """A few sentences on the result, and the code to use if envherd ran the env."""
    rates = {row.name: row.rate for row in rows}
    packed = rates.get(PACKED, 0.0)
    apart = rates[APART]
    if not packed and not apart:
        return "envherd could not run this env. `envherd check` on it says more.", None
    pack = packed * _WORTH_PACKING > apart if contest.costs.packable else packed > apart * _WORTH_PACKING
    ours = packed if pack else apart
    if rates.get(OWN, 0.0) > ours * _WORTH_PACKING:
        text = (
            f"With {counted(num_envs, 'env')}, the policy is most of the work, and envherd is fastest with no workers."
        )
        return text, contest.target.code(num_envs, 0)
    ratios = " and ".join(f"{ours / rates[peer]:.1f}x as fast as {peer}" for peer in (SYNC, ASYNC) if rates[peer])
    words = [f"With {counted(num_envs, 'env')}, envherd is {ratios}."] if ratios else []
    if rates[SYNC] > ours:
        words.append("At this size SyncVectorEnv is the faster: more envs would spread the cost of each exchange.")
    if rates[LIMIT] and apart > 1.5 * rates[LIMIT]:
        words.append("This env waits more than it computes, which is how more processes than cores pass the limit.")
    if pack and not contest.costs.packable:
        words.append("It is not known whether this env can share a process: `envherd check` tests that.")
    automatic = pack == contest.costs.packable or PACKED not in rates
    return " ".join(words), contest.target.code(num_envs, None if automatic else contest.cores if pack else num_envs)


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _print_table(console: Console, num_envs: int, rows: list[Row]) -> None:
    block = "#" if console.options.ascii_only else "\N{LOWER SEVEN EIGHTHS BLOCK}"
    best = max(row.rate for row in rows)
    heading = counted(num_envs, "env")
    console.print(f"\n{heading:<28} {'steps/s':>9} {'spread':>6}", style="bold", soft_wrap=True)
    for row in rows:
        line = Text(f"  {row.name:<26} ")
        if row.failure:
            line.append(f"{'failed':>9}", "red")
        else:
            spread = (max(row.samples) - min(row.samples)) / row.rate
            length = max(1, round(row.rate / best * max(5, min(console.width, 100) - 48)))
            line.append(f"{_number(row.rate):>9} {spread:>6.0%}  ")
            line.append(
                block * length, {PACKED: "green", APART: "green", OWN: "green", LIMIT: "dim"}.get(row.name, "blue")
            )
        console.print(line, soft_wrap=True)
        if row.failure:
            terminal.say(console, f"It {row.failure}", 4, "red")


def _report(contest: Contest, results: dict[int, list[Row]], remark: str, as_json: bool) -> None:
    advice, code = _advice(contest, max(results), results[max(results)])
    advice = f"{advice} {remark.strip()}".strip()
    if as_json:
        tables = [
            {"num_envs": count, "rows": [{**dataclasses.asdict(row), "rate": row.rate or None} for row in rows]}
            for count, rows in results.items()
        ]
        terms = {
            "env": contest.target.text,
            "cores": contest.cores,
            "rounds": contest.rounds,
            "seconds": contest.seconds,
            "policy": contest.policy,
        }
        terminal.print_json({**terms, "results": tables, "advice": advice, "code": code})
        return
    console = terminal.output()
    terminal.say(console, f"{contest.target.text} on {counted(contest.cores, 'core')}", style="bold")
    for count, rows in results.items():
        _print_table(console, count, rows)
    legend = (
        f"Medians of {counted(contest.rounds, 'round')} of {contest.seconds:g} s, taken in turns. "
        "The spread is from the slowest round to the fastest. The limit is one process a core with no communication."
        + " Here each has a policy of its own."
        * contest.policy
    )
    terminal.say(console, f"\n{legend}", style="dim")
    terminal.say(console, f"\n{advice}")
    if code is not None:
        terminal.print_code(console, code)


def bench(
    env: terminal.EnvArgument,
    num_envs: Annotated[
        list[int] | None,
        typer.Option(
            "--num-envs",
            "-n",
            min=1,
            max=MAX_ENVS,
            metavar="N",
            help="How many envs; may be repeated. [default: 8, 64]",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns for each contender.")] = 5,
    seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="The length of a turn.", callback=terminal.seconds_above_zero)
    ] = 0.2,
    policy: Annotated[bool, typer.Option("--policy", help="Choose the actions with a small torch policy.")] = False,
    python: terminal.PythonOption = None,
    timeout: terminal.TimeoutOption = 30,
    as_json: terminal.JsonOption = False,
    verbose: terminal.VerboseOption = False,
) -> None:
    """Measure envherd beside Gymnasium's vector envs, on your env."""
    with terminal.working(verbose) as advance:
        target = parse_target(env, python)
        if policy and importlib.util.find_spec("torch") is None:
            raise TargetError("--policy needs torch, which is not installed:\n    pip install torch")
        others_load = psutil.cpu_percent(0.2) / 100
        advance("trying one env", 0)
        try:
            target, costs = isolated(timeout, survey, target)
        except SandboxError as failed:
            raise TargetError(
                f"{env} cannot be measured: by itself, it {failed.what}\n{failed.evidence}".rstrip()
                + "\n`envherd check` on it says more."
            ) from None
        contest = Contest(target, costs, system.machine.usable_cores(), rounds, seconds, timeout, policy)
        counts = sorted(set(num_envs or (_FEW, _MANY)))
        remark = ""
        if not num_envs and _too_heavy(costs):
            counts = [_FEW]
            remark = f"This env is heavy, so {_MANY} were not tried: for that, pass -n {_MANY}."
        if others_load > _BUSY:
            remark += f" Other programs kept the machine {others_load:.0%} busy: measure again when it is quiet."

        def advance_within(place: int, doing: str, done: float) -> None:
            advance(f"{counted(counts[place], 'env')}: {doing}", (place + done) / len(counts))

        results = {
            count: contest.run(count, functools.partial(advance_within, place)) for place, count in enumerate(counts)
        }
    _report(contest, results, remark, as_json)
    if not any(row.rate for row in results[max(results)] if row.name in (PACKED, APART)):
        raise typer.Exit(1)
