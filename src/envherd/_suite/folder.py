"""The `out` folder, which gets each episode as it ends. docs/formats.md describes its files."""

from __future__ import annotations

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
from envherd._suite.outcome import FORMAT, NewerFormat, Outcome, check_format
from envherd._suite.plan import Plan
from envherd._suite.video import SCRATCH_PREFIX

_VIDEOS = "videos"
_MAX_NAMED = 5


class Folder:
    """Opening it changes nothing unless it fits the plan.

    Attributes:
        finished: the episodes that it held when it was opened, but for those that failed.
    """

    def __init__(self, path: object, plan: Plan) -> None:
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
        self.finished, tidy = self._read_episodes()
        if self.finished:
            self._check_suite(plan)
            self._check_episodes(plan)
        else:
            self._check_replaceable(plan)
            self.path.mkdir(parents=True, exist_ok=True)
            _replace(self._suite_file, [json.dumps(_describe(plan), indent=1).encode(), b"\n"])
        if not tidy:
            _replace(self._episodes_file, (each.as_line().encode() for each in self.finished))
        self.finished = [self._without_lost_video(each) for each in self.finished]
        if plan.filmed:
            self.videos.mkdir(exist_ok=True)
        self.remove_scratch()

    def add(self, outcome: Outcome) -> None:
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

    def remove_scratch(self) -> None:
        """Remove the halves of videos that killed workers have left."""
        for scratch in self.videos.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(scratch, ignore_errors=True)

    def _without_lost_video(self, outcome: Outcome) -> Outcome:
        if outcome.video is None or (self.path / outcome.video).is_file():
            return outcome
        return dataclasses.replace(outcome, video=None)

    def _read_episodes(self) -> tuple[list[Outcome], bool]:
        """The finished episodes, and whether the file has just those and can be appended to."""
        if not self._episodes_file.exists():
            return [], True
        finished: dict[tuple[str, int], Outcome] = {}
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

    def _read_line(self, line: bytes, number: int, whole: bool) -> Outcome | None:
        if not line.strip():
            return None
        where = f"line {number} of {str(self._episodes_file)!r}"
        try:
            return Outcome.from_line(line)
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

    def _compare_suite(self, plan: Plan, unreadable: str) -> list[str]:
        """How suite.json differs from the plan. `unreadable` ends the error if it describes no evaluation."""
        where = repr(str(self._suite_file))
        try:
            stored = json.loads(self._suite_file.read_bytes())
            check_format(stored)
            return _differences(stored, _describe(plan))
        except NewerFormat as error:
            raise ValueError(f"{where} {error}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{where} cannot be read ({error!r}). {unreadable}") from None

    def _check_replaceable(self, plan: Plan) -> None:
        """With no episodes, any evaluation's suite.json may go. A user's own file of that name may not."""
        if self._suite_file.exists():
            self._compare_suite(plan, "It was not written by evaluate_policy. Move it, or pass another folder as out=.")

    def _check_suite(self, plan: Plan) -> None:
        unreadable = "It says what the episodes beside it belong to. Put it back, or pass another folder as out=."
        if differences := self._compare_suite(plan, unreadable):
            raise ValueError(
                f"out={str(self.path)!r} holds the results of another evaluation: {'; '.join(differences)}. "
                "Pass the same arguments to carry on with it, or another folder."
            )

    def _check_episodes(self, plan: Plan) -> None:
        seeds = set(plan.seeds)
        for each in self.finished:
            if each.task not in plan.tasks or each.seed not in seeds:
                raise ValueError(
                    f"{str(self._episodes_file)!r} has seed {each.seed} of task {each.task!r}, which is no part of "
                    "this evaluation. Delete that line, or pass another folder as out=."
                )


def _describe(plan: Plan) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "tasks": {task.name: task.id for task in plan.tasks.values()},
        "seeds": plan.seeds,
        "max_steps": plan.max_steps,
        "chunk": plan.chunk,
        "success": {"function": True} if callable(plan.success) else plan.success,
    }


def _differences(stored: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    found = []
    if extra := [name for name in stored["tasks"] if name not in asked["tasks"]]:
        found.append(f"it has {_named(extra)}, which this call lacks")
    if lacking := [name for name in asked["tasks"] if name not in stored["tasks"]]:
        found.append(f"it lacks {_named(lacking)}")
    for name, new in asked["tasks"].items():
        old = stored["tasks"].get(name)
        if old is not None and new is not None and old != new:
            found.append(f"its task {name!r} is {old!r}, not {new!r}")
    if set(stored["seeds"]) != set(asked["seeds"]):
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
