"""`envherd replay`: runs a recorded failure again."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import platform
import sys
import traceback
from collections.abc import Iterator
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
from envherd._runtime.inheriting import stored as stored_settings
from envherd._runtime.ipc import status
from envherd._runtime.serialization.exceptions import is_ours
from envherd._runtime.worker import identity, imports
from envherd._sb3.operations import SB3
from envherd._tianshou.operations import TIANSHOU
from envherd._vector.buffers.layout import Layout
from envherd._vector.flavours import GYMNASIUM
from envherd._vector.replay import formats
from envherd._vector.replay.player import Player
from envherd._vector.replay.recorder import Recorder
from envherd._vector.worker.building import reward_space
from envherd._vector.worker.slot import EnvSlot, nothing_to_enter

_FLAVOURS = {flavour.name: flavour for flavour in (GYMNASIUM, SB3, PETTINGZOO, TIANSHOU)}
_KINDS = (*_FLAVOURS, "collector", "evaluator")
# A failure at one of these stages is not the recorded one.
_LOADING = "the loading of its code"
_BUILDING = "the building of its env"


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
                stored_settings.apply(stored["settings"])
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


class _NoCaller:
    """A recorder's `Outbox`. A replay reports no resets."""

    def started(self, env: int) -> None:
        pass

    def attach(self, name: str, env: int, value: object) -> None:
        pass


@contextlib.contextmanager
def _building(now: status.Status) -> Iterator[None]:
    now.stage = _BUILDING
    try:
        yield
    except TargetError:
        raise
    except Exception as error:
        raise TargetError(f"the env cannot be built here, so the failure was not run again: {error!r}") from error
    now.stage = "the replay"


def _run_vector(header: dict[str, Any], body: dict[str, Any], now: status.Status) -> str | None:
    flavour = _FLAVOURS[header["kind"]]
    now.noun = "env"
    now.item = body["env"]
    with _building(now):
        with formats.reading("the record's episode"):
            mode = AutoresetMode(body["autoreset_mode"])
            episode = formats.load_episode(body["episode"], header["format"])
        make = Target.parse(body["env_fn"]).resolved() if isinstance(body["env_fn"], str) else body["env_fn"]
        env = flavour.adapt(make())
    with contextlib.closing(env):
        layout = Layout(env.observation_space, None, 1, mode, flavour.setters, True, reward_space=reward_space(env))
        recorder = Recorder(body["env"], env, layout, nothing_to_enter, _NoCaller())
        slot = EnvSlot(body["env"], env, mode, now, observer=recorder)
        return Player(slot, recorder, layout, now).play(episode, strict=False).obstacle


def _run_collector(body: dict[str, Any], now: status.Status) -> str | None:
    with _building(now):
        given = body["env_fns"], body["policy_fn"], body["weights"], body["state"]["steps"]
        keys = body.get("policy_infos", ())
        collector = Collector(*given, seed=0, groups=1, num_workers=0, recover="replay", policy_infos=keys)
    with collector:
        restored = collector.load_state_dict(body["state"])
        collector.collect()
    return None if restored.all() else "not every env came back to where the rollout began"


def _run_evaluator(body: dict[str, Any], now: status.Status) -> None:
    with _building(now):
        evaluator = Evaluator(body["env_fn"], body["policy_fn"], num_workers=0)
    with evaluator:
        evaluator.evaluate([body["parameters"]], seed=[body["seed"]], max_steps=body["max_steps"])


def _run(header: dict[str, Any], body: dict[str, Any], now: status.Status) -> str | None:
    """Returns how the results differed from the recorded ones, if they did."""
    if header["kind"] == "evaluator":
        _run_evaluator(body, now)
        return None
    return _run_collector(body, now) if header["kind"] == "collector" else _run_vector(header, body, now)


def _in_sandbox(header: dict[str, Any], data: bytes) -> str | None:
    doing(_LOADING)
    return _run(header, _load(header, data), identity.status())


def _verdict(header: dict[str, Any], failed: SandboxError) -> tuple[str, int]:
    """What to say of a failure in the replay, and the exit status."""
    if failed.failure is None or failed.failure.place.stage in (_LOADING, _BUILDING):
        return "The failure was not run again, for the env cannot be built here", 2
    if header.get("cause", records.cause(failed.failure)) != records.cause(failed.failure):
        return "It failed in another way", 1
    return "It came back", 1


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
        return _run(header, body, now)
    except TargetError:
        raise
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
        if header["kind"] not in _KINDS:
            raise ValueError(f"{file} is damaged: its header has the unknown kind {header['kind']!r}")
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
        verdict, code = _verdict(header, failed)
        terminal.say(console, f"{verdict}: it {failed.what}\n{failed.evidence}".rstrip(), style="red")
        raise typer.Exit(code) from None
    terminal.say(console, f"It did not come back{f', and {difference}' if difference else ''}.")
