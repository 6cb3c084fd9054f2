"""An env whose state lies in another process, where the code that saves and compares envs cannot look."""

from __future__ import annotations

from typing import Any


class Proxy:
    """What such an env does in that code's place. A path is a name, or several with dots between them."""

    def _read(self, path: str, absent: Any) -> Any:
        """A copy of the value, or `absent`."""
        raise NotImplementedError

    def _write(self, path: str, value: Any) -> None:
        raise NotImplementedError

    def _is_read_only(self, path: str) -> bool:
        raise NotImplementedError

    def _checksums(self, limit: int) -> dict[str, int | None]:
        """Of each attribute, and of the places elsewhere, whose names have spaces. None for what is unknown."""
        raise NotImplementedError

    def _generator_states(self) -> Any:
        """Those of the env and of its process, as plain data and arrays."""
        raise NotImplementedError

    def _set_generator_states(self, states: Any) -> None:
        raise NotImplementedError
