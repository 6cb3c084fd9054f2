"""Checks that what the program has set has reached a group's first workers, and decides what to do if it has not."""

from __future__ import annotations

import functools
import logging
import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from envherd._program import code, program_thread, walk
from envherd._program.installed import is_installed
from envherd._program.modules import is_users
from envherd._program.reach import Global, Reach
from envherd._runtime import system
from envherd._runtime.inheriting import outcome
from envherd._runtime.inheriting.comparison import Ask, Comparison, Findings
from envherd._runtime.options import Options
from envherd._runtime.snapshot import obstacles, preparing, runtimes
from envherd._runtime.worker import output
from envherd._runtime.worker.inherit.inspection import Watched
from envherd._runtime.worker.inherit.scope import Scope
from envherd.errors import WorkerError

log = logging.getLogger("envherd")

# Only a new interpreter reads the variables whose names begin so.
_READ_AT_START = ("PYTHON", "LD_")


class FallBack(NamedTuple):
    """The workers are to start again, from a snapshot. `unseeded` is as in `Findings`."""

    reason: str
    unseeded: list[Any]


class Arrival:
    """One group's check. docs/inheriting.md has the table that it follows."""

    def __init__(
        self, options: Options, code: list[Any], likely: Sequence[Any], edited: Collection[str], lost: list[str]
    ) -> None:
        """`code` is what the workers start with. Of what is only `likely`, nothing is said until a task needs it."""
        self._options = options
        self._code = code
        self._likely = likely
        self._is_guessed = bool(likely)
        self._edited = edited
        self._lost = [Watched(Global("", ""), (), sentence, True) for sentence in lost]
        self._obstacle = ""
        self._findings = Findings()
        self.is_done = False

    def compare(self, classes: list[Global], worker: Ask, control: Ask) -> FallBack | None:
        """`classes` are those of the objects that the worker has built. There are none if its start has failed."""
        self.is_done = True
        built = [walk.attribute(sys.modules.get(each.module), each.name) for each in classes]
        built = [each for each in built if walk.is_a(each, type)]
        scope = self._scope = Scope(Reach([*self._code, *self._likely]), built)
        own = [*self._code, *built]
        roots = [*own, *self._likely]
        self._code = []
        self._likely = ()
        running = program_thread.running_code() if self._is_guessed else ()  # as in `pool.submit(sim.run)`
        roots += (name for each in running if not is_installed(each.co_filename) for name in code.mentioned(each))
        reach = scope.reach(roots)
        comparison = Comparison(reach, scope, self._options.initializer, self._options.per_process, self._edited)

        def needed_imports() -> Collection[str]:
            """Those of a registered env count only if some code names its id, or if the start has failed."""
            return scope.reach(roots, named_envs_only=bool(classes)).imports

        found = self._findings = comparison.run(worker, control, needed_imports)
        found.unsure += self._lost
        needed = [*found.settings, *found.unsure]
        if not needed and not found.on_demand:
            log.debug("envherd's workers have started clean, and have all that their code can read of your program.")
            return None
        # The script's own use of a library is no reason to think that a task needs what that has changed.
        sure = [each for each in needed if not self._is_guessed or is_users(sys.modules.get(each.root.module))]
        self._obstacle = self._find_obstacle(own, is_needed=bool(sure))
        if not self._obstacle:
            return FallBack(outcome.listed([*needed, *found.on_demand]), found.unseeded)
        log.info(
            "envherd's workers have started clean, for %s.\n  %s",
            self._obstacle,
            outcome.listed([*needed, *found.on_demand]),
        )
        return None

    def _find_obstacle(self, own: list[Any], is_needed: bool) -> str:
        """Why no snapshot is taken. Unless one `is_needed`, it must not have any cost that a clean start lacks."""
        options = self._options
        if options.backend != "local" or not system.machine.CAN_SNAPSHOT:
            return "only local workers on Linux can have one"
        if variables := options.variables_for(0):
            if self._findings.from_variables:
                return f"{self._findings.from_variables} would then not follow env_vars"
            if at_start := [name for name in variables if name.startswith(_READ_AT_START)]:
                return f"{at_start[0]} in env_vars would then do nothing"
        if not is_needed:
            if self._findings.handle:
                return f"the workers would then share {self._findings.handle} with your program"
            if obstacles.other_threads() or runtimes.started():
                return "your program has other threads (to take one all the same, pass inherit='all')"
            if options.threads_per_worker > 1:
                return "its workers could not use threads_per_worker"
        if found := preparing.obstacle(own, Reach.whole(own)):
            return found[0]
        return obstacles.live_resource(own, self._scope.reach(own))

    def remark(self) -> str:
        """For the error of a start that has failed."""
        places = [*self._findings.settings, *self._findings.unsure]
        return outcome.message(places, self._obstacle) if places else ""

    def report(self, watch: Callable[[list[Watched], Any, Scope, str], object]) -> None:
        """Raise or warn. `watch` has the workers look at some places again, as `Inspection.watch` does."""
        found = self._findings
        if self._is_guessed:
            found.unsure += (each for each in found.on_demand if each.must_change)
            found.on_demand = [each for each in found.on_demand if not each.must_change]
        elif found.settings:
            raise WorkerError(outcome.message(found.settings, self._obstacle).removeprefix("envherd: "))
        elif found.unsure:
            program_thread.call(functools.partial(output.warn, outcome.message(found.unsure, self._obstacle)))
        if found.on_demand:
            watch(found.on_demand, found.description, self._scope, outcome.template(found.on_demand, self._obstacle))
        self._findings = Findings(found.settings, found.unsure) if self._is_guessed else Findings()

    def check_sent(self, value: object) -> None:
        """For a task, whose code was only guessed at the start."""
        found = self._findings
        if not (found.settings or found.unsure):
            return
        reach = self._scope.reach([value])
        modules = self._scope.reach([value], named_envs_only=True).imports

        def is_needed(root: Global) -> bool:
            """`__name__` stands for a module's import, and no name for a library's setting."""
            return root.module in (*modules, "") if root.name in ("__name__", "") else root in reach.globals

        def needed(places: list[Watched]) -> list[Watched]:
            return [each for each in places if is_needed(each.root)]

        if missing := needed(found.settings):
            raise pickle.PicklingError(outcome.message(missing, self._obstacle).removeprefix("envherd: "))
        if missing := needed(found.unsure):
            found.unsure = [each for each in found.unsure if each not in missing]
            output.warn(outcome.message(missing, self._obstacle))
