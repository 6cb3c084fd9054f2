"""`envherd.VectorEnv`: Gymnasium's vector interface on the engine."""

from __future__ import annotations

import multiprocessing
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from envherd._runtime.diagnostics.messages import failure_of
from envherd._runtime.options import Options, VectorArgs, check_wait
from envherd._runtime.serialization.exceptions import is_ours
from envherd._runtime.supervision.front_end import single_threaded
from envherd._vector import checks
from envherd._vector.buffers import infos
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.rewards import RewardReader
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine import states
from envherd._vector.engine.engine import Engine
from envherd._vector.engine.front_end import EngineFrontEnd

if TYPE_CHECKING:
    from typing_extensions import Unpack

Infos = dict[str, Any]
T = TypeVar("T")
_ENDLESS = 1e6  # seconds: as long as the system's waits can be


def _calling_wrapper() -> Callable[[], object]:
    """A weak reference to the vector wrapper through which `reset` is being called, if there is one."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    wrapper = frame.f_locals.get("self") if frame.f_code.co_name == "reset" else None
    return weakref.ref(wrapper) if isinstance(wrapper, gymnasium.vector.VectorWrapper) else lambda: None


def _vector_infos(report: StepInfos | None, count: int, places: dict[int, int] | None = None) -> Infos:
    result: Infos = {}
    if report is None:
        return result
    if report.vector_info is not None:
        return report.vector_info()
    infos.as_columns(report.infos, count, result, places)
    if report.final_observations:
        result["final_obs"] = np.full(count, None)
        result["final_info"] = {}
        ended = []
        for env, holder in infos.as_dicts(report.final_observations):
            ended.append(env if places is None else places[env])
            result["final_obs"][ended[-1]] = holder["obs"]
        infos.as_columns(report.final_infos, count, result["final_info"], places)
        infos.mark(result, "final_obs", ended, count)
        infos.mark(result, "final_info", ended, count)
    return result


@single_threaded
class VectorEnv(EngineFrontEnd, gymnasium.vector.VectorEnv):  # type: ignore[type-arg, unused-ignore]
    """Runs envs in supervised worker processes. Takes the place of `gymnasium.vector.AsyncVectorEnv`.

    **Observations.** An observation must have its space's shape. It is cast to the space's dtype if that changes no
    value, though floats may be rounded. Anything else is an error that names the env and the key. Array leaves of the
    space live in shared memory, and others (`Text`, `Graph`, `Sequence`, `OneOf`, custom spaces) are pickled.

    **Infos.** Numbers, numeric arrays, tensors, words and nested dicts travel through shared memory, up to 4 KB an env.
    They are fastest when every env gives the same keys and types. Other values are pickled.

    **Vector rewards.** If every env has a `reward_space` that is a `Box` with several entries, as in MO-Gymnasium,
    rewards have the shape `(num_envs, *reward_space.shape)` and that space's float dtype. The vector env's
    `reward_space` is that of one env. A wrapper such as `LinearReward` may turn the vectors into numbers, but a mix of
    the two is an error. Tianshou's class does the same. Stable-Baselines3 takes only numbers.

    **Building.** Each env is built once, in its worker. Only a built env can say whether it packs, so "auto" builds env
    0 before it starts the others. Pass an integer if that takes long, or if the envs must be built together. If a later
    env turns out not to pack, it gets a process of its own, and it and those that shared its first worker are built
    again. Workers send you a copy of any space's class that exists only once an env is built, as grid2op's do. If the
    spaces still cannot be loaded, one more env is built in your process, and closed.

    **What "auto" packs.** Gymnasium's own envs (unless `render_mode="human"`), ALE, MiniGrid, and any env with
    `metadata["envherd_pack"] = True`. `False` opts out. Without that entry, your wrappers around a known env are packed
    if they can reach nothing shared that can change. A list, an array or a config object in a module or a class
    prevents it, even if they only read it, and so does a global that they assign. Numbers, tuples and frozen
    dataclasses do not. They may use NumPy, OpenCV's `resize`, `cvtColor` and a few filters, and plain standard modules
    such as `math`. Any other library prevents it, and so does a function that sets something for the whole process,
    such as `np.seterr`.

    **Packed envs.** Each has its own global generators on the CPU, and the working folder and variables that its
    factory left. All other state of the process is shared, including a change of folder or variable in `reset` or
    `step`. If you pack envs yourself, the globals, class attributes and `functools` caches that they can reach are
    compared after the build, after 1, 2, 4 and so on steps, and at least every half minute. A `RuntimeWarning` names
    the first that changes. State inside native code, such as OpenCV's generator, cannot be watched.

    **Advice.** Under "auto", envs that have a process each are measured for 60 steps. One log message advises a
    `num_workers` if they changed no shared state, use no shared iterator or native simulator, and would by a cautious
    estimate make your loop at least 1.3 times as fast.

    Args:
        env_fns: functions that each make one env. They are called in the workers.
        shared_memory: False sends observations inside the replies instead.
        copy: False returns views of the observations, which are valid until the next step or reset.
        context: accepted, and changes nothing.
        daemon: accepted, and changes nothing: envs may always start processes.
        worker: must be None.
        observation_mode: "same", "different", or the batched and the single observation space.
        autoreset_mode: an `AutoresetMode`, or its value.
        max_concurrency: the most workers that work at once.
        num_workers: how many processes share the envs. "auto" gives each env its own, unless it is known
            to share one safely; then there is one for each usable core. With 0, the envs run in your own process.
        **options: `timeout`, `max_restarts` and the other options in docs/reference.md.
    """

    __module__ = "envherd"

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[gymnasium.Space[Any], gymnasium.Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | Literal["auto"] = "auto",
        **options: Unpack[VectorArgs],
    ) -> None:
        if worker is not None:
            raise ValueError(
                "a custom `worker` is not supported: envherd's workers speak their own protocol. "
                "Move its logic into a gymnasium.Wrapper, or into `initializer=`."
            )
        self.autoreset_mode = checks.autoreset_mode(autoreset_mode)
        checks.check_observation_mode(observation_mode)
        checks.check_max_concurrency(max_concurrency)
        self.env_fns = env_fns
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        engine = Engine(env_fns, num_workers, Options.parse(options, VectorArgs))
        with self._starting(engine):
            first = engine.descriptions[0]
            self.num_envs = engine.num_envs
            self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = first.render_mode
            self.single_observation_space = checks.single_observation_space(engine.descriptions, observation_mode)
            checks.check_action_spaces(engine.descriptions)
            self.single_action_space = first.action_space
            self.action_space = batch_space(first.action_space, self.num_envs)
            reward_space = checks.reward_space(engine.descriptions)
            if reward_space is not None:
                self.reward_space = reward_space  # that of one env, as in MO-Gymnasium's vector envs
            self._rewards = RewardReader()
            engine.attach(self.single_observation_space, self.autoreset_mode, shared_memory, reward_space)
            # After the check on shared memory: a batched space takes several times as much as a batch.
            self.observation_space = checks.batched_observation_space(engine.descriptions, observation_mode)
        if max_concurrency is not None:
            engine.limit_concurrency(max_concurrency)
        # The `_async` call that awaits its `_wait`. After a timeout it may be waited for again, or given up.
        self._pending: str | None = None
        self._timed_out: str | None = None
        self._wrapper: Callable[[], object] = lambda: None

    @property
    def num_workers(self) -> int:
        """How many processes hold the envs."""
        return self._engine.num_workers

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def _begin(self, method: str, alone: bool = True) -> None:
        self._engine.check_open()
        pending = self._pending or ("send" if alone and self._engine.out else None)
        if pending is not None:
            raise AlreadyPendingCallError(
                f"Calling `{method}` while waiting for a pending call to `{pending}` to complete.", pending
            )
        self._timed_out = None

    def _before_call(self, method: str, envs: Sequence[int]) -> None:
        self._begin(method, alone=False)

    def _wait(self, name: str, finish: Callable[[float | None], T], timeout: float | None) -> T:
        self._engine.check_open()
        if name not in (self._pending, self._timed_out):
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        check_wait(timeout)
        self._pending = self._timed_out = None
        try:
            return finish(timeout)
        except multiprocessing.TimeoutError as error:
            if failure_of(error) is None:  # ours, and not one that an env raised
                self._timed_out = name
            raise

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Infos]:
        """Reset every env, or those of `options["reset_mask"]`. An integer seed gives env `i` `seed + i`."""
        self._wrapper = _calling_wrapper()
        self._begin_reset(seed, options)
        return self._reset_result(self._engine.collect())

    def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Begin a `reset`."""
        self._begin_reset(seed, options)
        self._pending = "reset"

    def _begin_reset(self, seed: Any, options: dict[str, Any] | None) -> None:
        self._begin("reset_async", alone=False)
        envs, arguments = checks.resets(seed, options, self.num_envs)
        if len(envs) < self.num_envs and (flying := self._engine.out.intersection(envs)):
            raise AlreadyPendingCallError(
                f"Cannot reset envs {sorted(flying)} before `recv` has returned them.", "send"
            )
        self._engine.submit_reset(envs, arguments)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """Finish a `reset_async`. Raises `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._reset_result(self._wait("reset", self._engine.collect, timeout))

    def _reset_result(self, report: StepInfos | None) -> tuple[Any, Infos]:
        return self._engine.results.observations(self.copy), _vector_infos(report, self.num_envs)

    def _split(self, actions: Any) -> list[Any]:
        return checks.split_actions(self.action_space, actions, self.num_envs)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Infos]:
        """Step every env. Returns observations, rewards, terminations, truncations and infos.

        `actions` has a row for each env. Torch's and JAX's arrays will do, from any device and with or without
        gradients. The envs get NumPy arrays of the same dtype, or float32 for one that NumPy lacks. A dict is a batch
        only for a `Dict` space: to step chosen envs, use `send`.
        """
        if self._pending or self._timed_out or self._engine.out:
            self._begin("step_async")
        self._engine.submit(None, actions, self._split, True)
        return self._step_result(self._engine.collect())

    def step_async(self, actions: Any) -> None:
        """Begin a `step`."""
        self._begin("step_async")
        self._engine.submit(None, actions, self._split, True)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, Infos]:
        """Finish a `step_async`. Raises `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._step_result(self._wait("step", self._engine.collect, timeout))

    def _step_result(self, report: StepInfos | None) -> tuple[Any, Array, Array, Array, Infos]:
        buffer = self._engine.results
        return (
            buffer.observations(self.copy),
            buffer.rewards.copy() if buffer.reward_vectors is None else self._rewards.read(buffer),
            buffer.terminations.copy(),
            buffer.truncations.copy(),
            {} if report is None else _vector_infos(report, self.num_envs),
        )

    def send(self, actions: Any, env_ids: Sequence[int] | Array | None = None) -> None:
        """Start a step of some envs, by default all, without waiting. `actions` is a batch over `env_ids`.

        While envs are in flight you may use calls, a masked reset of the others, and `reset()`, which drops their
        results.
        """
        self._begin("send", alone=False)
        if (wrapper := self._wrapper()) is not None:
            raise RuntimeError(
                f"these envs are inside {type(wrapper).__name__}, which `send` and `recv` would skip. "
                "Wrap each env instead, in its factory or with make_vec(wrappers=), or use the wrapper's `step`."
            )
        envs = checks.env_ids(env_ids, self.num_envs)
        checks.check_unsent(envs, self._engine.out)
        self._engine.submit(envs, actions, lambda batch: checks.split_actions(self.action_space, batch, len(envs)))

    def recv(
        self, min_envs: int | None = None, timeout: float | None = None, *, num_envs: int | None = None
    ) -> tuple[Any, Array, Array, Array, Infos, Array]:
        """Wait until `min_envs` of the envs that were sent an action are ready, and return all that are.

        `min_envs` is 1 by default. With `num_envs` in its place, exactly that many are returned: those that have
        waited longest. A compiled policy then always gets the same shape.

        Returns what `step` does, as batches over the env ids that come last. After `timeout` seconds it
        raises `multiprocessing.TimeoutError`, and nothing is lost.
        """
        self._begin("recv", alone=False)
        if not self._engine.out:
            raise NoAsyncCallError("Calling `recv` without any prior call to `send`.", "send")
        if min_envs is not None and num_envs is not None:
            raise ValueError("pass min_envs for at least so many envs, or num_envs for exactly so many, but not both")
        count = next(each for each in (num_envs, min_envs, 1) if each is not None)
        checks.check_min_envs(count, len(self._engine.out), "min_envs" if num_envs is None else "num_envs")
        envs, report = self._engine.collect_first_ready(count, timeout, exact=num_envs is not None)
        buffer = self._engine.results
        ids = np.array(envs)
        places = {env: place for place, env in enumerate(envs)}
        flags = buffer.terminations[ids], buffer.truncations[ids]
        return (
            buffer.observations(envs=envs),
            self._rewards.read(buffer, ids),
            *flags,
            _vector_infos(report, len(envs), places),
            ids,
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, looking through wrappers. An attribute that is no method is returned."""
        self._begin_call(name, args, kwargs)
        return tuple(self._engine.collect_calls())

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Begin a `call`."""
        self._begin_call(name, args, kwargs)
        self._pending = "call"

    def _begin_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._begin("call_async", alone=False)
        checks.check_callable_name(name)
        self._engine.submit_method(name, range(self.num_envs), [(args, kwargs)] * self.num_envs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish a `call_async`. Raises `multiprocessing.TimeoutError` after `timeout` seconds."""
        return tuple(self._wait("call", self._engine.collect_calls, timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every env, looking through wrappers. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, also after restarts. A list or tuple has one value for each env."""
        self._begin("set_attr", alone=False)
        self._engine.set("set_attr", name, range(self.num_envs), checks.attribute_values(values, self.num_envs))

    def configure(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, as `call` does, and again after a restart, unless a later call replaces it.

        A later call of the same method replaces it, unless the two differ in their keywords, or in a text before the
        last argument. So `configure("set_param", "mass", 2)` and `configure("set_param", "friction", 0.5)` are both
        repeated, in their order.
        """
        self._begin("configure", alone=False)
        checks.check_callable_name(name)
        return tuple(self._engine.set("configure", name, range(self.num_envs), [(args, kwargs)] * self.num_envs))

    def branch(
        self,
        fn: Callable[[gymnasium.Env[Any, Any], Any], T],
        plans: Iterable[Any],
        env_id: int = 0,
        seeds: Sequence[int] | Array | Literal["keep"] | None = None,
    ) -> list[T]:
        """Returns `[fn(copy, plan) for plan in plans]`, each on a copy of one env as it is now. Linux only.

        A copy is a short-lived fork of the env's worker, and has the env's wrappers. Copies run side by side, and the
        real env is untouched. `timeout` applies to each call of `fn`. The first copy to fail ends the others.

        Args:
            fn: is sent with its present globals, and what it returns is pickled.
            plans: anything that can be pickled. An array has a plan in each row.
            env_id: the env to copy.
            seeds: by default each copy's generators are seeded anew, in a way that a seeded run repeats. A list has a
                seed for each plan. With "keep", each copy draws what the real env will.

        Raises:
            RuntimeError: a part of the env lies outside its process, or in a thread. The message names it.
        """
        self._begin("branch", alone=False)
        if isinstance(env_id, bool) or not isinstance(env_id, numbers.Integral):
            raise TypeError(f"env_id must be the index of one env, got {env_id!r}")
        if not 0 <= env_id < self.num_envs:
            raise ValueError(f"env_id must be from 0 to {self.num_envs - 1}, got {env_id}")
        if env_id in self._engine.out:
            raise AlreadyPendingCallError(f"Cannot branch env {env_id} before `recv` has returned it.", "send")
        return self._engine.branch(fn, plans, int(env_id), seeds)

    def state_dict(self) -> dict[str, Any]:
        """Where each env is in its episode, as plain data and arrays. It needs `recover="replay"`.

        It also works after a worker is lost, with what your process knows of its envs.
        """
        self._begin("state_dict")
        return states.state_dict(self._engine)

    def load_state_dict(self, state: dict[str, Any]) -> tuple[Any, Infos]:
        """Go back to a `state_dict`, in place of a reset, and return the observations and infos.

        `infos["restored"]` is true for each env that is exactly where it was. The log says why any other is not.

        A load is all or nothing. A state that is damaged, or from other envs, another number of envs or another
        autoreset mode, is a `ValueError` before any env is touched. If an env raises at one of the state's settings,
        all are brought back to where they were. After Ctrl-C in a load, call it again.

        Settings that you made after the save are undone. Where the state does not overwrite one, the envs of that
        worker are built anew.
        """
        self._begin("load_state_dict")
        return self._reset_result(states.load_state_dict(self._engine, state))

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    def close(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the envs and end their workers. May be called twice.

        Args:
            timeout: seconds for the envs to close before force is used; 60 by default.
            terminate: end the workers at once.
        """
        if timeout is not None:
            timeout = _ENDLESS if (seconds := check_wait(timeout)) is None else min(seconds, _ENDLESS)
        gymnasium.vector.VectorEnv.close(self, timeout=timeout, terminate=terminate, **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override, unused-ignore]
        self.closed = True
        if hasattr(self, "_engine"):
            self._engine.close(0 if terminate else timeout)
