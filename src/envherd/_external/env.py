"""`envherd.ExternalEnv`."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from envherd._env.proxy import Proxy
from envherd._env.results import checked_step
from envherd._external.connection import Connection
from envherd._external.far import values
from envherd._external.far.codec import Unsendable
from envherd._external.interpreter import Interpreter, Python
from envherd._runtime.worker import identity, output
from envherd._runtime.worker.randomness.seeding import ProgramSeeds, numpy_seed
from envherd.errors import WorkerError

_SPACES = ("observation_space", "action_space")
_OLD_METADATA = {"render.modes": "render_modes", "video.frames_per_second": "render_fps"}


def _has_info(result: Any, space: Any) -> bool:
    """Whether a reset gave an observation and an info. An old env's observation may itself be such a pair."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        return False
    if isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict):
        return _has_info(result[0], space[0])
    return True


def _seeds(python: int, numpy: int, torch: int) -> tuple[Any, ...]:
    return python, numpy_seed(numpy), torch % 2**64


def _recipe(id: object, entry_point: object) -> tuple[str, str, bool]:
    """The module or file to load, the name, and whether that is an id."""
    if (id is None) == (entry_point is None):
        raise TypeError('ExternalEnv takes either an id, such as "module:Name-v0", or entry_point="module:name"')
    text = entry_point if id is None else id
    source, _, name = text.rpartition(":") if isinstance(text, str) else ("", "", "")
    if id is None and not (source and name):
        raise ValueError(f'entry_point must be "module:name" or "file.py:name", got {text!r}')
    if not name:
        raise ValueError(f'the id must be a string such as "Name-v0" or "module:Name-v0", got {text!r}')
    return source, name, id is not None


def _check_mapping(name: str, value: object, of: type) -> None:
    if not isinstance(value, Mapping) or not all(type(key) is str and isinstance(value[key], of) for key in value):
        raise TypeError(f"{name} must be a dict of {'strings' if of is str else 'values'} by name, got {value!r:.200}")


def _close_quietly(connection: Connection) -> None:
    with contextlib.suppress(Exception):
        connection.close()


