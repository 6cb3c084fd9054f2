"""Real simulators at envherd's defaults, against SyncVectorEnv. `make test-simulators` installs them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from catalogue import SIMULATORS
from marks import with_simulators
from support import assert_same

pytestmark = [with_simulators, pytest.mark.timeout(600)]
# Where the simulator is imported: at the script's top, and in the factory.
PLACES = {"top": (True, False), "factory": (False, True), "both": (True, True)}


def run_scenario(name, place, scenario, folder):
    """Returns the scenario's result, and what envherd warned of."""
    script = folder / "program.py"
    script.write_text(SIMULATORS[name].program(*PLACES[place]), encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "MUJOCO_GL": "egl"}
    command = [sys.executable, script, scenario, folder / "result"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=variables, timeout=500)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return pickle.loads((folder / "result").read_bytes())


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SIMULATORS])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def expected(name, tmp_path_factory):
    played, _ = run_scenario(name, "top", "reference", tmp_path_factory.mktemp(name))
    with pytest.raises(AssertionError):  # or the comparisons could not tell one env from the other
        assert_same(*played)
    return played


@pytest.mark.parametrize("place", PLACES)
def test_at_the_defaults_with_and_without_a_probe(name, place, expected, tmp_path):
    scenario = "open probe" if place == "both" else "closed probe"
    (without, beside), complaints = run_scenario(name, place, scenario, tmp_path)
    assert_same(without, expected, "without a probe")
    assert_same(beside, expected, "after a probe")
    assert complaints == []


def test_what_is_called_recovered_or_restored_is_exact(name, expected, tmp_path):
    results, complaints = run_scenario(name, "top", "disturbed", tmp_path)
    print(*complaints, sep="\n")
    for case, (exact, played) in results.items():
        if exact:
            assert_same(played, expected[0 if case == "first" else 1], case)
    assert [case for case, (exact, _) in results.items() if exact] == list(SIMULATORS[name].exact)
