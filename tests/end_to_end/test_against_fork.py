"""Workers see what a forked child would. Where there can be no snapshot, an error or a warning may name what differs.

`ENVHERD_PROGRAMS` sets how many programs each test makes up.
"""

import json
import os

import generated_programs
import generated_settings
import pytest
from marks import posix_only

from envherd._runtime import system

pytestmark = posix_only
COUNT = int(os.environ.get("ENVHERD_PROGRAMS", 0))


@pytest.fixture
def result_of(run, tmp_path):
    def run_program(program, **variables):
        path = [str(program.write(tmp_path)), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(path)}
        return json.loads(run(program.script, env=variables).stdout)

    return run_program


# The later seeds are rare: plugins that overwrite each other, and an import between two changes of what it reads.
@pytest.mark.slow
@pytest.mark.skipif(not system.machine.CAN_SNAPSHOT, reason="needs snapshots")
@pytest.mark.parametrize("seed", sorted({*range(COUNT or 14), 31, 33, 56, 128, 417}))
def test_a_program_with_plugins_and_handles_sees_what_it_would_under_fork(seed, result_of):
    result = result_of(generated_programs.generate(seed))
    differing = [name for name, value in result["fork"].items() if result["worker"][name] != value]
    if differing:  # seed 417: a value that the env's code might assign, beside a handle that a snapshot would share
        (said,) = result["warnings"]
        assert "would then share" in said and all(name in said for name in differing)
    else:
        assert (result["worker"], result["warnings"]) == (result["fork"], [])


# The later seeds are rare: an installed function that imports the module as it runs, an installed nested class, and a
# large package that the script does not name.
@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["native", "portable"])
@pytest.mark.parametrize("seed", sorted({*range(COUNT or len(generated_settings.HOLDERS)), 53, 62, 264, 406}))
def test_a_setting_arrives_or_is_named_wherever_it_is_held(seed, portable, result_of):
    program, words = generated_settings.generate(seed)
    result = result_of(program, **({"ENVHERD_PORTABLE": "1"} if portable else {}))
    if result["workers"] == [result["fork"]] * 2:
        assert result["said"] == [], words
    else:
        assert portable or not system.machine.CAN_SNAPSHOT, (words, result)
        (said,) = result["said"]
        assert "library." in said or "facade." in said, words
        assert "initializer=" in said and "per_process=" in said, words
