"""One env for many episodes, none of which depends on those before it. `Evaluator` and `evaluate_policy` both use it.

The env inside the wrappers may be a simulator that takes long to build, and Gymnasium's contract is that `reset` with
a seed starts it afresh. Wrappers promise no such thing: they keep running statistics, or a game's lives. So their
state is saved as they are built, and put back before each episode. Where that cannot be done, the env is built anew.
It is also built anew if a reset is seen to break that contract.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from envherd._env.kinds import is_env
from envherd._env.results import checked_reset
from envherd._episodes.left_behind import LeftBehind
from envherd._episodes.saved_state import SavedState, is_generator, reachable
from envherd._program.traits import Trait, having
from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._runtime.worker.randomness.seeding import seed_globals
from envherd._vector.worker import wrappers
from envherd._vector.worker.layers import attribute, layers

log = logging.getLogger("envherd")

# Nothing that these keep through a reset can change an episode. Nearly every env has them, so we skip them for speed.
_HARMLESS = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)


def _is_put_back(wrapper: Any) -> bool:
    """A `RecordVideo` numbers its files by its count of episodes, and would write them all to the first."""
    return type(wrapper) not in _HARMLESS and all(kind.__name__ != "RecordVideo" for kind in type(wrapper).__mro__)


class ReusedEnv:
    """For each episode, call `put_back`, then `rebuild` if that fails, and then `reset`.

    Attributes:
        env: the env, as wrapped. `rebuild` and `reset` may replace it.
    """

    def __init__(self, make: Callable[[], Any], in_caller: bool = False) -> None:
        """`in_caller` says that this is the user's own process, whose objects are not ours to put back."""
        self._make = make
        self._in_caller = in_caller
        self._builds = 0
        self._is_single_use = False
        self._has_logged = False
        self._build()

    def _build(self) -> None:
        callers = reachable(self._make, with_globals=True) if self._in_caller else {}
        seed_globals(0)  # an env that draws as it is built must be the same in every worker
        self.env = self._make()
        self._builds += 1
        self._layers = [self.env, *itertools.takewhile(is_env, list(layers(self.env))[1:])]
        *outer, self._inner = self._layers
        self._wrappers = list(filter(_is_put_back, outer))
        vars(self).pop("inner_parts", None)
        skipped: dict[object, Any] = {id(layer): layer for layer in outer if not _is_put_back(layer)}
        others = {**self.inner_parts, **callers, **skipped} if self._wrappers else {}
        self._saved = SavedState(self._wrappers, others, with_globals=not self._in_caller)
        self._has_own_wrappers = any(map(_is_users_own, self._wrappers))
        self._left_behind = LeftBehind(self._inner, without=outer)
        self._resets = 0
        self._wrappers_alter_inner = False

    @functools.cached_property
    def inner_parts(self) -> dict[object, Any]:
        """All that the env inside the wrappers holds, and only its own `reset` may set. Generators may be seeded."""
        found = reachable(self._inner, without=self._layers[:-1])
        return {key: value for key, value in found.items() if not is_generator(value)}

    def put_back(self) -> bool:
        """Give the wrappers the state that they were built with. Returns False if the env must be built anew."""
        if self.env is None:  # the last build failed
            return False
        if not self._resets:
            return True
        # Such a wrapper may remember what it has altered, as one does that scales a mass from its first value.
        must_remember = self._wrappers_alter_inner and not self._saved.is_same()
        return self._saved.put_back() and not (must_remember or self._is_single_use)

    def wrapper_classes(self) -> list[type]:
        return [type(wrapper) for wrapper in self._wrappers]

    def own_wrappers_have_changed(self) -> bool:
        """Whether this episode has changed the wrappers, and not all of them are a known library's."""
        return self._has_own_wrappers and not self._saved.is_same()

    def rebuild(self) -> None:
        self.close()
        with wrappers.rebuilding():
            self._build()
        for layer, support in wrappers.supported(self.env):
            support.take_over(layer, self._builds - 1)

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Seed the spaces and the wrappers' generators, and reset. Returns the first observation and info."""
        has_changed = self._left_behind.before_reset()
        if not (has_changed or self._is_watched_again()):
            return self._reset(seed)[0]
        generators = GeneratorState()
        started, trace = self._reset(seed)
        if trace is None:
            return started
        if not self._has_logged:
            self._has_logged = True
            log.info("envherd: the env is built anew between episodes, because %s.", trace)
        self.rebuild()
        generators.load()
        return self.reset(seed)

    def _is_watched_again(self) -> bool:
        """What the wrappers alter only in the first reset is a set-up. What they alter again may add up."""
        return self._resets == 1 and self._wrappers_alter_inner

    def _reset(self, seed: int) -> tuple[tuple[Any, Any], str | None]:
        """Also says how this start was seen to depend on earlier episodes, if it was."""
        self._saved.seed(seed)
        self._seed_spaces(seed)
        if self._has_own_wrappers and getattr(type(self._inner), "np_random", None) is gymnasium.Env.np_random:
            # A wrapper may draw from this before it passes the seed on, as one does that picks a task.
            self._inner.np_random = np.random.default_rng([seed, 1])
        is_watched_again = self._is_watched_again()
        self._resets += 1
        is_watched = is_watched_again or (self._resets == 1 and self._has_own_wrappers)
        self._wrappers_alter_inner &= not is_watched_again
        with self._watching_inner() if is_watched else contextlib.nullcontext():
            started = checked_reset(self.env.reset(seed=seed))
        if is_watched_again and self._wrappers_alter_inner:
            self._is_single_use = True
            return started, "a wrapper alters the env inside it at each reset"
        self._wrappers_alter_inner |= is_watched_again
        name = self._left_behind.after_reset(lambda: reachable(self._make, with_globals=True))
        return started, name and f"its reset leaves {name} as the last episode had it"

    def _seed_spaces(self, seed: int) -> None:
        """Envs and wrappers sample these. The offsets keep their streams apart from the env's own."""
        ends = self.env, self._inner
        found = [getattr(layer, name, None) for layer in ends for name in ("action_space", "observation_space")]
        for offset, space in reversed(list(enumerate(found, 1))):  # the outermost last, for it may hold the inner one
            if isinstance(space, gymnasium.Space) and not any(space is each for each in found[: offset - 1]):
                with contextlib.suppress(NotImplementedError):
                    space.seed(seed + (offset << 31))

    @contextlib.contextmanager
    def _watching_inner(self) -> Iterator[None]:
        """Notes whether the inner env changes in here, other than by its own `reset` and `step`."""
        inner = self._inner
        if attribute(inner, "__dict__") is None or vars(inner).keys() & {"reset", "step"}:
            self._wrappers_alter_inner = True  # it cannot be watched
            yield
            return
        depth = 0
        last: SavedState

        def watched(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal depth, last
            if not depth:  # its `reset` may call its `step`
                self._wrappers_alter_inner |= not last.is_same()
            depth += 1
            try:
                return method(*args, **kwargs)
            finally:
                depth -= 1
                if not depth:
                    last = SavedState([inner], watchers, with_globals=False)

        methods = {name: functools.partial(watched, getattr(inner, name)) for name in ("reset", "step")}
        watchers: dict[object, Any] = {id(each): each for each in (*methods.values(), *self._layers[:-1])}
        vars(inner).update(methods)
        try:
            last = SavedState([inner], watchers, with_globals=False)
            yield
            self._wrappers_alter_inner |= not last.is_same()
        finally:
            for name in methods:
                del vars(inner)[name]

    def close(self) -> None:
        env = self.env
        self.env = None
        if hasattr(env, "close"):
            env.close()


def _is_users_own(wrapper: Any) -> bool:
    return type(wrapper).__module__.partition(".")[0] not in having(Trait.DESCRIBED_WRAPPERS)
