"""`state_dict` and `load_state_dict`. `replay/formats.py` has the stored form."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.supervision.group import log
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.randomness.seeding import derive_env_seed
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.layout import RESET_OPTIONS, RESTORE
from envherd._vector.buffers.leaves import leaves
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.history import packed_setting
from envherd._vector.replay import attributes, formats
from envherd._vector.replay.episodes import Checkpoint, EnvState, Setting, Snapshot
from envherd._vector.replay.player import Outcome, Restoration
from envherd._vector.service import EnvService
from envherd._vector.worker.layers import layers
from envherd.errors import WorkerError


class Loaded(NamedTuple):
    """The observations are in the engine's `results`."""

    report: StepInfos | None
    outcomes: list[Outcome]


def _identity(engine: Engine, env: int) -> str:
    """What must be the same for an episode to belong to an env."""
    description = engine.descriptions[env]
    parts = (leaf for space in (description.observation_space, description.action_space) for leaf in leaves(space))
    return f"{description.name}: " + ", ".join(f"{leaf.space.dtype}{list(leaf.space.shape or ())}" for leaf in parts)


def require_idle(engine: Engine, method: str) -> None:
    engine.check_open()
    if engine.options.recover != "replay":
        raise ValueError(
            f"{method} needs recover='replay', which keeps each env's episode. Pass that to the constructor."
        )
    if engine.out:
        raise RuntimeError(f"{method} was called while envs {sorted(engine.out)} are stepping: `recv` them first")


# Saving


def remembered(engine: Engine, envs: Sequence[int]) -> Checkpoint:
    """Of some envs, from what the caller knows. No worker is asked."""
    states = [engine.history.state(env, with_episode=True) for env in envs]
    for state in states:
        state.episode = None if state.episode is None else state.episode.copy()
        state.lists = {name: list(entries) for name, entries in state.lists.items()}
    identities = [_identity(engine, env) for env in envs]
    return Checkpoint(engine.flavour.name, engine.transport.layout.autoreset.value, identities, states)


def _snapshots(service: EnvService) -> dict[int, Snapshot]:
    service.status.stage = "the saving of its state"
    found = {}
    for env, recorder in service.recorders.items():
        service.status.item = env
        if not service.slots[env].interrupted:
            found[env] = recorder.snapshot(thorough=True)
    return found


def _ask_for_snapshots(engine: Engine) -> list[dict[int, Snapshot]]:
    """A state is most wanted when something has gone wrong, so a worker that is lost or stuck is left out."""
    engine.cancel_pending()
    while True:
        workers = [worker for worker in engine.workers if worker.failure is None and not worker.interrupted]
        try:
            return engine.group.call(workers, "extend", _snapshots)
        except WorkerError:  # the worker keeps its failure, so the next step raises it again
            if not any(worker.failure for worker in workers):
                raise


def save(engine: Engine) -> Checkpoint:
    answers = _ask_for_snapshots(engine)
    checkpoint = remembered(engine, range(engine.num_envs))
    for env, snapshot in (item for answer in answers for item in answer.items()):
        state = checkpoint.envs[env]
        state.kept = snapshot.kept
        if state.episode is not None:
            state.episode.add_snapshot(snapshot)
    return checkpoint


def state_dict(engine: Engine) -> dict[str, Any]:
    require_idle(engine, "state_dict")
    return formats.dump_checkpoint(save(engine))


# Checking


def _all_settings(state: EnvState) -> list[Setting]:
    episode = state.episode
    earlier = [] if episode is None else [*episode.settings, *(setting for _, setting in episode.changes)]
    return earlier + state.settings


def _missing_methods(service: EnvService, wanted: dict[int, set[str]]) -> list[tuple[int, str]]:
    return [
        (env, name)
        for env, names in wanted.items()
        for name in sorted(names)
        if not any(hasattr(layer, name) for layer in layers(service.slots[env].env))
    ]


def check(engine: Engine, checkpoint: Checkpoint) -> None:
    """Raise unless it fits these envs. None of them is changed."""
    mode = engine.transport.layout.autoreset.value
    if len(checkpoint.envs) != engine.num_envs:
        raise ValueError(f"the state has {len(checkpoint.envs)} envs, and num_envs is {engine.num_envs} here")
    if checkpoint.autoreset_mode != mode:
        raise ValueError(f"the state has the autoreset_mode {checkpoint.autoreset_mode}, and it is {mode} here")
    for env, identity in enumerate(checkpoint.identities):
        if identity != _identity(engine, env):
            raise ValueError(f"the state is from other envs: env {env} was {identity}, and is {_identity(engine, env)}")
    methods = []
    for settings in map(_all_settings, checkpoint.envs):
        assigned = {setting.name for setting in settings if setting.kind == "set_attr"}
        methods.append({setting.name for setting in settings if setting.kind == "configure"} - assigned)
    if any(methods):
        for missing in engine.extend(lambda envs: (_missing_methods, {env: methods[env] for env in envs})):
            for env, name in missing:
                raise ValueError(f"the state is from other envs: it calls {name!r}, which env {env} does not have")


# Loading