class ExternalEnv(gymnasium.Env[Any, Any], Proxy):
    """A Gymnasium env that runs in another Python, where nothing has to be installed.

    The far env may be Gymnasium's, that of any `gym` from 0.17 on, or an object that has only `reset` and `step`.
    Its other methods and attributes are reached by `get_wrapper_attr` and `set_wrapper_attr`.

    Args:
        id: an id in the far side's Gymnasium or `gym`. A module before a colon is imported first.
        python: an interpreter, the folder of a venv or a conda environment, or a list that is a command which
            starts one, such as `["ssh", "host", "python3"]`. It needs Python 3.8 or later.
        entry_point: in place of an id, what makes the env: `"module:name"` or `"file.py:name"`.
        kwargs: the arguments for `make`, or for the entry point.
        observation_space: for an env that has none.
        action_space: for an env that has none.
        env_vars: environment variables for the far side.
        cwd: the far side's working folder, which it can import from.
    """

    _connection: Connection = None  # type: ignore[assignment]

    def __init__(
        self,
        id: str | None = None,
        *,
        python: Python,
        entry_point: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        observation_space: gymnasium.Space[Any] | None = None,
        action_space: gymnasium.Space[Any] | None = None,
        env_vars: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        source, name, is_id = _recipe(id, entry_point)
        _check_mapping("kwargs", {} if kwargs is None else kwargs, object)
        _check_mapping("env_vars", {} if env_vars is None else env_vars, str)
        kwargs = dict(kwargs or {})
        values.check(kwargs, "kwargs")
        given: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
        for key, space in given.items():
            if space is not None and not isinstance(space, gymnasium.Space):
                raise TypeError(f"{key} must be a Gymnasium space, got {space!r:.200}")
        folder = None if cwd is None else os.fspath(cwd)
        recipe = source, name, is_id, kwargs

        connection = Connection(str(id or entry_point), Interpreter.find(python), env_vars or {})
        try:
            connection.greet()
            seeds = _seeds(*ProgramSeeds.capture().derive())
            described = connection.call("the building of the env", "build", recipe, folder, seeds)
            self.observation_space, self.action_space = (
                self._far_space(connection, key) if given[key] is None else given[key] for key in _SPACES
            )
            if identity.memory_is_limited and not connection.is_descendant:
                raise ValueError(
                    f"max_worker_memory cannot count the memory of {connection}, which does not descend from its "
                    "worker. Leave that option out. Limit the memory where the env runs, and pass max_restarts=."
                )
            self._describe(described)
        except BaseException:
            _close_quietly(connection)
            raise
        if self.spec is not None:
            self.spec.kwargs = {"id": id, "python": python, "entry_point": entry_point, "kwargs": kwargs, **given}
            self.spec.kwargs.update(env_vars=env_vars, cwd=cwd)
        weakref.finalize(self, _close_quietly, connection)
        self._connection = connection

    @staticmethod
    def _far_space(connection: Connection, name: str) -> Any:
        try:
            found = connection.call(f"the reading of {name}", "read", name)
        except (TypeError, WorkerError) as error:
            raise type(error)(f"{error}\nTo go on without its own, pass {name}=.") from error.__cause__
        if not found or not isinstance(found[0], gymnasium.Space):
            has = f"has {found[0]!r:.100} as its" if found else "has no"
            raise TypeError(f"{connection} {has} {name}. Pass a Gymnasium space as {name}=.")
        return found[0]

    def _describe(self, described: dict[str, Any]) -> None:
        metadata: dict[str, Any] = described["metadata"] if isinstance(described["metadata"], dict) else {}
        self.metadata = {"render_modes": [], **{_OLD_METADATA.get(key, key): metadata[key] for key in metadata}}
        self.metadata.pop("autoreset_mode", None)  # an enum, of which only a note has come
        self.render_mode = described["render_mode"]
        if isinstance(described["reward_space"], gymnasium.Space):
            self.reward_space = described["reward_space"]
        self._ignores_seeds = bool(described["ignores_seeds"])
        facts = described["spec"]
        if isinstance(facts["id"], str):
            with contextlib.suppress(gymnasium.error.Error):  # Gymnasium takes fewer ids than `gym`
                self.spec = EnvSpec(
                    facts["id"],
                    "envherd:ExternalEnv",
                    reward_threshold=facts["reward_threshold"],
                    nondeterministic=bool(facts["nondeterministic"]),
                    max_episode_steps=facts["max_episode_steps"],
                )

    def _ask(self, stage: str, *request: Any, sent: Mapping[str, Any] | None = None) -> Any:
        """`sent` has the user's values in the request, by what to call them."""
        try:
            return self._connection.call(stage, *request)
        except Unsendable as error:
            problem = f"what is sent for {stage} {error}"
        for name, value in (sent or {}).items():
            values.check(value, name)
        raise TypeError(problem)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """A seed also seeds the far side's `random`, NumPy and torch."""
        super().reset(seed=seed)
        if seed is not None and self._ignores_seeds:
            output.warn(
                f"envherd: {self._connection.name} takes no seed in its `reset` or its `seed`, so a seed reaches only "
                "the global generators. If its constructor takes one, such as procgen's rand_seed, pass it in kwargs=."
            )
        seeds = None if seed is None else _seeds(seed, seed, seed)
        result = self._ask("reset", "reset", seed, seeds, options, sent={"options": options})
        return (result[0], result[1]) if _has_info(result, self.observation_space) else (result, {})

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """An old env's `done` is a truncation if its info has `TimeLimit.truncated`, and otherwise a termination."""
        try:
            result = self._connection.call("step", "step", action)
        except Unsendable:
            result = self._ask("step", "step", values.as_data(action, "the action"))
        if type(result) is tuple and len(result) == 5:
            return result
        if isinstance(result, tuple | list) and len(result) == 4:
            observation, reward, done, info = result
            truncated = bool(done and isinstance(info, dict) and info.get("TimeLimit.truncated"))
            return observation, reward, bool(done) and not truncated, truncated, info
        return checked_step(result, str(self._connection))

    def render(self) -> Any:
        """In the mode that `kwargs` has as `render_mode`."""
        if self.render_mode is None:
            gymnasium.logger.warn('this ExternalEnv has no render mode. Pass kwargs={"render_mode": "rgb_array"}.')
            return None
        return self._ask("render", "render")

    def close(self) -> None:
        """Close the far env, and end its process."""
        self._connection.close()

    def __str__(self) -> str:
        return f"<ExternalEnv<{self._connection.name}>>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an ExternalEnv cannot be copied, for its state lies in another process. Make it inside the env factory: "
            "`lambda: envherd.ExternalEnv(...)`"
        )

    # The far env's attributes

    def _is_own(self, name: str) -> bool:
        return name in vars(self) or hasattr(type(self), name)

    def has_wrapper_attr(self, name: str) -> bool:
        """Whether the far env or one of its wrappers has it."""
        return self._is_own(name) or bool(self._ask(f"the reading of {name}", "has", name))

    def get_wrapper_attr(self, name: str) -> Any:
        """A copy of the far env's attribute, or a function that calls its method."""
        if self._is_own(name):
            return getattr(self, name)
        found = self._ask(f"the reading of {name}", "get", name)
        return found[0] if found else functools.partial(self._call_method, name)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = {f"argument {key} of {name}": value for key, value in (*enumerate(args), *kwargs.items())}
        return self._ask(f"the call of {name}", "call", name, args, kwargs, sent=sent)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set it on the far env, or on the wrapper there that has it."""
        if self._is_own(name) and name != "np_random":  # this side's generator would act on nothing
            setattr(self, name, value)
            return True
        return bool(self._ask(f"the setting of {name}", "set", name, value, force, sent={name: value}))

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            """SB3 and Tianshou make their settings by plain assignment, which must reach the far env too."""
            if self._connection is None or self._is_own(name) or not self.has_wrapper_attr(name):
                super().__setattr__(name, value)
            else:
                self.set_wrapper_attr(name, value)

        def __getattr__(self, name):
            raise AttributeError(f"ExternalEnv has no attribute {name!r}. For the far env's, use get_wrapper_attr.")

    # As a `Proxy`

    def _read(self, path: str, absent: Any) -> Any:
        found = self._ask(f"the reading of {path}", "read", path)
        return found[0] if found else absent

    def _write(self, path: str, value: Any) -> None:
        self._ask(f"the setting of {path}", "write", path, value, sent={path: value})

    def _is_read_only(self, path: str) -> bool:
        return bool(self._ask(f"the reading of {path}", "is_read_only", path))

    def _checksums(self, limit: int) -> dict[str, int | None]:
        return dict(self._ask("the reading of its attributes", "checksums", limit))

    def _generator_states(self) -> Any:
        return self._ask("the saving of its generators", "generator_states")

    def _set_generator_states(self, states: Any) -> None:
        self._ask("the setting of its generators", "set_generator_states", states)
