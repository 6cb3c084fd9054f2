"""Turns typed states into the plain data that users store, and checks it on the way back: see docs/formats.md."""

from __future__ import annotations

import contextlib
import numbers
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envherd._runtime.serialization import pickling
from envherd._vector.replay import generators
from envherd._vector.replay.episodes import Checkpoint, Digests, EnvState, Episode, Setting, Snapshot
from envherd._vector.replay.kept import storable

FORMAT = 3
_SETTING_KINDS = ("set_attr", "configure", "reset_options")
_SEQUENCES = (list, tuple)


class NotAState(TypeError, ValueError):
    """A value that is no state at all. Programs catch it as a wrong type, or as they catch a damaged state."""


# Writing


def _copied(stored: dict[str, Any]) -> dict[str, Any]:
    """This also turns each setting's packed value back into the user's own."""
    return pickle.loads(pickling.dumps(stored, "the state"))  # type: ignore[no-any-return]


def _dump_settings(settings: list[Setting]) -> list[tuple[str, str, Any]]:
    return [(setting.kind, setting.name, setting.value) for setting in settings]


def dump_kept(kept: bytes) -> dict[str, Any]:
    values: dict[str, Any] = pickle.loads(kept) if kept else {}
    return {name: storable(value) for name, value in values.items()}


def _dump_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "generators": pickle.loads(snapshot.generators) if snapshot.generators else {"own": []},
        "kept": dump_kept(snapshot.kept),
        "attributes": None if snapshot.digests is None else snapshot.digests._asdict(),
    }


def _compact(actions: list[Any]) -> Any:
    """One array, if the actions are NumPy values of one type and shape."""
    if not all(isinstance(action, np.ndarray | np.generic) for action in actions):
        return actions
    forms = {(type(action), action.dtype, action.shape) for action in actions}
    return np.array(actions) if len(forms) == 1 else actions


def _dump_episode(episode: Episode) -> dict[str, Any]:
    return {
        "arguments": episode.arguments,
        **_dump_snapshot(episode.start),
        "settings": _dump_settings(episode.settings),
        "actions": _compact(episode.actions),
        "checks": np.array(episode.checks, np.uint32),
        "changes": [(steps, _dump_settings([setting])[0]) for steps, setting in episode.changes],
        "snapshots": {steps: _dump_snapshot(snapshot) for steps, snapshot in episode.snapshots.items()},
        "resets": episode.resets,
    }


def dump_episode(episode: Episode) -> dict[str, Any]:
    return _copied(_dump_episode(episode))


def dump_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    rows = [
        {
            "env": identity,
            "seed": env.seed,
            "settings": _dump_settings(env.settings),
            "kept": dump_kept(env.kept),
            "lists": env.lists,
            "episode": None if env.episode is None else _dump_episode(env.episode),
            "obstacle": env.obstacle,
        }
        for identity, env in zip(checkpoint.identities, checkpoint.envs, strict=True)
    ]
    return _copied(
        {"format": FORMAT, "kind": checkpoint.kind, "autoreset_mode": checkpoint.autoreset_mode, "envs": rows}
    )


# Reading


class _Damage(Exception):
    pass


