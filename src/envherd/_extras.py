"""Says what to install when an optional package is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def requires(package: str, extra: str, who: str) -> Iterator[None]:
    """Wrap the imports of an optional `package`, given by the name under which it is imported."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f'{who} needs {package}, which is not installed. Install it with: pip install "envherd[{extra}]"',
            name=package,
        ) from None
