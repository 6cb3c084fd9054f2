"""`envherd unity-learn`."""

from __future__ import annotations

import sys

import typer

from envherd._extras import requires

_WHO = "envherd unity-learn"


def unity_learn(context: typer.Context) -> None:
    """Train with Unity ML-Agents on envherd's workers. Takes the arguments of mlagents-learn."""
    try:
        with requires("mlagents", "unity-learn", _WHO), requires("pkg_resources", "unity-learn", _WHO):
            from envherd._unity import trainer
    except ModuleNotFoundError as error:
        print(f"{error}\nML-Agents needs Python 3.10.1 to 3.10.12.", file=sys.stderr)
        raise typer.Exit(1) from None
    from mlagents.trainers.exception import TrainerError
    from mlagents_envs.exception import UnityException

    try:
        trainer.main(list(context.args))
    except (UnityException, TrainerError) as error:
        print(f"{_WHO}: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        raise typer.Exit(1) from None
