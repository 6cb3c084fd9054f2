"""`envherd replay`: runs a recorded failure again."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import platform
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import typer
from gymnasium.vector import AutoresetMode

from envherd._cli import terminal
from envherd._cli.sandbox import SandboxError, doing, isolated
from envherd._cli.target import Target, TargetError
from envherd._collector.collector import Collector
from envherd._pettingzoo.joint_env import PETTINGZOO
from envherd._pool.evaluator import Evaluator
from envherd._runtime.diagnostics import records
from envherd._runtime.ipc import status
from envherd._runtime.serialization.exceptions import is_ours
from envherd._runtime.worker import identity, imports
from envherd._runtime.worker.inherit.settings import Carrier
from envherd._sb3.operations import SB3
from envherd._vector.buffers.layout import Layout
from envherd._vector.flavours import GYMNASIUM
from envherd._vector.replay.player import Player
from envherd._vector.worker.building import reward_space
from envherd._vector.worker.slot import EnvSlot

_FLAVOURS = {flavour.name: flavour for flavour in (GYMNASIUM, SB3, PETTINGZOO)}


def _load(header: dict[str, Any], data: bytes) -> dict[str, Any]:
    """Take on the recorded program's import path, folder, registry and settings."""
    sys.path[:0] = [entry for entry in header["path"] if entry not in sys.path and os.path.exists(entry)]
    with contextlib.suppress(OSError):
        os.chdir(header["folder"])
    try:
        stored = pickle.loads(data)
        try:
            if stored["settings"]:
                imports.install()
                Carrier(pickle.loads(stored["settings"])).install()
        except Exception as error:  # they are in the form of the release that wrote them
            print(f"envherd: the program's settings could not be applied: {error!r}", file=sys.stderr)
        body: dict[str, Any] = pickle.loads(stored["body"])
        for name, spec in stored["registry"].items():
            with contextlib.suppress(Exception):  # another env's package may be missing here
                gymnasium.registry.setdefault(name, pickle.loads(spec))
    except Exception as error:
        raise TargetError(
            f"the record's code cannot be loaded: {error!r}. It was written by Python {header['python']}, and this is "
            f"{platform.python_version()}. It needs the program's modules and packages."
        ) from None
    return body


def _run(kind: str, body: dict[str, Any], now: status.Status) -> str | None:
    """Returns how the results differed from the recorded ones, if they did."""
    if kind == "evaluator":
        with Evaluator(body["env_fn"], body["policy_fn"], num_workers=0) as evaluator:
            evaluator.evaluate([body["parameters"]], seed=[body["seed"]], max_steps=body["max_steps"])
        return None
    if kind == "collector":
        given = body["env_fns"], body["policy_fn"], body["weights"], body["state"]["steps"]
        with Collector(*given, groups=1, num_workers=0, recover="replay") as collector:
            restored = collector.load_state_dict(body["state"])
            collector.collect()
        return None if restored.all() else "not every env came back to where the rollout began"
    flavour, mode = _FLAVOURS[kind], AutoresetMode(body["autoreset_mode"])
    now.noun, now.item, now.stage = "env", body["env"], "the building of its env"
    make = Target.parse(body["env_fn"]).resolved() if isinstance(body["env_fn"], str) else body["env_fn"]
    with contextlib.closing(flavour.adapt(make())) as env:
        layout = Layout(env.observation_space, None, 1, mode, flavour.setters, reward_space=reward_space(env))
        return Player(EnvSlot(body["env"], env, mode, now), layout, now, lambda *_: None).play(
            body["episode"], strict=False
        )


def _in_sandbox(header: dict[str, Any], data: bytes) -> str | None:
    doing("the loading of its code")
    return _run(header["kind"], _load(header, data), identity.status())


def _debug(header: dict[str, Any], data: bytes) -> str | None:
    """In this process. A failure that is no exception cannot be looked at afterwards, so pdb opens before it."""
    import pdb

    faulthandler.enable()
    now = status.Status(memoryview(bytearray(status.SIZE)))
    identity.swap(identity.Identity(identity.WorkerInfo(0, 0), now))
    body = _load(header, data)
    if "episode" in body and not header["raised"]:
        last = len(body["episode"]["actions"]) + 1

        def stop_in_last_step(frame: Any, event: str, _: object) -> None:
            if (
                event == "call"
                and now.words[status.PART] == last
                and frame.f_code.co_name in ("step", "reset")
                and not is_ours(frame.f_code.co_filename)
            ):
                sys.setprofile(None)
                pdb.Pdb().set_trace(frame)

        sys.setprofile(stop_in_last_step)
    try:
        return _run(header["kind"], body, now)
    except Exception as error:
        traceback.print_exc()
        pdb.post_mortem(error.__traceback__)
        raise typer.Exit(1) from None


def replay(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="What record= or `envherd check` left.", show_default=False)
    ],
    debug: Annotated[bool, typer.Option("--pdb", help="Open pdb at the failure.")] = False,
) -> None:
    """Run a recorded failure again. Exits with 1 if it comes back. The file holds pickled code: trust it first."""
    console = terminal.output()
    try:
        header, data = records.read(file)
        terminal.say(console, f"Recorded: {header['failure']}")
        if debug:
            difference = _debug(header, data)
        else:
            with terminal.passing_output():
                difference = isolated(header["timeout"], _in_sandbox, header, data)
    except (OSError, ValueError, TargetError) as error:
        terminal.say(console, f"envherd: {error}", style="red")
        raise typer.Exit(2) from None
    except SandboxError as failed:
        terminal.say(console, f"It came back: it {failed.what}\n{failed.evidence}".rstrip(), style="red")
        raise typer.Exit(1) from None
    terminal.say(console, f"It did not come back{f', and {difference}' if difference else ''}.")
