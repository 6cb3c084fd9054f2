"""Skips that tests share. They are not in `support`, so that workers need not import pytest."""

import importlib.util
import os
import sys

import numpy as np
import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")
linux_only = pytest.mark.skipif(
    sys.platform != "linux" or "ENVHERD_PORTABLE" in os.environ, reason="needs what only Linux has"
)
with_numpy_2 = pytest.mark.skipif(np.__version__.startswith("1."), reason="loads buffers that NumPy 2 pickled")
with_numpy_1_26 = pytest.mark.skipif(
    not importlib.util.find_spec("numpy._core"), reason="loads plain arrays that NumPy 2 pickled"
)
# For further seeds of a generated test, whose first ones always run.
only_in_soak = [pytest.mark.soak, pytest.mark.skipif("ENVHERD_SOAK" not in os.environ, reason="run by `make soak`")]
with_simulators = pytest.mark.skipif("ENVHERD_SIMULATORS" not in os.environ, reason="run by `make test-simulators`")
