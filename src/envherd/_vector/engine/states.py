"""`state_dict` and `load_state_dict`. docs/formats.md describes the format."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envherd._runtime.serialization import pickling
from envherd._runtime.worker.seeding import derive_seed
from envherd._vector.buffers.infos import Report
from envherd._vector.buffers.layout import RESTORE
from envherd._vector.buffers.leaves import leaves
from envherd._vector.engine.engine import Engine

FORMAT = 1


def _identity(engine: Engine, env: int) -> str:
    """What must be the same for an episode to belong to an env."""
    description = engine.descriptions[env]
    parts = (leaf for space in (description.observation_space, description.action_space) for leaf in leaves(space))
    return f"{description.name}: " + ", ".join(f"{leaf.space.dtype}{list(leaf.space.shape or ())}" for leaf in parts)


def _require_idle(engine: Engine, method: str) -> None:
    engine.check_open()
    if engine.options.recover != "replay":
        raise ValueError(
            f"{method} needs recover='replay', which keeps each env's episode. Pass that to the constructor."
        )
    if engine.out:
        raise RuntimeError(f"{method} was called while envs {sorted(engine.out)} are stepping: `recv` them first")


def save(engine: Engine, envs: Sequence[int] | None = None) -> dict[str, Any]:
    """The state of `envs`, by default all."""
    engine.cancel_pending()
    assert engine.recovery.log is not None
    rows = []
    for env in range(engine.num_envs) if envs is None else envs:
        episode = engine.recovery.log.episode(env)
        row = {
            "env": _identity(engine, env),
            "seed": engine.recovery.seeds[env],
            "settings": engine.recovery.settings(env),
        }
        rows.append({**row, "episode": None if isinstance(episode, str) else episode})
    mode = engine.transport.layout.autoreset.value
    state: dict[str, Any] = pickle.loads(
        pickling.dumps({"format": FORMAT, "kind": engine.flavour.name, "autoreset_mode": mode, "envs": rows})
    )
    for episode in filter(None, (row["episode"] for row in state["envs"])):
        actions, episode["checks"] = episode["actions"], np.array(episode["checks"], np.uint32)
        forms = {
            (type(each), each.dtype, each.shape) if isinstance(each, np.ndarray | np.generic) else None
            for each in actions
        }
        episode["actions"] = np.array(actions) if len(forms) == 1 and None not in forms else actions
    return state


def state_dict(engine: Engine) -> dict[str, Any]:
    _require_idle(engine, "state_dict")
    return save(engine)


def check_format(state: Any, kind: str) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise TypeError(f"the state must be what state_dict() returned, with its 'format', got {repr(state)[:100]}")
    if state["format"] > FORMAT:
        raise ValueError(
            f"the state has format {state['format']}, and this envherd reads up to {FORMAT}. Upgrade envherd."
        )
    if state.get("kind") != kind:
        raise ValueError(f"the state is of the kind {state.get('kind')!r}, and this object takes {kind!r}")


def _read(engine: Engine, state: Any) -> list[tuple[Any, Any, Any]]:
    """Each env's seed, settings and episode. All checks are made here, before any env is touched."""
    check_format(state, engine.flavour.name)
    mode, rows = engine.transport.layout.autoreset.value, []
    try:
        if len(state["envs"]) != engine.num_envs:
            raise ValueError(f"the state has {len(state['envs'])} envs, and num_envs is {engine.num_envs} here")
        if state["autoreset_mode"] != mode:
            raise ValueError(f"the state has the autoreset_mode {state['autoreset_mode']}, and it is {mode} here")
        for env, row in enumerate(state["envs"]):
            if row["env"] != _identity(engine, env):
                raise ValueError(
                    f"the state is from other envs: env {env} was {row['env']}, and is {_identity(engine, env)}"
                )
            episode = row["episode"] and {
                **row["episode"],
                "actions": list(row["episode"]["actions"]),
                "checks": list(map(int, row["episode"]["checks"])),
            }
            rows.append((row["seed"], row["settings"], episode))
    except (KeyError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    return rows


def load_state_dict(engine: Engine, state: Any) -> Report | None:
    """Returns the infos. The observations are in the current buffer."""
    _require_idle(engine, "load_state_dict")
    rows, log = _read(engine, state), engine.recovery.log
    assert log is not None
    restored: dict[int, tuple[bool, bool]] = {}
    engine.transport.listeners[RESTORE] = restored.update
    for env, (_, settings, episode) in enumerate(rows):
        for kind, name, value in settings if episode is None else ():
            engine.set(kind, name, [env], [value])
    # An env that begins anew must not repeat the first episode of its seed.
    seeds = [
        None if seed is None else derive_seed(seed, env, 0, *(episode["checks"][-1:] if episode else ()))
        for env, (seed, _, episode) in enumerate(rows)
    ]
    engine.submit_reset(
        range(engine.num_envs), [{RESTORE: row[2], "seed": seed} for row, seed in zip(rows, seeds, strict=True)]
    )
    report, buffer = engine.collect(), engine.transport.current
    for env, (seed, settings, episode) in enumerate(rows):
        for kind, name, value in settings:
            engine.recovery.set(env, kind, name, engine.group.pack(value, f"the setting {name!r}"))
        if env in restored:
            log.restore(env, episode)
            engine.recovery.seeds[env] = seed
            buffer.terminations[env], buffer.truncations[env] = restored[env]
    return report
