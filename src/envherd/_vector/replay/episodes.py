"""What is remembered of envs, as typed values. `formats.py` turns them into the stored form and back."""

from __future__ import annotations

import dataclasses
import struct
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

# Under this name a worker attaches a `Start` to the reply of the step or reset that began an episode.
START = "episode"


class Setting(NamedTuple):
    """A change that the user made to an env, and that a new env must be given too.

    Attributes:
        kind: "set_attr", "configure" or "reset_options".
        value: for "configure", the `(args, kwargs)`.
        size: the bytes that the caller holds for it.
        target: for "configure", the arguments that may say what is set: `("mass",)` for `set_param("mass", 2)`.
    """

    kind: str
    name: str
    value: Any
    size: int = 0
    target: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, ...]:
        """A setting replaces an earlier one with the same key."""
        return self.kind, self.name, *self.target


class Digests(NamedTuple):
    """Checksums of what an env holds, by names such as "Curriculum.level".

    Attributes:
        changed: of those that have changed since the env's first reset.
        unchanged: of the others. Unless `thorough`, only the floats and arrays of the user's layers are taken, and
            what has come into reach since the first reset.
        thorough: large values were read too.
        unknown: the names that have no checksum. None in an earlier release's state: see `earlier_checksums.py`.
    """

    changed: dict[str, int]
    unchanged: dict[str, int]
    thorough: bool = False
    unknown: list[str] | None = None


class Snapshot(NamedTuple):
    """What an env holds at one moment, besides the episode that a replay brings back. An empty part is left as it is.

    Attributes:
        generators: the pickled states of its random generators.
        kept: the pickled dict of its kept attributes.
        digests: what a replay is to find. Unlike the other two, these cannot be put back.
    """

    generators: bytes = b""
    kept: bytes = b""
    digests: Digests | None = None

    @property
    def size(self) -> int:
        digests = 0 if self.digests is None else len(self.digests.changed) + len(self.digests.unchanged)
        return len(self.generators) + len(self.kept) + 100 * digests

    def over(self, earlier: Snapshot) -> Snapshot:
        """This one, with its empty parts filled from an earlier one."""
        return Snapshot(
            self.generators or earlier.generators, self.kept or earlier.kept, self.digests or earlier.digests
        )


# By attribute, the lists to which a wrapper adds an entry for each episode. Sent whole each time, they would cost
# more with every episode, so a worker sends only each one's `(offset, new entries)`.
Lists = dict[str, list[Any]]
Appended = dict[str, tuple[int, list[Any]]]


class Start(NamedTuple):
    """A worker's report of a reset.

    Attributes:
        arguments: the pickled keyword arguments; empty if there were none.
        snapshot: its generators and kept attributes are from just before the reset, its digests from just after.
    """

    arguments: bytes
    snapshot: Snapshot
    appended: Appended


@dataclasses.dataclass
class Episode:
    """All that is needed to play it again.

    Attributes:
        arguments, start, settings: those of its reset.
        actions: one for each step since.
        checks: of the first observation, and then of each step's results.
        changes: the settings that were made after so many steps.
        snapshots: by the number of steps, the env after a call had changed it, or as it was saved.
        resets: the arguments of resets that took the place of these steps, and after which the game went on.
    """

    arguments: dict[str, Any]
    start: Snapshot = dataclasses.field(default_factory=Snapshot)
    settings: list[Setting] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    checks: list[int] = dataclasses.field(default_factory=list)
    changes: list[tuple[int, Setting]] = dataclasses.field(default_factory=list)
    snapshots: dict[int, Snapshot] = dataclasses.field(default_factory=dict)
    resets: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def copy(self) -> Episode:
        """One that later steps and calls leave alone."""
        return dataclasses.replace(
            self,
            actions=list(self.actions),
            checks=list(self.checks),
            changes=list(self.changes),
            snapshots=dict(self.snapshots),
            resets=dict(self.resets),
        )

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Note how the env is after the steps so far."""
        steps = len(self.actions)
        self.snapshots[steps] = snapshot.over(self.snapshots.get(steps, Snapshot()))


@dataclasses.dataclass
class EnvState:
    """What another env needs in order to take one's place.

    Attributes:
        seed: the last that it was reset with.
        settings: the present ones, oldest first. The list is replaced and never changed, for episodes share it.
        kept: as in `Snapshot`, the newest that the caller has heard of.
        lists: as they were when its episode began.
        episode: the one to replay, if there is one.
        obstacle: why there is none, if one was wanted.
    """

    seed: int | None = None
    settings: list[Setting] = dataclasses.field(default_factory=list)
    kept: bytes = b""
    lists: Lists = dataclasses.field(default_factory=dict)
    episode: Episode | None = None
    obstacle: str | None = None


@dataclasses.dataclass
class Checkpoint:
    """A vector env's state.

    Attributes:
        kind: the name of its flavour.
        identities: for each env, what must be the same for a state to belong to it.
    """

    kind: str
    autoreset_mode: str
    identities: list[str]
    envs: list[EnvState]


def check(parts: Iterable[Any]) -> int:
    """A checksum of some buffers."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value


class Result(NamedTuple):
    """One env's results of one step. `observation` is a checksum."""

    reward: float
    terminated: bool
    truncated: bool
    observation: int

    def check(self, first: bool) -> int:
        """An entry of `Episode.checks`. The `first` is of the observation alone."""
        if first:
            return self.observation
        return zlib.crc32(struct.pack("<d??", self.reward, self.terminated, self.truncated), self.observation)
