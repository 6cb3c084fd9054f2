"""PYTHONPATH in `env_vars` acts as it does for Python itself."""

import importlib
import os
import sys

import pytest
from marks import linux_only

import envherd


def origins():
    return [importlib.import_module(name).ORIGIN for name in ("tabnanny", "second_entry")]


@pytest.mark.filterwarnings("ignore:envherd forks")
@pytest.mark.parametrize("way", ["a mapping", "a function", pytest.param("a snapshot", marks=linux_only)])
def test_its_entries_come_before_installed_modules(way, script, tmp_path, monkeypatch):
    script("ORIGIN = 'first'", "first/tabnanny.py")  # the standard library has one too
    script("ORIGIN = 'second'", "second/tabnanny.py")
    script("ORIGIN = 'second'", "second/second_entry.py")
    monkeypatch.chdir(tmp_path)
    chosen = {"PYTHONPATH": os.pathsep.join(["first", str(tmp_path / "second")])}
    env_vars = (lambda _: chosen) if way == "a function" else chosen
    with envherd.Pool(1, env_vars=env_vars, inherit="all" if way == "a snapshot" else "none") as pool:
        assert pool.submit(origins).result() == ["first", "second"]
    assert "second_entry" not in sys.modules


@linux_only
@pytest.mark.filterwarnings("ignore:envherd forks")
def test_a_snapshot_that_has_another_module_of_that_name_is_refused(script, tmp_path):
    script("", "psutil.py")
    with pytest.raises(ValueError, match=r"PYTHONPATH .* has imported .*psutil"):
        envherd.Actors(print, 1, env_vars={"PYTHONPATH": tmp_path}, inherit="all")
