"""`envherd.Evaluator`."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from envherd._pool.episodes import EpisodeService, GenerationSpec
from envherd._pool.generation import Generation
from envherd._pool.policy_code import PolicyCode
from envherd._pool.progress import ProgressBar
from envherd._pool.seeds import Seeding, episode_seeds, listed_seeds
from envherd._runtime.diagnostics import records
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import MAX_EPISODES, MAX_WORKERS, EvaluatorArgs, Options, at_most, check_count
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.arrays import is_instance, with_numpy
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.front_end import FrontEnd
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.supervision.stats import Stats
from envherd._runtime.system.interrupts import uninterrupted

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `Evaluator.evaluate` returns.

    For an env with vector rewards, the shape of its `reward_space` follows those given for `fitness` and `returns`.

    If a wrapper makes those rewards numbers, the returns are numbers too. A value in an info that cannot be pickled is
    replaced by its `repr`.

    Attributes:
        fitness: each candidate's mean return, of shape (population,).
        returns: of each episode, of shape (population, episodes).
        lengths: of each episode, in that shape.
        seeds: of each episode, in that shape.
        infos: for each candidate, a list of each episode's last info.
    """

    fitness: NDArray[np.float64]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    seeds: NDArray[np.int64]
    infos: Sequence[list[dict[str, Any]]] = ()


def _pack_population(population: Iterable[Any]) -> NDArray[Any] | list[bytes]:
    packed: NDArray[Any] | list[bytes]
    if isinstance(population, str | bytes | Mapping | Set) or not np.iterable(population):
        raise TypeError(
            f"population must be an array or a sequence with one entry for each candidate, got a "
            f"{type(population).__name__}. To evaluate a single policy, pass [params]."
        )
    if isinstance(population, Sized):
        check_count("the population's size", len(population), least=0, most=MAX_EPISODES)
    else:
        population = at_most("population", population, MAX_EPISODES)
    if isinstance(population, np.ndarray) and type(population) is np.ndarray and not population.dtype.hasobject:
        packed = population
    else:
        if is_instance(population, "torch", "Tensor"):
            population = [row.detach().clone() for row in population]  # a view would pickle the whole tensor
        packed = [pickling.dumps(each, f"candidate {index}") for index, each in enumerate(population)]
    if not len(packed):
        raise ValueError("the population is empty: evaluate needs at least one candidate")
    return packed


def _as_python(seed: Any) -> Any:
    """A seed or a list of seeds, without the arrays of any library."""
    seed = with_numpy(seed)
    if isinstance(seed, list | tuple):
        return [each[()] if isinstance(each, np.ndarray) else each for each in seed]
    return seed[()] if isinstance(seed, np.ndarray) else seed


