"""Films an episode, in the worker that plays it."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from envherd._extras import requires

SCRATCH_PREFIX = ".encoding-"
_DEFAULT_FPS = 30


def require_encoder() -> None:
    for package in ("imageio", "imageio_ffmpeg"):
        with requires(package, "video", "videos="):
            importlib.import_module(package)


def check_renders(env: Any, task: str) -> None:
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"videos= needs envs that render to arrays, but the render_mode of task {task!r} is {env.render_mode!r}. "
            "Have its factory pass render_mode='rgb_array'."
        )


class Video:
    """Encodes each frame as it comes, so that an episode of any length takes the memory of one."""

    def __init__(self, env: Any, scratch: Path | None) -> None:
        """The file grows in a new folder within `scratch`, or by default within the system's."""
        self._env = env
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=scratch))
            self._path = Path(folder) / "episode.mp4"
            self._writer = importlib.import_module("imageio.v2").get_writer(
                self._path,
                format="FFMPEG",
                fps=env.metadata.get("render_fps") or _DEFAULT_FPS,
                macro_block_size=1,  # or it would scale the frames to a multiple of 16
            )
            stack.callback(self._writer.close)
            self._cleanup = stack.pop_all()

    def add_frame(self) -> None:
        frame = np.asarray(self._env.render())
        if frame.ndim not in (2, 3):
            raise ValueError(f"env.render() must return an image for videos=, got {frame!r}")
        # H.264 needs an even height and width.
        padding = [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)]
        self._writer.append_data(np.pad(frame, padding[: frame.ndim], mode="edge"))

    def finish(self) -> bytes:
        """The file's bytes. The caller stores them, for a worker on Ray may not see its disk."""
        with self._cleanup:
            self._writer.close()
            return self._path.read_bytes()

    def discard(self) -> None:
        self._cleanup.close()
