"""The `out` folder, which gets each episode as it ends. docs/formats.md describes its files."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from envherd._runtime.diagnostics.messages import spans
from envherd._suite.outcome import EpisodeOutcome, NewerFormat, check_format
from envherd._suite.plan import SuiteSpec
from envherd._suite.video import SCRATCH_PREFIX

# Of suite.json. Format 1 has no "policy_id".
_FORMAT = 2
_VIDEOS = "videos"
_MAX_NAMED = 5


class Folder:
    """Opening it changes nothing unless it fits the plan. It is locked until the end of the `with` block.

    Attributes:
        finished: the episodes that it held when it was opened, but for those that failed.
    """

    def __init__(self, path: object, plan: SuiteSpec, policy_id: str | None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"out must be the path of a folder, got {path!r}")
        if not os.fspath(path):
            raise ValueError("out is empty: pass the path of a folder, or None")
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {str(self.path)!r} is a file")
        self.videos = self.path / _VIDEOS
        self._suite_file = self.path / "suite.json"
        self._episodes_file = self.path / "episodes.jsonl"
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._locked())
            self._open(plan, policy_id)
            stack.callback(self._remove_scratch)
            self._closing = stack.pop_all()

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        """The system releases the lock when this process ends, however it does."""
        import filelock  # here, so that workers do not load it

        try:
            return filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise RuntimeError(
                f"out={str(self.path)!r} is in use by another evaluation. Wait until that has ended, or pass another "
                "folder."
            ) from None

    def _open(self, plan: SuiteSpec, policy_id: str | None) -> None:
        self.finished, tidy = self._read_episodes()
        suite = _describe(plan, policy_id)
        if self.finished:
            self._check_suite(suite)
            self._check_episodes(plan)
        else:
            self._check_replaceable(suite)
        _replace(self._suite_file, [json.dumps(suite, indent=1).encode(), b"\n"])
        if not tidy:
            _replace(self._episodes_file, (each.as_line().encode() for each in self.finished))
        self.finished = [self._without_lost_video(each) for each in self.finished]
        if plan.filmed:
            self.videos.mkdir(exist_ok=True)
        self._remove_scratch()

    def add(self, outcome: EpisodeOutcome) -> None:
        with self._episodes_file.open("ab") as file:
            file.write(outcome.as_line().encode())

    def add_video(self, task: str, seed: int, data: bytes) -> str:
        """Returns the file's path within the folder."""
        # A name may hold anything. The digest tells apart those that differ only in case, or in what is dropped.
        letters = re.sub(r"[^A-Za-z0-9]+", "-", task)[:60].strip("-") or "task"
        digest = hashlib.sha256(task.encode(errors="surrogatepass")).hexdigest()[:8]
        name = f"{letters}-{digest}-seed{seed}.mp4"
        _replace(self.videos / name, [data])
        return f"{_VIDEOS}/{name}"

    def _remove_scratch(self) -> None:
        """Remove the halves of videos that killed workers have left."""
        for scratch in self.videos.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(scratch, ignore_errors=True)

    def _without_lost_video(self, outcome: EpisodeOutcome) -> EpisodeOutcome:
        if outcome.video is None or (self.path / outcome.video).is_file():
            return outcome
        return dataclasses.replace(outcome, video=None)

    def _read_episodes(self) -> tuple[list[EpisodeOutcome], bool]:
        """The finished episodes, and whether the file has just those and can be appended to."""
        if not self._episodes_file.exists():
            return [], True
        finished: dict[tuple[str, int], EpisodeOutcome] = {}
        tidy = True
        with self._episodes_file.open("rb") as file:
            for number, line in enumerate(file, 1):
                whole = line.endswith(b"\n")
                outcome = self._read_line(line, number, whole)
                if outcome is None or outcome.error is not None or (outcome.task, outcome.seed) in finished:
                    tidy = False
                else:
                    finished[outcome.task, outcome.seed] = outcome
                    tidy = tidy and whole
        return list(finished.values()), tidy

    def _read_line(self, line: bytes, number: int, whole: bool) -> EpisodeOutcome | None:
        if not line.strip():
            return None
        where = f"line {number} of {str(self._episodes_file)!r}"
        try:
            return EpisodeOutcome.from_line(line)
        except NewerFormat as error:
            raise ValueError(f"{where} {error}") from None
        except ValueError as error:
            # A kill can cut only the last line short. If that is the first too, and the file was never ours,
            # there is no suite.json beside it. A carriage return means many lines, with other line ends.
            if not whole and b"\r" not in line and self._suite_file.exists():
                return None
            raise ValueError(
                f"{where} is not an episode: {error}. The file must be UTF-8, with one JSON object on each line. "
                "If you delete that line, its episode is played again."
            ) from None

    def _compare_suite(self, suite: dict[str, Any], unreadable: str) -> tuple[object, list[str]]:
        """The stored `policy_id`, and how the rest of suite.json differs.

        `unreadable` ends the error if the file describes no evaluation.
        """
        where = repr(str(self._suite_file))
        try:
            stored = json.loads(self._suite_file.read_bytes())
            check_format(stored, _FORMAT)
            return None if stored["format"] == 1 else stored["policy_id"], _differences(stored, suite)
        except NewerFormat as error:
            raise ValueError(f"{where} {error}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{where} cannot be read ({error!r}). {unreadable}") from None

    def _check_replaceable(self, suite: dict[str, Any]) -> None:
        """With no episodes, any evaluation's suite.json may go. A user's own file of that name may not."""
        if self._suite_file.exists():
            foreign = "It was not written by evaluate_policy. Move it, or pass another folder as out=."
            self._compare_suite(suite, foreign)

    def _check_suite(self, suite: dict[str, Any]) -> None:
        unreadable = "It says what the episodes beside it belong to. Put it back, or pass another folder as out=."
        stored_id, differences = self._compare_suite(suite, unreadable)
        policy_id = suite["policy_id"]
        holds = f"out={str(self.path)!r} holds"
        if differences:
            raise ValueError(
                f"{holds} the results of another evaluation: {'; '.join(differences)}. To carry on with it, pass the "
                "same arguments and its policy_id. Tasks and episodes may be added. Otherwise pass another folder."
            )
        if stored_id is None and policy_id is None:
            raise ValueError(
                f"{holds} episodes, and nothing shows that they are this policy's. If they are, name the policy, as in "
                "policy_id='step-40000', and the evaluation carries on. For another policy, pass another folder."
            )
        if stored_id not in (None, policy_id):
            raise ValueError(
                f"{holds} episodes of policy_id={stored_id!r}, but this call has policy_id={policy_id!r}. To carry on "
                f"with the same policy, pass policy_id={stored_id!r}. For another policy, pass another folder."
            )

    def _check_episodes(self, plan: SuiteSpec) -> None:
        seeds = set(plan.seeds)
        for each in self.finished:
            if each.task not in plan.tasks or each.seed not in seeds:
                raise ValueError(
                    f"{str(self._episodes_file)!r} has seed {each.seed} of task {each.task!r}, which is no part of "
                    "this evaluation. Delete that line, or pass another folder as out=."
                )