class Evaluator(FrontEnd):
    """Plays episodes for a population of policies. The returns do not depend on the workers or on their fate.

    Before each episode, what earlier ones did to the env's wrappers and to `policy_fn` is undone. That covers their
    attributes, closures, arrays and tensors, and the globals and classes that your own code in them refers to. These
    cases are special:

    - A NumPy or torch generator that was given a seed gets its first state back, so it repeats its numbers. For noise
      that varies, draw from `self.np_random`.
    - An unseeded NumPy generator, a `random.Random` or a space is seeded from the episode's seed.
    - An iterator, a native object that changes, or an object that changes and holds a file, socket or lock cannot be
      put back. The env is then closed and built anew, or `policy_fn` is loaded anew.
    - If a wrapper alters the env inside at each `reset`, or does so once and has state, the env is built anew.
    - Your own function under `functools.cache` keeps its results, and changes to them are undone. For that it is called
      once more. You get a warning that names it if a change cannot be undone.
    - A read-only array, memory shared between processes and `RecordVideo` are left alone. Every other
      array is compared before each episode, so make a very large one read-only.
    - The env inside the wrappers is left to its `reset`. It is built anew if that leaves a number attribute as the last
      episode had it. You get a warning if one seed gives a worker two different first observations.
    - With `num_workers=0`, only what the factory made is put back. `policy_fn`, globals and classes are your program's
      own, and the log warns if an episode changes them.

    Args:
        env_fn: makes each worker's env. A Gymnasium id will do.
        policy_fn: is given a candidate's parameters as each episode starts, and returns a function from
            observation to action. Each `evaluate` sends it anew, with the values that it then refers to.
        num_workers: how many processes; by default one for each usable core. With 0, episodes are played in your own.
        **options: those that every envherd class takes. `timeout` is for one episode.
    """

    def __init__(
        self,
        env_fn: Callable[[], gymnasium.Env[Any, Any]] | str,
        policy_fn: Callable[[Any], Callable[[Any], Any]],
        num_workers: int | None = None,
        **options: Unpack[EvaluatorArgs],
    ) -> None:
        if isinstance(env_fn, str):
            env_fn = functools.partial(gymnasium.make, env_fn)
        if isinstance(env_fn, gymnasium.Env) or not callable(env_fn):
            raise TypeError(
                f"env_fn must be a function that makes an env, such as `lambda: gym.make(...)`, got {env_fn!r}"
            )
        if not callable(policy_fn):
            raise TypeError(
                f"policy_fn must be a function that takes parameters and returns a policy, got {policy_fn!r}"
            )
        count = None if num_workers is None else check_count("num_workers", num_workers, least=0, most=MAX_WORKERS)
        checked = Options.parse(options, EvaluatorArgs)
        if count == 0:
            checked = checked.without_processes()
        self._functions = {"env_fn": env_fn, "policy_fn": policy_fn}
        self._env_code = inheritance.pack(env_fn, "env_fn", checked)
        self._policy_code = PolicyCode(policy_fn, checked)
        self._connected = self._policy_code.first.sharing.connected
        self._plan: GenerationSpec | None = None
        code = self._env_code, self._policy_code.first
        self._group = WorkerGroup(checked, code, service=EpisodeService, successor=self._spec, annotate=self._annotate)
        self._lock = threading.RLock()
        self._cut_short = False  # the last `evaluate` raised, and may have left workers dead or stuck
        self.num_workers = self._group.cores() if count is None else count
        self._group.start([self._spec() for _ in range(self.num_workers or 1)])

    def _spec(self, *_: object) -> bytes:
        options = self._group.options
        connected = inheritance.pack(self._connected, "policy_fn", options).for_worker()
        code = self._env_code.for_worker(), self._policy_code.latest.data
        return service_spec(EpisodeService, *code, connected, options.in_process)

    def _take_policy_fn(self) -> bytes:
        """The pickle of `policy_fn` as it is now."""
        self._group.check_open()
        self._policy_code.update()
        code = self._policy_code.latest
        if not code.sharing.connected.keys() <= self._connected.keys():  # only a worker's start brings descriptors
            with uninterrupted():
                self._connected = code.sharing.connected
                for worker in self._group.workers:
                    self._group.renew(worker)
        return code.data

    def evaluate(
        self,
        population: Iterable[Any],
        episodes: int = 1,
        seed: int | Sequence[int] = 0,
        seeding: Seeding = "common",
        max_steps: int | None = None,
        *,
        progress: bool = False,
    ) -> Evaluation:
        """Play `episodes` whole episodes with each candidate.

        The population, the seeds and the actions may be torch's or JAX's arrays. `policy_fn` gets a fresh copy of its
        row, in that library's type. Actions reach the env as NumPy's, unless its observations are torch's or JAX's.

        The policy's exception is raised with the candidate, episode, seed and step. A return of NaN is a `ValueError`,
        and so is an action that does not fit its space. The check covers each episode's first action, any that the env
        refuses, and the range of every `Discrete` one. A `Box`'s bounds are left to the env.

        After Ctrl-C, running episodes stop within 16 steps. The evaluator is usable after any of these: the next call
        replaces workers that are dead, or still stuck after 3 seconds.

        Args:
            population: an array with a row for each candidate, or a sequence of parameters of any kind.
            episodes: how many for each candidate.
            seed: with the candidate and the episode's number, it decides each episode's seed. A list gives
                each candidate one episode for each of its seeds, which go to `reset` as they are.
            seeding: "common" gives all candidates the same seeds, and "independent" each its own. With
                "antithetic", candidate i shares its seeds with candidate i + population/2.
            max_steps: ends an episode that the env has not ended by then.
            progress: draws a bar on stderr.
        """
        seed = _as_python(seed)
        episodes = check_count("episodes", episodes, most=MAX_EPISODES)
        listed = listed_seeds(seed, episodes, seeding)
        episodes = episodes if listed is None else len(listed)
        max_steps = None if max_steps is None else check_count("max_steps", max_steps)
        packed = _pack_population(population)
        check_count("the population's size times episodes", len(packed) * episodes, most=MAX_EPISODES)
        if listed is None:
            seeds = episode_seeds(check_count("seed", seed, least=0), seeding, len(packed), episodes)
        else:
            seeds = np.tile(listed, (len(packed), 1))
        with self._lock:
            self._plan = GenerationSpec(self._take_policy_fn(), packed, seeds, max_steps)
            plan = pickling.dumps(self._plan, "the population")
            generation = self._play(plan, seeds.size, ProgressBar(seeds.size) if progress else None)
        returns = generation.returns.reshape(seeds.shape + generation.returns.shape[1:])
        return Evaluation(
            returns.mean(axis=1), returns, generation.lengths.reshape(seeds.shape), seeds, generation.infos(episodes)
        )

    def _annotate(self, failure: Failure) -> Failure:
        """Record the episode that failed, so that `envherd replay` can play it again."""
        plan = self._plan
        if plan is None:
            return failure

        def describe() -> tuple[str, dict[str, Any]]:
            candidate = failure.place.item
            if candidate is None:
                raise ValueError("it was in no episode")
            seed = int(plan.seeds[candidate, failure.place.part])
            return "evaluator", {
                **self._functions,
                "parameters": plan.parameters(candidate),
                "seed": seed,
                "max_steps": plan.max_steps,
            }

        return records.annotate(failure, self._group.options.record, self._group.settings, describe)

    def _play(self, plan: bytes, count: int, bar: ProgressBar | None) -> Generation:
        group = self._group
        version = group.publish([plan])  # a new version also ends the episodes of the last
        if self._cut_short:
            group.recover(also=lambda _: True)
        self._cut_short = True
        try:
            generation = Generation(group, version, count, bar)
            generation.run()
        except BaseException:
            group.note_interrupt()
            for worker in group.workers:
                group.requests.cancel(worker.requests.values())
            group.publish([b"\0"])  # any new version makes the workers give up their episodes
            raise
        finally:
            if bar is not None:
                bar.close()
        self._cut_short = False
        return generation

    def stats(self) -> Stats:
        """A row for each worker. A step is an episode."""
        with self._lock:
            return self._group.stats()
