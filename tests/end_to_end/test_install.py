"""The built wheel works away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_the_wheel_works_in_caller_and_workers(tmp_path):
    hatchling = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = hatchling.WheelBuilder(str(Path(__file__).parents[2])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    target = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "-t", target, wheel], check=True
    )
    assert (target / "envherd" / "py.typed").exists()
    program = """
import json, envherd
with envherd.Pool(1) as pool:
    print(json.dumps([envherd.__file__, pool.submit(lambda: envherd.__file__).result()]))
"""
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target)}, "text": True}
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", program], **away))
        == [str(target / "envherd" / "__init__.py")] * 2
    )
    assert "bench" in subprocess.check_output([sys.executable, "-m", "envherd", "--help"], **away)
