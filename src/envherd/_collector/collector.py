"""`envherd.Collector`."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envherd._collector import states as stored
from envherd._collector import worker as remote
from envherd._collector.batch import Batch
from envherd._collector.drivers.caller import CallerDriver
from envherd._collector.drivers.first_ready import FirstReadyDriver
from envherd._collector.drivers.interface import Driver, Pending
from envherd._collector.drivers.workers import WorkerDriver
from envherd._collector.infos import ELAPSED_STEP, ENV_ID, InfoJoiner, blank_like, captured
from envherd._collector.plan import Group, Plan
from envherd._collector.policy import memory
from envherd._collector.policy.weights import Encoded, WeightsEncoder, check_structure, structure
from envherd._collector.recording import Recording, observations_of
from envherd._collector.seeds import Seeds
from envherd._collector.timing import Advice, Clock, CollectorStats
from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.options import (
    MAX_ENVS,
    MAX_LAG,
    MAX_STEPS,
    Options,
    VectorArgs,
    at_most,
    check_count,
    check_texts,
)
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.front_end import single_threaded
from envherd._runtime.supervision.group import log
from envherd._runtime.system import limits
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.randomness.seeding import follow_program, stop_following
from envherd._vector import checks
from envherd._vector.buffers.infos import StepInfos, as_dicts
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine, split
from envherd._vector.engine.front_end import EngineFrontEnd
from envherd._vector.replay.formats import reading
from envherd._vector.service import Operation

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The fewest bytes of a transition: 8 for its reward, 3 for its flags, and 1 each for its observation and its action.
_LEAST_BYTES = 13
_FORGETS = "its policy has a `reset`, and so a memory, of which nothing is kept. Name its attributes in keep="


def _report_unkept(groups: Iterable[Group]) -> list[Group]:
    """These groups' policies are being made again. Log, and return, those that lose some of their state by that."""
    found = {}
    for group in groups:
        if (policy := group.state.policy) is not None and policy.unkept and not policy.forgets:
            found[group.index] = group, policy.unkept
    if found:
        paths = dict.fromkeys(path for _, unkept in found.values() for path in unkept)
        subject = f"group{'s' * (len(found) > 1)} {spans(found)}"
        log.warning("envherd: the policy of %s was not restored, for %s.", subject, memory.advice(paths))
    return [group for group, _ in found.values()]


def _check_mode(policy_in: str, first_ready: bool, lag: int, groups: int | None) -> None:
    if policy_in not in ("workers", "caller"):
        raise ValueError(f"policy_in must be 'workers' or 'caller', got {policy_in!r}")
    if not isinstance(first_ready, bool | np.bool_):
        raise TypeError(f"first_ready must be True or False, got {first_ready!r}")
    if first_ready and policy_in != "caller":
        raise ValueError("first_ready=True needs policy_in='caller', for one policy serves all envs")
    if first_ready and groups is not None:
        raise ValueError("first_ready=True calls one policy on whichever envs are ready, so leave groups out")
    if lag and policy_in == "caller" and not first_ready:
        raise ValueError("with policy_in='caller', lag needs first_ready=True, which collects in a thread")


class _Companion:
    """The engine's view of a `Collector`. It does not keep that alive."""

    def __init__(self, collector: Collector) -> None:
        self._collector: Collector = weakref.proxy(collector)

    def _group_in_worker(self, env: int) -> Group | None:
        if not isinstance(self._collector._driver, WorkerDriver):
            return None
        return next(group for group in self._collector._groups if env in group.envs)

    def features(self, envs: range) -> list[Operation]:
        """What a new worker needs to go on with these envs."""
        driver = self._collector._driver
        keys = self._collector._plan.info_keys
        if not isinstance(driver, WorkerDriver):
            return [(remote.select_infos, keys, True)]
        _report_unkept([group for group in self._collector._groups if group.envs.start in envs])
        return [(remote.select_infos, keys, False), driver.install(envs)]

    def obstacle(self, env: int) -> str | None:
        group = self._group_in_worker(env)
        return _FORGETS if group is not None and group.state.policy and group.state.policy.forgets else None

    def record_of(self, env: int) -> tuple[str, dict[str, Any]] | None:
        group = self._group_in_worker(env)
        return None if group is None else ("collector", self._collector._record_of(group))


