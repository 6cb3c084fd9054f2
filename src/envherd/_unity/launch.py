"""How players are started, and where their output can be found. Caller and worker both use this."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading

from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.exception import UnityEnvironmentException

from envherd._runtime.options import MAX_ENVS, check_count, check_seconds

# The bytes of each player's output that are kept for reports.
TAIL_SIZE = 4096


class Tail:
    """The end of what a player has printed, padded with zeros in front."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray(TAIL_SIZE))
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            self._memory[:] = (self._memory.tobytes() + data)[-TAIL_SIZE:]

    def move(self, memory: memoryview) -> None:
        """Keep it in `memory` from now on."""
        with self._lock:
            memory[:] = self._memory
            self._memory = memory

    def __bytes__(self) -> bytes:
        return self._memory.tobytes()


@dataclasses.dataclass(frozen=True)
class Launch:
    """`UnityEnvironment`'s arguments, for all the players."""

    file_name: str | None
    num_envs: int
    seed: int
    base_port: int | None
    no_graphics: bool
    no_graphics_monitor: bool
    timeout_wait: float
    additional_args: tuple[str, ...]
    log_folder: str | None
    num_areas: int

    def __post_init__(self) -> None:
        count = check_count("num_envs", self.num_envs, most=MAX_ENVS)
        check_count("num_areas", self.num_areas, most=MAX_ENVS)
        check_seconds("timeout_wait", self.timeout_wait or 0)
        if check_count("seed", self.seed, least=-(2**31)) + count > 2**31:
            raise ValueError(
                f"seed + num_envs must be at most 2**31, since Unity's seeds have 32 bits: got {self.seed}"
            )
        if self.base_port is not None and check_count("base_port", self.base_port) + count > 2**16:
            raise ValueError(f"base_port + num_envs must be at most 65536, got base_port={self.base_port}")
        if self.file_name is None and count > 1:
            raise ValueError("num_envs must be 1 without a file_name, because there is only one Unity Editor")
        if self.file_name is not None and validate_environment_path(self.file_name) is None:
            raise UnityEnvironmentException(
                f"There is no Unity player at {self.file_name!r} (the working folder is {os.getcwd()}). "
                "Give the path of a build for this platform. ML-Agents removes .app, .exe and .x86 from the "
                "whole path, so no folder's name may contain them."
            )

    def log_file(self, env: int) -> str | None:
        """The file to which a player is told to log, if any."""
        for flag, value in zip(self.additional_args, (*self.additional_args[1:], "-"), strict=False):
            if flag.lower() == "-logfile":
                return value
        return os.path.join(self.log_folder, f"Player-{env}.log") if self.log_folder else None

    def quote(self, env: int, printed: bytes) -> str:
        """The end of a player's log file and of what it `printed`, as a part of a report."""
        sources = [printed.lstrip(b"\0")]
        path = self.log_file(env)
        if path is not None and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - TAIL_SIZE))
                sources.insert(0, file.read(TAIL_SIZE))
        texts = [source.decode(errors="replace").splitlines() for source in sources]
        lines = [line[:300] for text in texts for line in list(filter(str.strip, text))[-8:]]
        return "\n    ".join(["The player's last output:", *lines]) if lines else "The player printed nothing."
