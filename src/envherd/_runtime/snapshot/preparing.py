"""Readies the program to be forked, when workers need what only a fork can give."""

from __future__ import annotations

import atexit
import functools
import gc
import math
import os
import pickle
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from envherd._program import program_thread, walk
from envherd._program.modules import home_of, is_users
from envherd._program.reach import Reach
from envherd._runtime.options import Options
from envherd._runtime.serialization import classes, pickling, sharing
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.snapshot import files, obstacles, runtimes
from envherd._runtime.system import omp_runtimes
from envherd._runtime.system.interface import ProgramSnapshot
from envherd._runtime.worker import output, processes

_DEBUGGER = "a debugger (debugpy or PyCharm) is attached", "To debug, pass num_workers=0."


def obstacle(roots: list[Any], reach: Reach) -> tuple[str, str] | None:
    """Why the code that has `reach` would hang or fail in a fork of the program, and what to do about that."""
    if runtimes.debugger_is_attached():
        return _DEBUGGER
    if used := _used_by(reach, runtimes.started()):
        remedy = f"Make the workers before you first use {used}. If they never call it, pass inherit='all'."
        return f"it has started {used}, which the workers' code uses", remedy
    if served := obstacles.served_by_a_thread(roots, reach):
        return (
            f"{served}, which a fork leaves behind",
            "Make it inside the factory. If the workers never use it, pass inherit='all'.",
        )
    return None


def prepare_snapshot(
    code: list[PickledCode],
    inherited: dict[int, Any],
    options: Options,
    likely: Sequence[Any],
    unseeded: Sequence[Any] | None = None,
) -> ProgramSnapshot:
    """`code` and `inherited` are what the workers start with, and `likely` is what they may be sent later.

    `unseeded` is for a snapshot that takes the place of a clean start: the generators that must still differ between
    workers. The code then arrives as its pickles, as it would have.
    """
    import envherd._runtime.worker.serving  # noqa: F401 - no import is safe after the fork

    roots = [*(each.loaded for each in code), *inherited.values()]
    reach = Reach.whole(roots)
    is_unasked = options.inherit != "all"
    if found := obstacle(roots, reach) if is_unasked else runtimes.debugger_is_attached() and _DEBUGGER:
        _refuse(code, options, *found)
    started = runtimes.started()
    open_files = files.Files()
    # A snapshot that the user did not ask for must not keep open the files that its workers cannot use.
    unused = open_files.out_of_reach([*roots, *_referred_to_later(likely)]) if is_unasked else []
    served = "" if is_unasked else obstacles.served_by_a_thread(roots, reach)
    risks = _risks(started, served)
    if risks:
        program_thread.call(functools.partial(output.warn, risks))
    for each in code if unseeded is None else ():
        each.inherit()
    objects = {**inherited, **{id(each.loaded): each.loaded for each in code if unseeded is None}}
    by_value = _classes_by_value()
    pools = omp_runtimes.thread_pools()
    writers = open_files.writers(without=unused)

    def prepare() -> None:
        gc.freeze()  # the caller's garbage, such as its temporary folders, is not ours to collect
        processes.forget_caller()
        atexit.register(files.flush, writers)  # a worker does not find frozen objects by itself
        sharing.inherited.update(objects)
        for cls in by_value:
            classes.inherit(cls, pickling.digest if id(cls) in reach.objects else None)
        processes.at_start.extend(functools.partial(_seed_from_entropy, each) for each in unseeded or ())
        sys.stdin = open(os.devnull)  # noqa: SIM115
        runtimes.do_without_threads(pools, options.threads_per_worker)

    files.flush([*writers, sys.stdout, sys.stderr])  # or each worker would write what is buffered once more
    return ProgramSnapshot(prepare, unused, functools.partial(_check_sent, started if is_unasked else []))


def _seed_from_entropy(generator: Any) -> None:
    if hasattr(generator, "seed"):  # those of `random` and torch, and a `RandomState`
        generator.seed()
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.__init__()  # its seed sequence too, from which it spawns


def _used_by(reach: Reach, started: list[runtimes.Runtime]) -> str:
    """The names of the runtimes that this code would call."""
    return " and ".join(runtime.name for runtime in started if runtime.is_used(reach))


def _referred_to_later(likely: Sequence[Any]) -> list[Any]:
    """What a later pickle may name and not copy: the user's modules, and the classes of the script."""
    if not likely:
        return []
    modules = [each for name, each in list(sys.modules.items()) if name != "__main__" and is_users(each)]
    return [*modules, *(each for each in likely if issubclass(type(each), type))]


def _check_sent(started: list[runtimes.Runtime], value: object, what: str) -> None:
    if started and (used := _used_by(Reach.whole([value]), started)):
        raise pickle.PicklingError(
            f"{what} uses {used}, and would hang or fail: the workers were forked from your program after it had "
            f"started {used}. Make the workers before you first use {used}. If it is never called, pass inherit='all'."
        )


def _refuse(code: list[PickledCode], options: Options, reason: str, remedy: str) -> NoReturn:
    problem = f"a fork of your program would hang or fail, for {reason}. {remedy}"
    if options.inherit == "all":
        raise ValueError(f"inherit='all' cannot be had: {problem}")
    for each in code:
        each.check(f"Workers could only inherit it, and {problem}")  # names the object
    raise pickle.PicklingError(
        f"The workers need an object that they can only inherit, such as a multiprocessing queue or lock in one of "
        f"your modules, and {problem} To start them without it, pass inherit='none'."
    )


def _classes_by_value() -> list[type]:
    """The classes that would travel by value. Each is given its token now, so that the snapshot has it too."""
    chosen = []
    for cls in walk.Walk(math.inf).add([object], type.__subclasses__).objects.values():
        home = sys.modules.get(home_of(cls))
        if (
            isinstance(home, ModuleType)
            and is_users(home)
            and (pickling.goes_by_value(home) or "<" in cls.__qualname__)
        ):
            classes.token_of(cls)
            chosen.append(cls)
    return chosen


def _risks(started: list[runtimes.Runtime], served: str) -> str:
    """The warning, if one is due."""
    risks = [f"it has started {runtime.name}, which the workers then cannot use" for runtime in started]
    if served:
        risks.append(f"{served}, and so cannot work in the workers")
    if names := [thread.name for thread in obstacles.other_threads()]:
        risks.append(f"it has other threads ({', '.join(names[:5])}), and a lock that one holds stays held")
    if not risks:
        return ""
    return (
        f"envherd forks your program, so that workers inherit what cannot be sent to them. That is risky, for "
        f"{'; and '.join(risks)}. Start the workers earlier. The log of 'envherd' says at INFO what calls for the fork."
    )
