"""Probes of whether an env starts in a vector env, and keeps Gymnasium's contract."""

from __future__ import annotations

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from envherd._cli.check.playing import build, close, leaves
from envherd._cli.finding import Finding
from envherd._cli.sandbox import SandboxError, doing
from envherd._cli.target import Target
from envherd._env.kinds import check_spaces
from envherd._vector.gym_env import VectorEnv
from envherd._vector.worker.packing.rule import Judge

# The checker's warnings that are about taste, or about how it was called.
_NO_MATTER = r"different from the unwrapped|infinity|symmetric and normalized|out of date|latest versioned"


def identify(target: Target) -> tuple[Target, str | None]:
    """The resolved target, and why `num_workers="auto"` does not pack it, if it does not."""
    doing("the loading of its code")
    target = target.resolved()
    env = build(target)
    check_spaces(env)
    obstacle = Judge().obstacle(env)
    close(env)
    return target, obstacle


def start(target: Target, timeout: float) -> Finding:
    """Ship the factory to two workers, as the user's program would."""
    doing("the loading of its code")
    factory = target.factory()
    doing("the start of two workers")
    began = perf_counter()
    try:
        VectorEnv([factory] * 2, num_workers=2, start_timeout=timeout, warn_after=None, inherit="none").close()
    except pickle.PicklingError as error:
        text = str(error).replace("env_fns[0]", target.name).partition(" Such an object")[0]
        return Finding(
            "start",
            "fault",
            f"It does not ship: {text}",
            "Make that object inside the factory. Until then workers must inherit it, which works only on Linux.",
        )
    except (Exception, SystemExit) as error:
        failed = SandboxError(error)
        fix = (
            "Give each env its own port, file or folder, and the same spaces. "
            "envherd.worker_info() has the env's env_index, and free_port()."
        )
        text = f"One env starts, but with two in separate workers it {failed.what}"
        return Finding("start", "fault", text, fix, failed.evidence)
    return Finding("start", "ok", f"It ships. Two workers started and closed in {perf_counter() - began:.2f} s.")


def gymnasium_checker(target: Target) -> Finding:
    env = build(target)
    doing("Gymnasium's checker")
    fix = "Call gymnasium.utils.env_checker.check_env on the env, and change it until that is silent."
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check_env(env, skip_render_check=True, skip_close_check=True)
    except (AssertionError, gymnasium.error.Error) as error:
        if "share an object" in str(error):
            text = "It returns the same array or info twice. envherd copies them, but other code may not."
            return Finding("checker", "warning", text, "Return a copy from step and reset.")
        return Finding("checker", "fault", f"Gymnasium's checker fails: {error}", fix)
    finally:
        close(env)
    texts = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(each.message)) for each in caught if "gymnasium" in each.filename)
    if matters := [text for text in dict.fromkeys(texts) if not re.search(_NO_MATTER, text)]:
        return Finding("checker", "warning", "\n".join(["Gymnasium's checker warns:", *matters[:4]]), fix)
    return Finding("checker", "ok", "Gymnasium's checker passes.")


def _misfits(space: spaces.Space[Any], value: Any, name: str) -> Iterator[tuple[str, str]]:
    """How a value falls outside a space, and the fix."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        if set(value) != set(space.keys()):
            yield f"{name} has the keys {list(value)}, and its space {list(space.keys())}", "Return the same keys."
            return
        for key, part in space.items():
            yield from _misfits(part, value[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        for index, part in enumerate(space):
            yield from _misfits(part, value[index], f"{name}[{index}]")
    elif space.contains(value):
        return
    elif not (isinstance(space, spaces.Box) and isinstance(value, np.ndarray)):
        yield f"{name} is {repr(value)[:100]}, which is not in {space}", "Return a member, or change the space."
    elif value.shape != space.shape:
        yield f"{name} has the shape {value.shape}, and its space {space.shape}", "Make the two shapes the same."
    elif not np.can_cast(value.dtype, space.dtype):
        yield f"{name} is {value.dtype}, and its space {space.dtype}", f"Return it with .astype(np.{space.dtype})."
    else:
        for place in np.argwhere((value < space.low) | (value > space.high))[:1].tolist():  # NaN is reported elsewhere
            found, low, high = (float(array[tuple(place)]) for array in (value, space.low, space.high))
            text = f"{name}{place or ''} is {found:g}, outside [{low:g}, {high:g}]"
            yield text, "Widen the bounds of observation_space, or clip the observation."


class Inspector:
    """Looks at each observation and reward, and keeps the first thing of each kind that is wrong."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._seen = 0
        self._faults: dict[str, Finding] = {}

    def _note(self, topic: str, text: str, fix: str) -> None:
        when = f"At step {self._seen}" if self._seen else "After the first reset"
        self._faults.setdefault(topic, Finding(topic, "fault", f"{when}, {text}.", fix))

    def look(self, observation: Any, reward: Any) -> None:
        for text, fix in _misfits(self._space, observation, "obs"):
            self._note("space", text, fix)
        for name, value in (*leaves(observation, "obs"), ("the reward", reward)):
            if isinstance(value, float | np.floating | np.ndarray) and np.asarray(value).dtype.kind == "f":
                for place in np.argwhere(~np.isfinite(value))[:1].tolist():
                    fix = "Look for a division by zero, or a simulation that diverges: end the episode before it does."
                    what = "NaN" if np.isnan(np.asarray(value)[tuple(place)]) else "infinite"
                    self._note("numbers", f"{name}{place or ''} is {what}", fix)
        if np.ndim(reward) or np.asarray(reward).dtype.kind not in "biuf":
            self._note("numbers", f"the reward is {repr(reward)[:100]}, which is no number", "Return a float.")
        self._seen += 1

    def findings(self) -> list[Finding]:
        clean = {
            "space": f"All {self._seen:,} observations lie in their space.",
            "numbers": "No observation or reward is NaN or infinite.",
        }
        return [self._faults.get(topic, Finding(topic, "ok", text)) for topic, text in clean.items()]