def _with_packed_settings(engine: Engine, state: EnvState) -> EnvState:
    """So that nothing which the user does to the state's values afterwards reaches a later restart."""

    def packed(setting: Setting) -> Setting:
        value = engine.group.pack(setting.value, f"the setting {setting.name!r}")
        return packed_setting(setting.kind, setting.name, setting.value, value)

    episode = state.episode
    if episode is not None:
        episode = episode.copy()
        episode.settings = [packed(setting) for setting in episode.settings]
        episode.changes = [(steps, packed(setting)) for steps, setting in episode.changes]
    return dataclasses.replace(state, settings=[packed(setting) for setting in state.settings], episode=episode)


def _has_later_settings(engine: Engine, env: int, state: EnvState) -> bool:
    """Whether an env has a setting that the state would not overwrite before the env is used."""
    if any(request.abandoned for worker in engine.placement.by_worker([env]) for request in worker.requests.values()):
        return True  # a call that nobody waits for may be making one
    first = state.settings if state.episode is None else state.episode.settings
    present = engine.history.state(env, with_episode=False).settings
    return bool({each.key for each in present if each.kind != RESET_OPTIONS} - {each.key for each in first})


def _new_seed(env: int, state: EnvState) -> int | None:
    """For an env that begins anew. It must not repeat the first episode of its seed."""
    if state.seed is None:
        return None
    return derive_env_seed(state.seed, env, 0, *([] if state.episode is None else state.episode.checks[-1:]))


def _go_to(engine: Engine, states: list[EnvState]) -> Loaded:
    history = engine.history
    envs = range(engine.num_envs)
    engine.cancel_pending(resetting=True)
    outcomes: dict[int, Outcome] = {}
    engine.on_attachment(RESTORE, outcomes.update)
    seeds = [_new_seed(env, state) for env, state in enumerate(states)]
    with uninterrupted():
        # A setting cannot be undone, so an env that has one which the state lacks is built anew.
        stale = [env for env in envs if _has_later_settings(engine, env, states[env])]
        for env in envs:  # a worker that is lost during the load needs nothing: its request is sent again
            history.replace(env, EnvState())
            history.forget_episode(env, "a load was cut short")
        history.running[:] = False
        for worker in engine.placement.by_worker(stale):
            engine.group.renew(worker, spec=engine.recovery.as_built(worker))
    try:
        restorations = [Restoration(*each, engine.transport.layout) for each in zip(states, seeds, strict=True)]
        engine.submit_reset(envs, [{RESTORE: restoration} for restoration in restorations])
        report = engine.collect()
    finally:  # after Ctrl-C too, the workers finish the load
        with uninterrupted():
            for env in envs:
                _remember(engine, env, states[env], seeds[env], outcomes.get(env))
    return Loaded(report, [outcomes[env] for env in envs])


def _remember(engine: Engine, env: int, state: EnvState, seed: int | None, outcome: Outcome | None) -> None:
    lists = {name: list(entries) for name, entries in state.lists.items()}
    if outcome is None or outcome.obstacle is not None:
        kept = engine.history.state(env, with_episode=False).kept or state.kept
        engine.history.replace(env, EnvState(seed, state.settings, kept, lists))
        return
    engine.history.replace(env, dataclasses.replace(state, lists=lists))
    engine.results.terminations[env] = outcome.terminated
    engine.results.truncations[env] = outcome.truncated


def _explain(outcomes: list[Outcome]) -> None:
    """Log why envs were not restored. Those with the same reason share a line."""
    sentences: dict[str, list[int]] = {}
    for env, outcome in enumerate(outcomes):
        lost, built, unknown = outcome.attributes
        differing = attributes.described(lost + built, unknown)
        if outcome.obstacle is not None:
            text = f"not restored, and a new episode has begun: {outcome.obstacle}"
            text += f". Also, {differing}" if lost or built else ""
        elif lost:
            text = f"not restored. The episode was replayed and goes on, but {differing}"
        elif built:
            text = f"restored, but {differing}, unless it belongs to one process, as a pid does"
        else:
            continue
        sentences.setdefault(text, []).append(env)
    for text, envs in sentences.items():
        subject = f"env {envs[0]} was" if len(envs) == 1 else f"envs {spans(envs)} were"
        log.warning("envherd: %s %s.", subject, text)


def load(engine: Engine, checkpoint: Checkpoint) -> Loaded:
    """After `check`. If an env refuses one of the settings, all go back to where they were."""
    states = [_with_packed_settings(engine, state) for state in checkpoint.envs]
    before = save(engine) if any(map(_all_settings, states)) else None
    try:
        loaded = _go_to(engine, states)
    except Exception:
        if before is not None:
            with contextlib.suppress(Exception):  # the first error is the one to report
                _explain(_go_to(engine, before.envs).outcomes)
        raise
    _explain(loaded.outcomes)
    return loaded


def load_state_dict(engine: Engine, state: Any) -> StepInfos | None:
    """Returns the infos."""
    require_idle(engine, "load_state_dict")
    checkpoint = formats.load_checkpoint(state, engine.flavour.name)
    check(engine, checkpoint)
    return load(engine, checkpoint).report
