"""The table of commands."""

from __future__ import annotations

import importlib.metadata
from typing import Annotated

import typer

from envherd._cli.bench.command import bench
from envherd._cli.check.command import check
from envherd._cli.doctor.command import doctor
from envherd._cli.replay import replay
from envherd._cli.top.command import top
from envherd._cli.unity_learn import unity_learn

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"envherd {importlib.metadata.version('envherd')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _envherd(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Parallel workers for reinforcement learning."""


app.command()(bench)
app.command()(check)
app.command()(doctor)
app.command()(replay)
app.command()(top)
app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    unity_learn
)
