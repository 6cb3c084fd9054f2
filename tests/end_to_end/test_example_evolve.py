"""examples/evolve.py, run as a user runs it."""

from pathlib import Path

import numpy as np
import psutil
import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("cma")
pytest.importorskip("matplotlib")

SOURCE = (Path(__file__).parents[2] / "examples" / "evolve.py").read_text(encoding="utf-8")


def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path):
    flags = ["--sigma_init", 1, "--max_steps", 50, "--generations"]
    run(SOURCE, "-n", 2, "-t", 4, "--out", "whole", *flags, 6)
    run(SOURCE, "-n", 1, "-t", 8, "--out", "parts", *flags, 3)
    assert "from generation 3" in run(SOURCE, "-n", 1, "-t", 8, "--out", "parts", "--resume", *flags, 6).stdout
    whole, parts = (dict(np.load(tmp_path / name / "checkpoint.npz")) for name in ("whole", "parts"))
    assert whole["format"] == 1 and whole["mean"].shape == (71,)
    for name in ("mean", "sigma", "covariance", "history"):
        np.testing.assert_array_equal(parts[name], whole[name])
    assert (tmp_path / "parts" / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "began with population 8" in run(SOURCE, "--out", "parts", "--resume", *flags, 9, code=1).stderr


def test_a_mistyped_env_is_named_without_a_traceback(run):
    said = run(SOURCE, "CartPol-v1", code=1).stderr
    assert said.startswith("CartPol-v1 cannot be made") and "Did you mean: `CartPole`" in said


@pytest.mark.parametrize(("env", "package"), [("CarRacing-v3", "Box2D"), ("VizdoomTakeCover-v1", "vizdoom")])
def test_a_simulator_completes_a_generation_and_leaves_nothing(run, tmp_path, env, package):
    pytest.importorskip(package)
    said = run(SOURCE, env, "-n", 2, "-t", 2, "--hidden", 0, "--generations", 1, "--max_steps", 20).stdout
    assert "test over 4 episodes" in said
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)]