@contextlib.contextmanager
def reading(part: str) -> Iterator[None]:
    """Turns whatever goes wrong in the reading of one part of a state into a ValueError that names the part."""
    try:
        yield
    except _Damage as error:
        raise ValueError(f"the state is damaged: in {part}, {error}. Nothing was changed.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"the state is damaged: {part} cannot be read ({error!r}). Nothing was changed.") from None


def require(holds: bool, otherwise: str) -> None:
    """Inside `reading`."""
    if not holds:
        raise _Damage(otherwise)


def field(stored: Any, key: str, kinds: type | tuple[type, ...], optional: bool = False) -> Any:
    """Inside `reading`: an entry of a stored dict. An `optional` one may be None."""
    require(isinstance(stored, Mapping), f"a {type(stored).__name__} stands where a dict with {key!r} should")
    require(key in stored, f"{key!r} is missing")
    value = stored[key]
    require(isinstance(value, kinds) or (optional and value is None), f"{key!r} is a {type(value).__name__}")
    return value


def count(stored: Any, key: str, optional: bool = False) -> Any:
    """A `field` that is an integer from 0 up."""
    value = field(stored, key, numbers.Integral, optional)
    require(value is None or value >= 0, f"{key!r} is negative")
    return None if value is None else int(value)


def check_format(state: Any, kind: str) -> int:
    """Returns the number of the format."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int) or state["format"] < 1:
        raise NotAState(f"the state must be what state_dict() returned, with its 'format', got {repr(state)[:100]}")
    version: int = state["format"]
    if version > FORMAT:
        raise ValueError(f"the state has format {version}, and this envherd reads up to {FORMAT}. Upgrade envherd.")
    if state.get("kind") != kind:
        raise ValueError(f"the state is of the kind {state.get('kind')!r}, and this object takes {kind!r}")
    return version


def _load_setting(stored: Any) -> Setting:
    kind, name, value = stored
    require(kind in _SETTING_KINDS and isinstance(name, str), f"a setting has the kind {kind!r} and the name {name!r}")
    if kind == "configure":
        arguments, keywords = value
        require(isinstance(arguments, _SEQUENCES) and isinstance(keywords, Mapping), f"{name!r} has no arguments")
    if kind == "reset_options":
        require(value is None or isinstance(value, Mapping), "the reset options are no dict")
    return Setting(kind, name, value)


def _load_settings(stored: Any) -> list[Setting]:
    return [_load_setting(each) for each in field(stored, "settings", _SEQUENCES)]


def load_kept(stored: Any) -> bytes:
    values = field(stored, "kept", Mapping)
    require(all(isinstance(name, str) for name in values), "a kept attribute has no name")
    return pickling.dumps(dict(values), "the state") if values else b""


def _load_snapshot(stored: Any, version: int) -> Snapshot:
    states = field(stored, "generators", Mapping)
    generators.validate(states)
    pickled = pickle.dumps(dict(states)) if any(states.values()) else b""
    if version == 1:
        return Snapshot(pickled)
    digests = field(stored, "attributes", Mapping, optional=True)
    if digests is not None:
        changed = dict(field(digests, "changed", Mapping))
        unchanged = dict(field(digests, "unchanged", Mapping))
        unknown = field({"unknown": None, **digests}, "unknown", list, optional=True)
        digests = Digests(changed, unchanged, field(digests, "thorough", bool), unknown)
    return Snapshot(pickled, load_kept(stored), digests)


def load_episode(stored: Any, version: int) -> Episode:
    """Inside `reading`."""
    episode = Episode(
        arguments=dict(field(stored, "arguments", Mapping)),
        start=_load_snapshot(stored, version),
        settings=_load_settings(stored),
        actions=list(field(stored, "actions", (*_SEQUENCES, np.ndarray))),
        checks=[int(check) for check in field(stored, "checks", (*_SEQUENCES, np.ndarray))],
        changes=[(int(steps), _load_setting(each)) for steps, each in field(stored, "changes", _SEQUENCES)],
        resets={int(step): dict(arguments) for step, arguments in field(stored, "resets", Mapping).items()},
    )
    if version > 1:
        for steps, snapshot in field(stored, "snapshots", Mapping).items():
            episode.snapshots[int(steps)] = _load_snapshot(snapshot, version)
    moments = (*episode.snapshots, *episode.resets, *(steps for steps, _ in episode.changes))
    require(all(0 <= steps <= len(episode.actions) for steps in moments), "the episode lacks some of its actions")
    return episode


def _load_env(row: Any, version: int) -> EnvState:
    env = EnvState(seed=count(row, "seed", optional=True), settings=_load_settings(row))
    if (episode := field(row, "episode", Mapping, optional=True)) is not None:
        env.episode = load_episode(episode, version)
        actions = len(env.episode.actions)
        checks = len(env.episode.checks)
        require(checks == actions + 1, f"the episode has {actions} actions and {checks} checks")
    if version > 1:
        env.kept = load_kept(row)
        for name in field(row, "lists", Mapping):
            env.lists[name] = list(field(row["lists"], name, _SEQUENCES))
        env.obstacle = field(row, "obstacle", str, optional=True)
    if env.episode is None:
        env.obstacle = env.obstacle or "no episode of it was kept"
    return env


def load_checkpoint(state: Any, kind: str) -> Checkpoint:
    version = check_format(state, kind)
    with reading("its first level"):
        checkpoint = Checkpoint(kind, field(state, "autoreset_mode", str), [], [])
        rows = field(state, "envs", _SEQUENCES)
    for index, row in enumerate(rows):
        with reading(f"the entry of env {index}"):
            checkpoint.identities.append(field(row, "env", str))
            checkpoint.envs.append(_load_env(row, version))
    return checkpoint
