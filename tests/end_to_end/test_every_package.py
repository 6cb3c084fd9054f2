"""A program that imports a package and changes nothing behaves under `inherit="auto"` as under `"none"`."""

import importlib.metadata
import json

import pytest

pytestmark = pytest.mark.slow

# Starting a program for each package would take many minutes.
PROGRAMS = 6


def installed_packages():
    names = importlib.metadata.packages_distributions()
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_") and name != "envherd")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("share", range(PROGRAMS))
def test_importing_a_package_changes_nothing_and_gives_no_warning(share, run_file, tmp_path):
    packages = installed_packages()[share::PROGRAMS]
    run_file("imports_and_changes_nothing.py", *packages, timeout=350)
    result = json.loads((tmp_path / "result.json").read_text())
    assert len(result["imported"]) > len(packages) / 2
    assert result["places"] > 0
    assert result["differing"] == {}
    assert result["warned"] == []
