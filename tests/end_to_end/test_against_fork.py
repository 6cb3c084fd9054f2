"""Workers see what a forked child would, or a warning names what differs. `ENVHERD_PROGRAMS` sets the count."""

import json
import os

import pytest
from generated_programs import generate
from marks import posix_only

# The later ones are rare: plugins that overwrite each other, and an import between two changes of what it reads.
SEEDS = sorted({*range(int(os.environ.get("ENVHERD_PROGRAMS", 14))), 31, 33, 56, 128})


@posix_only
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_sees_what_it_would_under_fork(seed, run, tmp_path):
    program = generate(seed)
    path = [str(program.write(tmp_path)), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = json.loads(run(program.script, env={**os.environ, "PYTHONPATH": os.pathsep.join(path)}).stdout)
    warned = "\n".join(result["warnings"])
    differing = {place for place, value in result["fork"].items() if result["worker"][place] != value}
    for place in differing:
        module, name = place.split(".")
        named = f"{module} reads" if name == "SEEN" else place
        assert named in warned, (place, result["worker"][place], result["fork"][place])
    assert differing or not warned or " reads " in warned, warned
