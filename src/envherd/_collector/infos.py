"""Infos on their way into a batch, and to the policy. None stands for a value that an info lacks."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envherd._env.infos import pickled_info
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.arrays import as_numpy
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array

_NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_IMMUTABLE = _NUMBERS | {str, type(None)}
# The keys that the collector supplies, where the envs' infos lack them. The names are EnvPool's.
ENV_ID = "env_id"
ELAPSED_STEP = "elapsed_step"
# The shape of a numeric value, or None for any other value.
Form = tuple[int, ...] | None


def _note(value: Any) -> str:
    """An info is no reason to fail a rollout, so what cannot be pickled is replaced by a note that says so."""
    return f"<a {type(value).__qualname__}, which cannot be pickled>"


def whole_info(info: Any) -> bytes:
    """The pickle of an episode's last info. It is empty for an empty one."""
    return pickled_info(dict(info), _note) if isinstance(info, Mapping) and info else b""


def captured(value: Any) -> Any:
    """A value that the env can no longer change. Numbers in a list, or in a tensor, become a NumPy array."""
    if type(value) in _IMMUTABLE:
        return value
    value = as_numpy(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, list | tuple) and value and _NUMBERS.issuperset(map(type, value)):
        return np.array(value)
    try:
        return pickle.loads(pickling.dumps(value))
    except Exception:
        return _note(value)


def form_of(value: Any) -> Form:
    if type(value) in _NUMBERS:
        return ()
    return value.shape if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else None


def described(forms: set[Form]) -> str:
    return " and ".join(sorted("no number" if form is None else f"of shape {form}" for form in forms))


class Column(NamedTuple):
    """One key's values in some infos.

    Attributes:
        given: those that are there: one array if they are numbers of one shape, and otherwise an array of objects.
        mask: where they are.
    """

    given: Array
    mask: Array
    forms: set[Form]

    @classmethod
    def of(cls, values: list[Any]) -> Column:
        kinds = set(map(type, values))
        if kinds <= _NUMBERS:
            return cls(np.array(values), np.ones(len(values), bool), {()})
        mask = np.array([value is not None for value in values])
        given = [value for value in values if value is not None]
        forms = set(map(form_of, given))
        return cls(np.array(given) if len(forms) == 1 and None not in forms else objects(given), mask, forms)


def blank_like(value: Any) -> Any:
    """What stands in for such a value where an info lacks it."""
    return None if form_of(value) is None else np.zeros_like(value)


def for_policy(key: str, blank: Any, row: list[Any], envs: Iterable[int]) -> dict[str, Array]:
    """Some envs' values of one key. As in a vector env's infos, it has a mask beside it."""
    form = form_of(blank)
    for env, value in zip(envs, row, strict=True):
        if form is not None and value is not None and form_of(value) != form:
            raise ValueError(
                f"env {env}'s info[{key!r}] is {described({form_of(value)})}, and after the first reset it was "
                f"{described({form})}. A key of policy_infos must keep its shape."
            )
    filled = [blank if value is None else value for value in row]
    mask = np.array([value is not None for value in row])
    return {key: objects(filled) if form is None else np.array(filled), f"_{key}": mask}


class InfoRows:
    """Some keys of one group's infos through a rollout. Row 0 came with the first observations, row 1 with the next."""

    def __init__(self, keys: Sequence[str], envs: range, steps: int, first: dict[str, list[Any]]) -> None:
        self._count = len(envs)
        self._values = {key: first[key] + [None] * (steps * len(envs)) for key in keys}
        self._items = list(self._values.items())
        # Where env 0 would stand in the row that is being filled.
        self._offset = len(envs) - envs.start
        # By key, the place of each step that ended an episode, and its own value. The row has the reset's.
        self._last: dict[str, list[tuple[int, Any]]] = {key: [] for key in keys}

    def note(self, env: int, info: Any) -> None:
        """The info that comes with an env's next observation."""
        place = self._offset + env
        for key, values in self._items:
            value = info.get(key)
            values[place] = value if type(value) in _IMMUTABLE else captured(value)

    def note_last(self, env: int, info: Any) -> None:
        for key, last in self._last.items():
            last.append((self._offset + env - self._count, captured(info.get(key))))

    def next_row(self) -> None:
        self._offset += self._count

    def row(self, key: str, step: int) -> list[Any]:
        return self._values[key][step * self._count : (step + 1) * self._count]

    def fill(self, key: str, step: int, defaults: Sequence[Any]) -> None:
        """Give a value to each env that has none in that row."""
        values = self._values[key]
        for place, default in enumerate(defaults, step * self._count):
            if values[place] is None:
                values[place] = default

    def of_steps(self, key: str) -> Column:
        """From each step's own info, flat."""
        values = self._values[key][self._count :]
        for place, value in self._last[key]:
            values[place] = value
        return Column.of(values)

    def has_seen(self, key: str) -> bool:
        """In the info of any step or reset."""
        values = self._values[key]
        return any(value is not None for value in values) or any(value is not None for _, value in self._last[key])


