"""What became of one episode, and the line of JSON that says so."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from envherd._env.infos import repr_without_address
from envherd._runtime.serialization.arrays import as_numpy

# An episode's return: a number, or for vector rewards a list with the shape of the env's `reward_space`.
Return = float | list[Any]

# Only a line with a vector as its return has format 2, so that earlier releases still read all others.
_NUMBER_FORMAT = 1
_FORMAT = 2
_NONE = type(None)
_TYPES: dict[str, tuple[type, ...]] = {
    "task": (str,),
    "seed": (int,),
    "return": (int, float, list, _NONE),
    "length": (int,),
    "success": (bool, _NONE),
    "info": (dict,),
    "video": (str, _NONE),
    "error": (str, _NONE),
}


class NewerFormat(ValueError):
    """The data is sound, but a later release wrote it."""


@dataclasses.dataclass(frozen=True)
class EpisodeOutcome:
    """One episode that was played to its end, or that failed.

    Attributes:
        total: its return; NaN if it failed.
        success: None if that is not known, because it failed or no step's info had the key.
        info: its last info, as it is after a round trip through JSON, so that stored and fresh outcomes are alike.
        video: the file's path within `out`.
        error: why it failed, if it did.
    """

    task: str
    seed: int
    total: Return = math.nan
    length: int = 0
    success: bool | None = None
    info: dict[Any, Any] = dataclasses.field(default_factory=dict)
    video: str | None = None
    error: str | None = None

    def as_line(self) -> str:
        fields = {
            "format": _FORMAT if isinstance(self.total, list) else _NUMBER_FORMAT,
            "task": self.task,
            "seed": self.seed,
            "return": self.total if self.error is None else None,
            "length": self.length,
            "success": self.success,
            "info": self.info,
            "video": self.video,
            "error": self.error,
        }
        return json.dumps(encode(fields), allow_nan=False) + "\n"

    @classmethod
    def from_line(cls, line: bytes) -> EpisodeOutcome:
        """Raises ValueError, with the reason, for anything but an episode."""
        fields = json.loads(line)
        check_format(fields, _FORMAT)
        try:
            fields = decode(fields)
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"a value in it cannot be decoded ({error!r})") from None
        for name, types in _TYPES.items():
            if name not in fields:
                raise ValueError(f"it has no {name!r}")
            if types == (int,) and type(fields[name]) is float and fields[name].is_integer():
                fields[name] = int(fields[name])  # as a table of floats writes it
            if type(fields[name]) not in types:
                raise ValueError(f"its {name!r} is {fields[name]!r}")
        total = _as_return(fields["return"])
        if np.isnan(total).any() and fields["error"] is None:
            raise ValueError("it has neither a number as its 'return' nor an 'error'")
        return cls(
            task=fields["task"],
            seed=fields["seed"],
            total=total,
            length=fields["length"],
            success=fields["success"],
            info=fields["info"],
            video=fields["video"],
            error=fields["error"],
        )


def _as_return(stored: Any) -> Return:
    if not isinstance(stored, list):
        return math.nan if stored is None else float(stored)
    array = np.array(stored, object)
    if not array.size or any(type(entry) not in (int, float) for entry in array.flat):
        raise ValueError(f"its 'return' is {stored!r}")
    entries: list[Any] = array.astype(np.float64).tolist()
    return entries


def as_success(value: Any) -> bool | None:
    """Whether a value says that an episode succeeded. None if it is not one truth value or number.

    Python's own answer would not do: NaN, "False", `[False]` and `{"task": False}` are all true to it.
    """
    value = as_numpy(value)
    if isinstance(value, np.ndarray):
        return as_success(value.item()) if value.size == 1 else None
    if isinstance(value, list | tuple):
        return as_success(value[0]) if len(value) == 1 else None
    if isinstance(value, numbers.Number | np.bool_):
        return bool(value) and bool(value == value)
    return False if value is None else None


def check_format(fields: object, newest: int) -> None:
    number = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(number, int | float) or not 1 <= number < math.inf:
        raise ValueError("it is no JSON object with a 'format' number")
    if number > newest:
        raise NewerFormat(f"has format {number}, and this envherd reads format {newest}. Upgrade envherd.")


# Values as strict JSON. What JSON has no form for becomes an object with one key, which begins with `$`.


def encode(value: Any, within: tuple[int, ...] = ()) -> Any:
    """`decode` gives back plain values, dicts and arrays of numbers. Sequences become lists, and the rest text.

    `within` has the ids of the containers that the value is in.
    """
    value = as_numpy(value)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if isinstance(value, np.ndarray):
        plain = value.dtype.kind in "biuf" and not np.ma.is_masked(value)
        return _encode_numbers(value) if plain else encode(value.tolist(), within)
    if isinstance(value, list | tuple):
        return [encode(each, within) for each in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(each, within) for key, each in value.items()}
        return {"$dict": [[_encode_key(key), encode(each, within)] for key, each in value.items()]}
    return _text(value)


def _text(value: object) -> str:
    try:
        return repr_without_address(value)
    except Exception:  # a copy may lack what its `repr` reads, and that must not cost the episode
        return f"<{type(value).__qualname__}>"


def _encode_numbers(array: np.ndarray[Any, Any]) -> Any:
    array = np.asarray(array, np.float64 if array.dtype == np.longdouble else None)
    values = array.ravel().tolist()
    if not np.isfinite(array).all():
        values = [encode(each) for each in values]
    return {"$array": {"dtype": array.dtype.name, "shape": list(array.shape), "values": values}}


def _encode_key(key: object) -> Any:
    return encode(key) if key is None or isinstance(key, str | int | float | np.number) else _text(key)


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "$float" in value:
        return float(value["$float"])
    if "$dict" in value:
        return {decode(key): decode(each) for key, each in value["$dict"]}
    if "$array" in value:
        array = value["$array"]
        return np.array(decode(array["values"]), array["dtype"]).reshape(array["shape"])
    return {key: decode(each) for key, each in value.items()}