@single_threaded
class Collector(EngineFrontEnd):
    """Runs a policy beside the envs, and hands over whole rollouts.

    **Infos.** Where an info lacks a key there are zeros, and false under "_key". Numbers, lists of numbers, arrays and
    tensors are stacked. Any other value goes into an array of objects, and one that cannot be pickled is replaced by a
    note. A key of `infos` is an error if no env has given it once each has played a whole episode, or if its shape
    changes. That is raised once, and the next `collect()` returns the batch. A key of `policy_infos` must be in some
    env's first reset, and keep that shape.

    **The policy's memory.** In the workers, each group gets its own copy of `policy_fn`. Attributes of `act` that
    `keep` names move to the `act` of new weights, and a new `act` that would lose some of its memory is an error. They
    are also put back in a new worker and by `load_state_dict`. For those two, `policy_fn` is called once more, and what
    it draws then does not move the group's generators. With `max_restarts` or `recover="replay"`, the attributes and
    variables of `act` are compared before and after each batch. If one that is not kept has changed, the log names it,
    and the group's envs are not called restored. A policy with a `reset` and nothing kept loses its memory with its
    worker, so its episodes are cut there, and a load begins new ones.

    **In the caller.** `policy_fn` is called for each group, but is not copied. Groups that are given the same `act`
    with a `reset` are refused, for their memories would be mixed. Each group has its own generators on CUDA, MPS and
    XPU too, and yours are left as they were. Weights that are on a device are copied there.

    **First-ready.** `act` gets the rows of the envs that are waiting, in the order of their ids, so their number
    varies. It may have no `reset`: see `policy_infos`. If its rows are independent and it draws nothing, a plain
    `collect()` gives what it would without `first_ready`. With `lag`, `policy_fn` and `act` run in a thread. They then
    draw from your program's generators, and must use no network that the learner changes. With `num_workers=0` there is
    no thread. Envs that share a worker still step one after another.

    **Advice on packing** is given as by `VectorEnv`, if the policy is in the workers and there is no `groups`. To time
    a larger batch, one worker calls `policy_fn` twice more, and each of those `act`s eight times. That is skipped if
    the policy changes shared state. The log also names, once, a `first_ready`, `lag` or `rollouts` that would about
    double the rate of your loop, or better.

    Args:
        env_fns: functions that each make one env. They are called in the workers.
        policy_fn: is given each version of the weights, where the policy runs, and returns `act`. That takes a batch
            of one group's observations, and returns their actions, or the actions and a dict of extras, as arrays or
            tensors. Extras may be nested in dicts and tuples. If `act` has a `reset`, it is called with a mask of the
            envs whose episodes have just ended.
        weights: version 0 of the weights.
        steps: how many each env takes in a batch.
        seed: env `i` is first reset with `seed + i`, or with `seed[i]` of a list. The groups' generators are derived
            from it too. By default all are derived from your program's generators.
        lag: `collect` returns the batch that it started so many calls ago. With 1, learning and collecting overlap.
        groups: the policy sees the envs in so many groups, each with its own generators and `act`; by default one for
            each worker, or one in all with `policy_in="caller"`. If it is given, batches are the same to the byte for
            any worker count or back end.
        policy_in: "caller" runs the policy in your process, as one on a GPU needs. `lag` then needs `first_ready`.
        num_workers: as for `VectorEnv`.
        first_ready: with the policy in the caller, call it on the envs that are ready, so that none waits for another.
        infos: the keys of the steps' infos that each batch is to hold.
        policy_infos: with these, `act` is called as `act(observations, infos)`. It gets those keys from the info that
            came with each observation. Here and in `infos`, "env_id" is the env's index and "elapsed_step" counts the
            steps of its episode, unless the envs' infos have those keys.
        **options: the common options, and `recover`, `keep`, `record` and `max_worker_memory`.

    Attributes:
        num_envs: how many envs there are.
        num_workers: how many processes hold them.
        groups: how many groups they make.
        single_observation_space: that of one env.
        single_action_space: that of one env.
    """

    __module__ = "envherd"

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        policy_fn: Callable[[Any], Callable[..., Any]],
        weights: Any = None,
        steps: int = 128,
        seed: int | Sequence[int] | None = None,
        lag: int = 0,
        groups: int | None = None,
        policy_in: Literal["workers", "caller"] = "workers",
        num_workers: int | Literal["auto"] = "auto",
        *,
        first_ready: bool = False,
        infos: Iterable[str] = (),
        policy_infos: Iterable[str] = (),
        **options: Unpack[VectorArgs],
    ) -> None:
        self._options = Options.parse(options, VectorArgs)
        self.steps = check_count("steps", steps, most=MAX_STEPS)
        self.lag = check_count("lag", lag, least=0, most=MAX_LAG)
        self._info_keys = check_texts("infos", infos)
        self._policy_info_keys = check_texts("policy_infos", policy_infos)
        if not callable(policy_fn):
            raise TypeError(f"policy_fn must be a function that takes weights and returns a policy, got {policy_fn!r}")
        _check_mode(policy_in, first_ready, self.lag, groups)
        given: Any = seed
        if seed is None:
            given = follow_program(self, self._options.inherit, "Pass seed=rank * num_envs.", by_state_alone=True)
        shares = None
        if isinstance(env_fns, Iterable) and not isinstance(env_fns, str):  # the engine refuses anything else
            env_fns = at_most("env_fns", env_fns, MAX_ENVS)
            self._seeds = Seeds(given, len(env_fns))
            if groups is not None:
                shares = split(len(env_fns), check_count("groups", groups, most=max(1, len(env_fns))))
            self._check_room(len(env_fns), self.steps * len(env_fns) * _LEAST_BYTES)
        self._env_fns = env_fns
        self._policy_fn = policy_fn
        self._policy_in = policy_in
        self._wanted_workers = num_workers
        self._has_own_groups = groups is not None
        self._first_ready = bool(first_ready)
        self._encoder = WeightsEncoder(for_caller=policy_in == "caller")
        self._structure = structure(weights)
        self._clock = Clock()
        self._most_rollouts = 0  # the largest `rollouts=` whose batches are known to fit in memory
        self.weights_version = 0
        self._pending: list[Pending] = []
        self._error = ""
        self._is_half_loaded = False
        self._open(shares, self._encoder.encoded(weights))

    # Starting

    def _check_room(self, columns: int, size: int, noun: str = "envs") -> None:
        what = f"batches of steps={self.steps:,} for {columns:,} {noun} need"
        limits.check_memory((self.lag + 2) * size, what, f"fewer steps or {noun}")

    def _open(self, shares: Sequence[range] | None, weights: Encoded) -> None:
        """Start the workers, and reset the envs. `shares` are each group's envs, or None for the default."""
        self._code = None
        if self._policy_in == "workers":
            self._code = inheritance.pack(self._policy_fn, "policy_fn", self._options)
            self._code.always_copied = True  # each group has a policy of its own
            if self._encoder.saw_torch:
                self._code.code.append(sys.modules["torch"])
        policy = [] if self._code is None else [self._code]
        together = shares if policy else None  # a policy in the caller does not need a group's envs in one worker
        engine = Engine(
            self._env_fns,
            self._wanted_workers,
            self._options,
            groups=together,
            policy=policy,
            companion=_Companion(self),
        )
        with self._starting(engine):
            self.num_envs = engine.num_envs
            self.num_workers = engine.num_workers
            shares = shares or (engine.shards if policy else [range(self.num_envs)])
            plan = self._attach()
            self._select_infos(shares)
            engine.submit_reset(range(self.num_envs), [{"seed": seed} for seed in self._seeds.envs])
            report = engine.collect()
            self._plan = dataclasses.replace(
                self._with_infos(plan, report), keep_required=tuple(engine.unknown_kept_names())
            )
            self._joiner = InfoJoiner(self._info_keys, self.num_envs)
            self._groups = self._new_groups(shares)
            self._choose_driver(weights)
            self._begin(report)

    def _new_groups(self, shares: Sequence[range]) -> list[Group]:
        return [Group.new(index, share, self._seeds.generators(index)) for index, share in enumerate(shares)]

    def _attach(self) -> Plan:
        engine = self._engine
        options = self._options
        self.single_observation_space = checks.single_observation_space(engine.descriptions, "same")
        checks.check_action_spaces(engine.descriptions)
        self.single_action_space = engine.descriptions[0].action_space
        plan = Plan(
            self.steps,
            self.num_envs,
            self.single_observation_space,
            self.single_action_space,
            infos=self._info_keys,
            first_ready=self._first_ready,
            keep=options.keep,
            restorable=options.recover == "replay" or options.max_restarts > 0 or options.max_worker_memory is not None,
        )
        self._check_room(self.num_envs, plan.size)
        engine.attach(plan.observed, AutoresetMode.SAME_STEP, reward_space=checks.reward_space(engine.descriptions))
        return plan

    def _runs_in_workers(self, shares: Sequence[range]) -> bool:
        if self._code is None or not self.num_workers:
            return False
        boundaries = {share.start for share in shares}
        return all(shard.start in boundaries for shard in self._engine.shards)

    def _select_infos(self, shares: Sequence[range]) -> None:
        keys = tuple({*self._info_keys, *self._policy_info_keys})
        self._engine.extend(lambda envs: (remote.select_infos, keys, not self._runs_in_workers(shares)))

    def _with_infos(self, plan: Plan, report: StepInfos | None) -> Plan:
        """The first resets show which keys the envs give, and what their values are like."""
        infos = [info for _, info in sorted(as_dicts(report.infos), key=lambda each: each[0])] if report else []
        wanted = [key for key in (ENV_ID, ELAPSED_STEP) if key in (*self._info_keys, *self._policy_info_keys)]
        supplied = tuple(key for key in wanted if all(info.get(key) is None for info in infos))
        blanks = {}
        for key in self._policy_info_keys:
            given = [0] if key in supplied else [info[key] for info in infos if info.get(key) is not None]
            if not given:
                raise ValueError(
                    f"policy_infos names {key!r}, which is in no env's info from its reset. The policy needs it with "
                    "the first observation: check the spelling, or have `reset` give it too."
                )
            blanks[key] = blank_like(captured(given[0]))
        return dataclasses.replace(plan, policy_infos=blanks, supplied=supplied)

    def _choose_driver(self, weights: Encoded) -> None:
        self.groups = len(self._groups)
        code = self._code
        given = self._engine, self._plan, self._groups, self._joiner, self._clock
        policy_fn = self._policy_fn
        self._driver: Driver
        if self._first_ready:
            self._driver = FirstReadyDriver(*given, policy_fn=policy_fn, lag=self.lag)
        elif code is None:
            self._driver = CallerDriver(*given, policy_fn=lambda: policy_fn)
        elif self._runs_in_workers([group.envs for group in self._groups]):
            self._driver = WorkerDriver(*given, code=code, lag=self.lag)
        else:
            threads = self._options.threads_per_worker
            self._driver = CallerDriver(*given, policy_fn=lambda: pickle.loads(code.for_worker()), threads=threads)
            if self.num_workers:
                log.warning(
                    "envherd: the policy runs in your process%s, because each of the %d groups needs its envs in one "
                    "worker, and these %d envs have %d. If they can share a process, pass num_workers=%d. Otherwise "
                    "pass groups=%d for a policy beside each env, or leave groups out and pass policy_in='caller' for "
                    "one policy on all envs.",
                    f", so lag={self.lag} overlaps nothing" if self.lag else "",
                    *(self.groups, self.num_envs, self.num_workers, self.groups, self.num_envs),
                )
        # At exit finalizers run newest first, so a thread is stopped before its workers are closed.
        self._close_driver = weakref.finalize(self, self._driver.stopper())
        self._advice = Advice(self._engine, self._clock, self.lag, code is None, self._first_ready)
        self._advice.is_over |= code is not None and isinstance(self._driver, CallerDriver)  # the log has said why
        self._weights = self._driver.store(weights, [])

    def _begin(self, report: StepInfos | None, recordings: Sequence[Recording] = (), going_on: Any = ()) -> None:
        """Start the groups from where the envs stand, after those have been reset or restored.

        A load also gives its `recordings`, and in `going_on` a mask of the envs whose episodes it has brought back.
        """
        infos = dict(as_dicts(report.infos)) if report else {}
        for group in self._groups:
            views = observations_of(self._engine.results, slice(group.envs.start, group.envs.stop), self._plan.observed)
            group.state = dataclasses.replace(
                group.state,
                observations=[view.copy() for view in views],
                infos={key: [infos.get(env, {}).get(key) for env in group.envs] for key in self._plan.info_keys},
            )
        for recording in recordings:
            if not recording.is_full and not going_on[recording.envs.start]:
                recording.cut(self._groups[0].state.of_row(recording.envs.start))
        self._driver.begin(recordings)

    # Collecting

    @contextlib.contextmanager
    def _working(self, loading: bool = False) -> Iterator[None]:
        self._engine.check_open()
        if self._error:
            raise RuntimeError(
                f"this Collector cannot go on after {self._error}: its batch is half done. Make a new one."
            )
        if self._is_half_loaded and not loading:
            raise RuntimeError("Ctrl-C cut load_state_dict short, and the state is half loaded. Call it again.")
        try:
            yield
        except Exception as error:
            self._error = type(error).__name__
            raise

    def _finish_all(self, loading: bool = False) -> None:
        with self._working(loading):
            self._driver.pause(self._pending)

    def collect(self, rollouts: int | None = None) -> Batch:
        """Start a batch with the newest weights, and return the one that was started `lag` calls ago.

        The first call starts `lag + 1`. After Ctrl-C, call it again for the same batch.

        A policy in your process first finishes its call, unless you press Ctrl-C a second time. If the policy raises or
        returns the wrong shape, the error names its group and envs. No worker is restarted for that, and the collector
        can then only be closed.

        Args:
            rollouts: with `first_ready`, return the first so many rollouts to be complete, from whichever envs. A fast
                env may fill several columns. The unfinished ones go on in the next batch, with that batch's weights.
                By default each env gives one.
        """
        rollouts = None if rollouts is None else self._checked_rollouts(rollouts)
        self._clock.start()
        self._advice.before_collect()
        with self._working():
            if isinstance(self._driver, FirstReadyDriver) and self._pending and self._pending[0].rollouts != rollouts:
                self._driver.take_back(self._pending)
            while len(self._pending) <= self.lag:
                self._driver.start(Pending(self.weights_version, self._weights, rollouts), self._pending)
            batch = self._driver.finish(self._pending[0])
        if self._joiner.problems:
            problems = "\n".join(self._joiner.problems)
            self._joiner.problems.clear()
            raise ValueError(problems)
        self._advice.after_collect(by_rollouts=rollouts is not None)
        del self._pending[0]
        return batch

    def _checked_rollouts(self, given: int) -> int:
        if not self._first_ready:
            raise ValueError("collect(rollouts=) needs a Collector with policy_in='caller' and first_ready=True")
        rollouts = check_count("rollouts", given, most=MAX_ENVS)
        if rollouts > self._most_rollouts:
            size = self._plan.size // self.num_envs + self.steps * _LEAST_BYTES
            self._check_room(rollouts, rollouts * size, "rollouts")
            self._most_rollouts = rollouts
        return rollouts

    def stats(self) -> CollectorStats:
        """A row for each worker, and the shares of the time. Prints as a table.

        Its `policy`, `envs` and `learner` add up to 1, over the time since the first `collect`. The learner's share is
        that in which collecting stood still. `rows_per_call` is the mean number of rows that `act` was given.
        """
        is_busy = any(self._driver.is_at_work_on(pending) for pending in self._pending)
        workers = self._engine.stats(from_other_thread=is_busy and self._first_ready)
        return self._clock.stats(workers, is_idle=not is_busy and not self._engine.closed)

    def publish(self, weights: Any) -> int:
        """Make a copy of `weights` the newest version, for the batches that start from now on. Returns its number.

        Weights whose keys or shapes differ from the last ones are refused. A list may change its length.
        """
        self._engine.check_open()
        found = structure(weights)
        check_structure(self._structure, found)
        encoded = self._encoder.encoded(weights)
        with uninterrupted():  # storing them drops the last ones
            self._weights = self._driver.store(encoded, self._pending)
            self._structure = found
            self.weights_version += 1
        return self.weights_version

    # Calls

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._finish_all()

    def configure(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, after the batches that have been started, and again after a restart."""
        checks.check_callable_name(name)
        self._finish_all()
        return tuple(self._engine.set("configure", name, range(self.num_envs), [(args, kwargs)] * self.num_envs))

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """The envs' episodes, the groups' generators, what `keep` names and all steps that are not yet returned.

        It needs `recover="replay"`. It does not hold the weights.
        """
        self._finish_all()
        states.require_idle(self._engine, "state_dict")
        batches, recordings = self._driver.save(self._pending)
        rollouts = [recording.dump() for recording in recordings]
        envs = states.save(self._engine)
        state = stored.CollectorState(self.steps, self.weights_version, envs, self._groups, batches, rollouts)
        return stored.dump(state)

    def _record_of(self, group: Group) -> dict[str, Any]:
        """The body of a failure's record: one group, as its rollout began."""
        pending = next((each for each in self._pending if each.batch is None and group.index not in each.parts), None)
        if pending is None:
            raise ValueError("it was in no rollout")
        envs = states.remembered(self._engine, group.envs)
        return {
            "env_fns": [self._engine.factory(env) for env in group.envs],
            "policy_fn": self._policy_fn,
            "policy_infos": list(self._policy_info_keys),
            "weights": self._driver.read(pending.weights),
            "state": stored.dump(stored.CollectorState(self.steps, pending.version, envs, [group], [])),
        }

    def load_state_dict(self, state: dict[str, Any]) -> Array:
        """Go back to a `state_dict`, with the present weights. Returns a mask of the envs that are as they were.

        The log says why any other is not. A collector that was given no `groups` takes them from the state.

        It starts its workers anew if those groups do not fit them. After Ctrl-C in a load, it refuses to collect until
        you load again.
        """
        loaded = stored.load(state)
        self._finish_all(loading=True)
        states.require_idle(self._engine, "load_state_dict")
        states.check(self._engine, loaded.envs)
        self._check_fits(loaded)
        with reading("a rollout"):
            recordings = [Recording.load(self._plan, each) for each in loaded.rollouts]
        self._drop_episodes_of_forgetful_policies(loaded)
        try:
            return self._go_to(loaded, recordings)
        except KeyboardInterrupt:
            self._is_half_loaded = True  # the workers finish the load, but the groups here have not moved
            raise

    def _go_to(self, loaded: stored.CollectorState, recordings: list[Recording]) -> Array:
        shares = [group.envs for group in loaded.groups]
        if shares == [group.envs for group in self._groups]:
            report, outcomes = states.load(self._engine, loaded.envs)
        else:
            with self._working(loading=True):  # there is no way back to the earlier groups
                self._regroup(shares)
                report, outcomes = states.load(self._engine, loaded.envs)
        with self._working(loading=True):
            going_on = np.array([outcome.obstacle is None for outcome in outcomes])
            self._groups[:] = [_with_episodes(group, going_on) for group in loaded.groups]
            self._pending = [Pending(batch.weights_version, None, batch=batch) for batch in loaded.batches]
            self.weights_version = loaded.weights_version
            self._begin(report, recordings, going_on)
        self._is_half_loaded = False
        restored = np.array([outcome.exact for outcome in outcomes])
        for group in _report_unkept(loaded.groups):
            restored[group.envs.start : group.envs.stop] = False
        return restored

    def _check_fits(self, loaded: stored.CollectorState) -> None:
        if self._first_ready and (len(loaded.groups) > 1 or loaded.batches):
            raise ValueError("the state has several groups, or a batch in flight, so it needs first_ready=False")
        if loaded.rollouts and (not self._first_ready or loaded.steps != self.steps):
            raise ValueError(
                "the state has rollouts that are under way. "
                f"Pass policy_in='caller', first_ready=True and steps={loaded.steps}."
            )
        if self._has_own_groups and [each.envs for each in loaded.groups] != [each.envs for each in self._groups]:
            raise ValueError(
                f"the state has {len(loaded.groups)} groups, and there are {self.groups} here. "
                f"Pass groups={len(loaded.groups)}, or leave groups out."
            )
        if loaded.batches and (loaded.steps != self.steps or len(loaded.batches) > self.lag + 1):
            raise ValueError(
                f"the state has batches in flight. Pass steps={loaded.steps} and lag={len(loaded.batches)}."
            )

    def _drop_episodes_of_forgetful_policies(self, loaded: stored.CollectorState) -> None:
        """A policy whose memory was not kept starts with a blank one, so its envs must begin new episodes."""
        # Format 1 does not say whether the policy had a memory, so the present one is asked.
        has_reset = loaded.lacks_policies and self._driver.has_reset(self._weights)
        for group in loaded.groups:
            if has_reset if group.state.policy is None else group.state.policy.forgets:
                for env in group.envs:
                    loaded.envs.envs[env].episode = None
                    loaded.envs.envs[env].obstacle = _FORGETS

    def _regroup(self, shares: list[range]) -> None:
        """Go on as if these groups had been given. Where the workers would then differ, they are started anew."""
        weights = self._encoder.encoded(self._driver.read(self._weights))
        self._pending = []
        if self._code is not None and 0 < self.num_workers < self.num_envs and not self._runs_in_workers(shares):
            self._engine.close()
            self._open(shares, weights)
            return
        # A worker that is restarted during the load needs some groups. The loaded ones replace these afterwards.
        self._groups[:] = self._new_groups(shares)
        self._choose_driver(weights)
        self._select_infos(shares)

    def close(self) -> None:
        """Close the envs and end their workers. Batches in flight are dropped. May be called twice."""
        stop_following(self)
        try:
            self._close_driver()
        finally:
            self._engine.close()
            self._pending = []
            vars(self).pop("_driver", None)


def _with_episodes(group: Group, going_on: Array) -> Group:
    """A loaded group, given which of all the envs go on with their episodes."""
    state = group.state
    rows = going_on[group.envs.start : group.envs.stop]
    begun_anew = ~rows if state.begun_anew is None else ~rows | state.begun_anew
    has_memory = state.policy is not None and bool(state.policy.kept)
    state = dataclasses.replace(
        state,
        returns=(state.returns.T * rows).T,
        lengths=state.lengths * rows,
        begun_anew=begun_anew if has_memory and begun_anew.any() else None,
    )
    return dataclasses.replace(group, state=state)
