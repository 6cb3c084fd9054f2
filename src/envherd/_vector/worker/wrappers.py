"""What envherd knows of other libraries' wrappers, so that their work outlives a worker.

Gymnasium's are described here. An adapter describes its library's in a module of its own, which `_ADAPTERS` names:
they can be inside any front end's envs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from envherd._vector.worker.layers import layers

# Each has `SUPPORT`, like `_GYMNASIUM` below, and SB3's has `support_of_copy` and `rebuilding`.
# None imports its library.
_SB3 = "envherd._sb3.wrappers"
_ADAPTERS = (_SB3, "envherd._tianshou.wrappers", "envherd._pettingzoo.wrappers")

# Gives the return and the length of an episode so far.
Counter = Callable[[], tuple[Any, int]]


def _nothing_counted() -> tuple[float, int]:
    return 0.0, 0


class Support:
    """How to treat one class of wrapper, and its subclasses. By default it holds nothing that outlives an episode.

    Attributes:
        lasting: the attributes that do.
        lists: those to which it adds an entry for each episode.
        incidental: attributes that may differ in an exact replay, such as times and scratch buffers.
    """

    def __init__(
        self,
        lasting: tuple[str, ...] = (),
        lists: tuple[str, ...] = (),
        incidental: tuple[str, ...] = (),
    ) -> None:
        self.lasting = lasting
        self.lists = lists
        self.incidental = incidental

    def statistics_key(self, wrapper: Any) -> str | None:
        """Under which key of an episode's last info it reports the episode, if it does."""
        return None

    def counter(self, wrapper: Any) -> Counter:
        """What reads its count of the episode so far, if it reports episodes."""
        return _nothing_counted

    def report_cut(self, wrapper: Any, total: float, length: int) -> dict[str, Any]:
        """Its report of an episode that a restart has cut."""
        return {"r": total, "l": length, "t": 0.0}

    def take_over(self, wrapper: Any, predecessors: int) -> None:
        """It has been built in the place of one that was lost."""

    def silence(self, wrapper: Any) -> None:
        """It is in a copy from `branch`, and must start no program that writes a file."""

    def game_goes_on(self, wrapper: Any) -> bool:
        """Whether the next reset only follows a lost life, and so leaves the env inside as it is."""
        return False

    def end_game(self, wrapper: Any) -> None:
        """Have the next reset reach the env inside."""


class _EpisodeStatistics(Support):
    def statistics_key(self, wrapper: Any) -> str | None:
        return getattr(wrapper, "_stats_key", "episode")

    def counter(self, wrapper: Any) -> Counter:
        return lambda: (wrapper.episode_returns, wrapper.episode_lengths)


class _Video(Support):
    def take_over(self, wrapper: Any, predecessors: int) -> None:
        wrapper.name_prefix += f"-{predecessors}"  # an episode that is played again would overwrite its video

    def silence(self, wrapper: Any) -> None:
        wrapper.episode_trigger = wrapper.step_trigger = None
        wrapper.recording = False


# PettingZoo's `RecordVideo` has the same attributes as Gymnasium's.
VIDEO = _Video(
    lasting=("episode_id", "step_id"), incidental=("name_prefix", "_video_name", "recorded_frames", "recording")
)


def _statistics(name: str) -> tuple[str, ...]:
    return f"{name}.mean", f"{name}.var", f"{name}.count", "_update_running_mean"


_GYMNASIUM = {
    "gymnasium.wrappers.common.RecordEpisodeStatistics": _EpisodeStatistics(
        lasting=("episode_count", "time_queue", "return_queue", "length_queue"), incidental=("episode_start_time",)
    ),
    "gymnasium.wrappers.rendering.RecordVideo": VIDEO,
    "gymnasium.wrappers.stateful_observation.MaxAndSkipObservation": Support(lasting=("_obs_buffer",)),
    "gymnasium.wrappers.stateful_observation.NormalizeObservation": Support(lasting=_statistics("obs_rms")),
    "gymnasium.wrappers.stateful_reward.NormalizeReward": Support(
        lasting=(*_statistics("return_rms"), "discounted_reward")
    ),
}
_PLAIN = Support()


@functools.cache
def adapters() -> dict[str, Any]:
    return {name: importlib.import_module(name) for name in _ADAPTERS}


@functools.cache
def _support_of_class(kind: type) -> Support | None:
    tables = [_GYMNASIUM, *(adapter.SUPPORT for adapter in adapters().values())]
    names = [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__]
    return next((table[name] for name in names for table in tables if name in table), None)


def support_of(layer: Any) -> Support:
    found = _support_of_class(type(layer))  # type: ignore[arg-type]
    return found or adapters()[_SB3].support_of_copy(layer) or _PLAIN


def supported(env: Any) -> list[tuple[Any, Support]]:
    """Each layer of an env that needs some care, outermost first."""
    return [(layer, support) for layer in layers(env) if (support := support_of(layer)) is not _PLAIN]


def _reporter(env: Any) -> tuple[Any, Support]:
    """The outermost wrapper that reports episodes; without one, the env, of which nothing is known."""
    reporters = ((layer, support) for layer, support in supported(env) if support.statistics_key(layer) is not None)
    return next(reporters, (env, _PLAIN))


def statistics_key(env: Any) -> str | None:
    layer, support = _reporter(env)
    return support.statistics_key(layer)


def counter(env: Any) -> Counter:
    layer, support = _reporter(env)
    return support.counter(layer)


def report_cut(env: Any, total: float, length: int) -> dict[Any, Any]:
    """What the last info of an episode that a restart has cut is to hold."""
    layer, support = _reporter(env)
    key = support.statistics_key(layer)
    return {} if key is None else {key: support.report_cut(layer, total, length)}


@contextlib.contextmanager
def rebuilding() -> Iterator[None]:
    """Around the building of envs that take the place of others."""
    with adapters()[_SB3].rebuilding():
        yield
