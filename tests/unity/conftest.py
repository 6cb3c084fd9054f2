import os

import pytest
from support import wait_until_gone
from unity_support import StandIn


@pytest.fixture
def stand_in(tmp_path):
    """Also fails the test if any player or worker outlives it."""
    if os.name != "posix":
        pytest.skip("the stand-in is started by a shell script")
    player = StandIn(tmp_path)
    yield player
    wait_until_gone([each[key] for each in player.players() for key in ("pid", "worker") if each[key] != os.getpid()])