def _describe(plan: SuiteSpec, policy_id: str | None) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "policy_id": policy_id,
        "tasks": {name: task.id for name, task in plan.tasks.items()},
        "seeds": plan.seeds,
        "max_steps": plan.max_steps,
        "chunk": plan.chunk,
        "success": {"function": True} if callable(plan.success) else plan.success,
    }


def _differences(stored: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    """More tasks and more seeds are no difference."""
    found = []
    if extra := [name for name in stored["tasks"] if name not in asked["tasks"]]:
        found.append(f"it has {_named(extra)}, which this call lacks")
    for name, new in asked["tasks"].items():
        old = stored["tasks"].get(name)
        if old is not None and new is not None and old != new:
            found.append(f"its task {name!r} is {old!r}, not {new!r}")
    if not set(stored["seeds"]) <= set(asked["seeds"]):
        found.append(f"its seeds are {spans(stored['seeds'])}, not {spans(asked['seeds'])}")
    for name in ("max_steps", "chunk", "success"):
        if stored[name] != asked[name]:
            found.append(f"its {name} is {_shown(stored[name])}, not {_shown(asked[name])}")
    return found


def _shown(argument: object) -> str:
    return "a function" if isinstance(argument, dict) else repr(argument)


def _named(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    noun = "tasks" if len(names) > 1 else "task"
    return f"the {noun} {', '.join(map(repr, names[:_MAX_NAMED]))}{more}"


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    """Write a file, which is whole or as it was whenever the program is killed."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
