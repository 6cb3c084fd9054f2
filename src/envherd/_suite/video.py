"""Films an episode, in the worker that plays it."""

from __future__ import annotations

import contextlib
import importlib
import reprlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from envherd._extras import requires
from envherd._runtime.serialization.arrays import with_numpy

SCRATCH_PREFIX = ".encoding-"
# How a worker's stage begins while it is at a film.
FILMING = "the filming of"
_DEFAULT_FPS = 30
# What stands for white in frames that are not `uint8`.
_WHITES = (1, 255, 65535)


def require_encoder() -> None:
    for package in ("imageio", "imageio_ffmpeg"):
        with requires(package, "video", "videos="):
            importlib.import_module(package)


def _as_image(rendered: Any) -> np.ndarray[Any, Any]:
    frame = np.asarray(with_numpy(rendered))
    if frame.ndim == 4 and len(frame) == 1:  # a batch of one, as simulators on a GPU give
        frame = frame[0]
    if frame.dtype.kind not in "biuf" or not (frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (1, 3, 4))):
        got = f"an array of shape {frame.shape}" if frame.ndim else reprlib.repr(rendered)
        raise ValueError(f"env.render() must return an image of shape (height, width, 3), got {got}")
    return frame


class Video:
    """Encodes each frame as it comes, so that an episode of any length takes the memory of one.

    No method raises: a film that cannot be made must not cost its episode.
    """

    def __init__(self, env: Any, scratch: Path | None) -> None:
        """The file grows in a new folder within `scratch`, or by default within the system's."""
        self._env = env
        self._scratch = scratch
        self._cleanup = contextlib.ExitStack()
        self._writer: Any = None
        self._white = _WHITES[0]
        self._problem: str | None = None
        if env.render_mode != "rgb_array":
            self._problem = f"its render_mode is {env.render_mode!r}. Have its factory pass render_mode='rgb_array'."

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._problem = f"{type(error).__name__}: {error}"
            self.discard()

    def _open(self) -> None:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=self._scratch))
        self._path = Path(folder) / "episode.mp4"
        self._writer = importlib.import_module("imageio.v2").get_writer(
            self._path,
            format="FFMPEG",
            fps=float(self._env.metadata.get("render_fps") or _DEFAULT_FPS),
            macro_block_size=1,  # or it would scale the frames to a multiple of 16
        )
        self._cleanup.callback(self._writer.close)

    def _as_bytes(self, frame: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """imageio would stretch each frame from its darkest value to its brightest."""
        if frame.dtype == np.uint8:
            return frame
        values = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
        least = max(self._white, 255 if frame.dtype.kind in "iu" else 1)
        # Renderers overshoot white a little. The scale never goes down, so a dark frame stays dark.
        self._white = next((white for white in _WHITES if white >= least and values.max() < 2 * white), _WHITES[-1])
        scaled: np.ndarray[Any, Any] = np.rint(values * (255 / self._white)).clip(0, 255).astype(np.uint8)
        return scaled

    def add_frame(self) -> None:
        if self._problem is not None:
            return
        with self._giving_up_on_error():
            frame = self._as_bytes(_as_image(self._env.render()))
            if self._writer is None:
                self._open()
            # H.264 needs an even height and width.
            padding = [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)]
            self._writer.append_data(np.pad(frame, padding[: frame.ndim], mode="edge"))

    def finish(self) -> bytes | str | None:
        """The file's bytes, or why there is none. The caller stores them, for a worker on Ray may not see its disk."""
        if self._problem is None:
            with self._giving_up_on_error(), self._cleanup:
                self._writer.close()
                return self._path.read_bytes() or "the encoder wrote nothing"
        return self._problem

    def discard(self) -> None:
        with contextlib.suppress(Exception):  # an encoder that has died fails to close too
            self._cleanup.close()