class InfoSelection:
    """Stands in front of an env whose infos go through the engine, so that only what a rollout keeps is pickled."""

    def __init__(self, driver: Any, keys: Sequence[str], with_steps: bool) -> None:
        """Without `with_steps`, only resets go through the engine."""
        self._driver = driver
        self._keys = keys
        self.step: Callable[[Any], Any] = self._step if with_steps else driver.step

    def selected(self, info: Any) -> dict[str, Any]:
        return {key: captured(info[key]) for key in self._keys if key in info}

    def reset(self, **arguments: Any) -> Any:
        result = self._driver.reset(**arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            return result  # the slot says what is wrong
        return result[0], self.selected(result[1])

    def _step(self, action: Any) -> Any:
        result = self._driver.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            return result
        observation, reward, terminated, truncated, info = result
        try:
            has_ended = bool(terminated or truncated)
        except ValueError:  # the runner says what is wrong with them
            return result
        if not has_ended:
            return observation, reward, terminated, truncated, self.selected(info)
        info = pickle.loads(whole) if (whole := whole_info(info)) else {}
        return observation, reward, terminated, truncated, info


class InfoJoiner:
    """In the caller: joins the groups' columns into a batch's infos, and notices the keys that go wrong.

    Attributes:
        problems: errors that have yet to be raised. Each key has at most one.
    """

    def __init__(self, keys: Sequence[str], num_envs: int) -> None:
        self._keys = keys
        self._forms: dict[str, set[Form]] = {key: set() for key in keys}
        self._dtypes: dict[str, np.dtype[Any]] = dict.fromkeys(keys, np.dtype(np.float64))
        self._unseen = set(keys)
        self._has_ended = np.zeros(num_envs, bool)
        self.problems: list[str] = []

    def join(self, key: str, columns: list[Column], steps: int) -> dict[str, Array]:
        forms = self._forms[key]
        known = len(forms)
        forms.update(*(column.forms for column in columns))
        if known < 2 <= len(forms):
            self.problems.append(
                f"info[{key!r}] changes its shape: it has been {described(forms)}. Give it one shape in every step. "
                "If you call collect() again, you get this batch, and that key as an array of objects from now on."
            )
        shape = next(iter(forms), ()) if len(forms) < 2 else None
        if shape is not None and (present := [column.given.dtype for column in columns if column.forms]):
            self._dtypes[key] = np.result_type(*present)
        filled = []
        for column in columns:
            if shape is None:
                values = np.full(len(column.mask), None)
                values[column.mask] = objects(list(column.given))
            else:
                values = np.zeros((len(column.mask), *shape), self._dtypes[key])
                if column.forms:
                    values[column.mask] = column.given
            filled.append(values.reshape(steps, -1, *values.shape[1:]))
        masks = [column.mask.reshape(steps, -1) for column in columns]
        return {key: np.concatenate(filled, axis=1), f"_{key}": np.concatenate(masks, axis=1)}

    def note_batch(self, seen: set[str], ended: list[int]) -> None:
        """A key may come only with an episode's last step, so it counts as absent once every env has had one."""
        self._unseen -= seen
        if not self._unseen:
            return
        self._has_ended[ended] = True
        if self._has_ended.all():
            names = ", ".join(repr(key) for key in self._keys if key in self._unseen)
            self.problems.append(
                f"infos= names {names}, which no env has given, although each has played a whole episode. Check the "
                "spelling. If the key is only rare, have the env's reset give it too. If you call collect() again, you "
                "get this batch, with zeros for it."
            )
            self._unseen.clear()
