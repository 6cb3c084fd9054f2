"""Skips that tests share. They are not in `support`, so that workers need not import pytest."""

import os
import sys

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")
linux_only = pytest.mark.skipif(
    sys.platform != "linux" or "ENVHERD_PORTABLE" in os.environ, reason="needs what only Linux has"
)
with_simulators = pytest.mark.skipif("ENVHERD_SIMULATORS" not in os.environ, reason="run by `make test-simulators`")
