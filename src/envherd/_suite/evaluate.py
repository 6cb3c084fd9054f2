"""`envherd.evaluate_policy`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from envherd._pacing import PolicyTimes, serve
from envherd._runtime.options import MAX_WORKERS, Options, PoolArgs, check_count
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.group import WorkerGroup, log, service_spec
from envherd._suite.backlog import Backlog
from envherd._suite.folder import Folder
from envherd._suite.plan import Source, Success, SuiteSpec
from envherd._suite.playing import Act, SlotRows
from envherd._suite.progress import progress_bar
from envherd._suite.report import Report
from envherd._suite.results import Results
from envherd._suite.service import Rules, SlotService
from envherd._suite.slots import EpisodeScheduler
from envherd._suite.video import require_encoder

if TYPE_CHECKING:
    from typing_extensions import Unpack


def evaluate_policy(
    act: Act,
    tasks: Mapping[str, Source] | Source,
    episodes: int = 50,
    seed: int | Iterable[int] = 0,
    num_envs: int | None = None,
    max_steps: int | None = None,
    chunk: int | None = None,
    success: Success = "is_success",
    videos: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    *,
    policy_id: str | None = None,
    **options: Unpack[PoolArgs],
) -> Report:
    """Play each task's episodes once, to their ends, with a policy that stays in your process.

    **Tasks.** A single id is its own name. A single factory is named after its function, or "task".

    **Actions.** For a `Dict` or `Tuple` space, return a dict or tuple of batches. The env gets your dtype, or float32
    for floats that NumPy lacks. A wrong shape, a NaN or a discrete action out of range is a `ValueError`, and so is a
    float for a discrete action if the env refuses it. A `Box`'s bounds are left to the env. Actions of a chunk that
    come after the episode's end are dropped.

    **Batches.** While steps are quick beside the policy, one call gets all of a task's live episodes. Otherwise it gets
    one half while the other half steps. It never waits for a late env for much longer than a call takes.

    **Success** is a bool or a number, alone or as the one element of an array or list. None and NaN are false, and
    anything else is a `ValueError`. A function runs in your process. If all of a task's episodes end without the key, a
    warning lists the keys there were. They count as misses, since some envs add the key only on success. If no task had
    it, the call ends in a `ValueError` whose `report` attribute has the returns and lengths.

    **Failures.** If a factory raises, crashes or passes `start_timeout`, its task's episodes are reported as failed.
    `max_restarts` gives it that many more tries, or two at most for an exception. Without that option, the error is
    raised if no task can be built. If only some slots can build a task, those play all of it. `restart_window` has no
    effect. An error of `act`'s is always raised.

    **The folder.** A later call may add tasks and episodes. It raises `ValueError` before anything is played if it has
    another `policy_id` or none, lacks a stored task or seed, or has another `max_steps`, `chunk` or `success`. A folder
    that has no `policy_id` takes the one that you pass. One that another call is using raises `RuntimeError`, until
    that call or its process ends. The log says at `INFO` how many episodes were loaded and played.

    **Videos.** A frame is an array or tensor of shape `(height, width)`, or with 1, 3 or 4 channels after that, or a
    batch of one such. In frames that are not uint8, white is 1, 255 or 65535: the least that suits the frames so far.
    If a film cannot be made, the log says why, and the episode counts without one. If the renderer crashes or passes
    `timeout`, the episode is played again unfilmed. A video that you delete is left out of later reports, and is not
    filmed again.

    Args:
        act: is called as `act(observations, episodes)` with a batch of live episodes of one task, and returns an
            action for each row. NumPy's, torch's and JAX's arrays will do.
        tasks: maps names to Gymnasium ids or to functions that make an env. It may also be just one of those.
        episodes: how many for each task.
        seed: episode `k` of each task has the seed `seed + k`. A list of seeds replaces this and `episodes`.
        num_envs: the most envs that exist at once, each in a process; by default one for each usable core.
        max_steps: ends an episode that the env has not ended by then.
        chunk: `act` returns this many actions for each row, as `[rows, chunk, ...]`, which are played in turn.
        success: an episode succeeds if this key of the info is true at any step. It may also be a function of the
            last info, or None to count no successes.
        videos: how many episodes of each task to film, into `out`.
        out: a folder that gets each episode as it ends. A call with its `policy_id` plays only what is missing.
        progress: draws a bar on stderr, if that is a terminal.
        policy_id: names the policy, such as "step-40000". A folder that has episodes is continued only under the
            name that it has stored.
        **options: those that every envherd class takes, and `max_worker_memory`. `max_restarts` is how often each
            episode may be played again, `timeout` is for one reset or step, and `start_timeout` for one build.
    """
    if not callable(act):
        raise TypeError(f"act must be a function of (observations, episodes) that returns actions, got {act!r}")
    plan = SuiteSpec.parse(tasks, episodes, seed, max_steps, chunk, success, videos)
    if not isinstance(policy_id, str | None):
        raise TypeError(f"policy_id must be text that names the policy, such as 'step-40000', got {policy_id!r}")
    if policy_id == "":
        raise ValueError("policy_id is empty: pass text that names the policy, such as 'step-40000'")
    if num_envs is not None:
        num_envs = check_count("num_envs", num_envs, most=MAX_WORKERS)
    checked = Options.parse(options, PoolArgs)
    if plan.filmed:
        if out is None:
            raise ValueError(f"videos={videos} needs a folder to put them in: pass out= too")
        require_encoder()
    with contextlib.nullcontext() if out is None else Folder(out, plan, policy_id) as folder:
        results = Results(plan, folder)
        if results.done < results.total:
            _play_missing(act, plan, results, folder, num_envs, checked, progress)
    played = results.played - results.loaded
    log.info("envherd: %d episodes were loaded, %d were played and %d failed.", results.loaded, played, results.failed)
    return results.report()


def _play_missing(
    act: Act,
    plan: SuiteSpec,
    results: Results,
    folder: Folder | None,
    num_envs: int | None,
    options: Options,
    progress: bool,
) -> None:
    backlog = Backlog(results.missing())
    # Each factory is a pickle of its own, so that a worker loads only the task in hand.
    factories = {name: inheritance.pack(task.make, f"tasks[{name!r}]", options) for name, task in plan.tasks.items()}
    scratch = folder.videos if folder is not None and options.backend == "local" else None
    rules = Rules(plan.max_steps, plan.success_key, scratch)
    with contextlib.closing(WorkerGroup(options, factories.values(), service=SlotService)) as group:
        count = min(num_envs or group.cores(), len(backlog))
        group.start([service_spec(SlotService, slot, rules) for slot in range(count)])
        scheduler = EpisodeScheduler(group, factories, plan.filmed, backlog, results)
        with progress_bar(progress, results.total, results.done, results.summary()) as show:
            serve(SlotRows(act, plan, scheduler, lambda: show(results.done, results.summary())), PolicyTimes())
    if scheduler.build_error is not None and not results.played and not options.max_restarts:
        raise scheduler.build_error  # there is nothing to report, and nobody asked to carry on after errors
