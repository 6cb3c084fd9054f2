"""Keeps apart, for envs that share a process, what each would have had to itself in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._vector.worker.layers import attribute
from envherd._vector.worker.packing import process_settings


@dataclasses.dataclass(eq=False)
class ProcessState:
    """One env's working folder, its global generators, and its variables and settings where they are not the process's.

    Attributes:
        calls_setters: the env may change its settings as it runs, so they are read again whenever it is left.
    """

    folder: str
    variables: dict[str, str | None]
    settings: process_settings.Settings
    generators: GeneratorState
    env: Any
    only_generators: bool = False
    calls_setters: bool = False


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _differences(before: dict[str, str]) -> dict[str, str | None]:
    now = dict(os.environ)
    return (
        {} if now == before else {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}
    )


class Isolation:
    """Switches one process between its envs' states. A switch is made only when another env is about to run.

    Attributes:
        active: the state that the process is in. Its `generators` are out of date until it is left.
    """

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._variables = dict(os.environ)
        self._settings = process_settings.read()
        self._first_generators = GeneratorState()
        self.active: ProcessState | None = None

    @contextlib.contextmanager
    def sparing_imports(self, module: object) -> Iterator[None]:
        """An import listener. What an import sets is for the whole process, since the import happens once."""
        before = dict(os.environ)
        settings = process_settings.read()
        yield
        self._settings.update(process_settings.changed(settings, just_run=module))
        self._settings = {**settings, **self._settings}  # with the libraries that it has brought
        for name, value in _differences(before).items():
            self._variables.pop(name, None)
            self._variables.update({} if value is None else {name: value})

    def begin(self) -> None:
        """Go back to how the process was before any env, to build another."""
        self.leave()
        self._first_generators.load()

    def capture(self, env: Any) -> ProcessState:
        """The state as it is now, which becomes the active one."""
        settings = process_settings.changed(self._settings)
        state = ProcessState(os.getcwd(), _differences(self._variables), settings, GeneratorState(), env)
        state.only_generators = not (self.has_own_surroundings(state) or settings or gl_renderer(env))
        self.active = state
        return state

    def has_own_surroundings(self, state: ProcessState) -> bool:
        """A working folder, or environment variables."""
        return state.folder != self._folder or bool(state.variables)

    def are_alike(self, states: list[ProcessState]) -> bool:
        """Whether the active one can stand for all, but for their generators."""
        if any(self.has_own_surroundings(each) or each.calls_setters or gl_renderer(each.env) for each in states):
            return False
        return process_settings.are_alike([each.settings for each in states])

    def leave(self) -> None:
        """Save the active state, and go back to the process's own folder, variables and settings."""
        if (state := self.active) is None:
            return
        self.active = None
        state.generators.save()
        if state.only_generators:
            return
        if state.folder != self._folder:
            os.chdir(self._folder)
        _set_variables({name: self._variables.get(name) for name in state.variables})
        if state.calls_setters:
            state.settings = process_settings.changed(self._settings)
        process_settings.apply({key: self._settings[key] for key in state.settings})

    def enter(self, state: ProcessState) -> None:
        if state is self.active:
            return
        self.leave()
        self.active = state
        state.generators.load()
        if state.only_generators:
            return
        if state.folder != self._folder:
            os.chdir(state.folder)
        _set_variables(state.variables)
        process_settings.apply(state.settings)
        # MuJoCo draws in whichever GL context is current.
        if (viewer := getattr(gl_renderer(state.env), "viewer", None)) is not None:
            viewer.make_context_current()


def gl_renderer(env: Any) -> Any:
    """The renderer of a MuJoCo env that renders."""
    base = getattr(env, "unwrapped", None)
    return attribute(base, "mujoco_renderer") if getattr(base, "render_mode", None) else None


class Isolated:
    """Steps and resets an env in its own state."""

    def __init__(self, isolation: Isolation, state: ProcessState) -> None:
        self._env = state.env
        self._isolation = isolation
        self._state = state

    def enter(self) -> None:
        self._isolation.enter(self._state)

    def step(self, action: Any) -> Any:
        isolation = self._isolation
        active = isolation.active
        state = self._state
        # The usual case of `enter`, which would cost an env of 2 microseconds a tenth of its speed.
        if active is not None and active is not state and active.only_generators and state.only_generators:
            isolation.active = state
            state.generators.replace(active.generators)
        else:
            isolation.enter(state)
        return self._env.step(action)

    def reset(self, **arguments: Any) -> Any:
        self.enter()
        return self._env.reset(**arguments)
