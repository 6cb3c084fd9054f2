"""What is installed is read from metadata, and not from a folder's name."""

import _ctypes
import _decimal
import _socket
import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np

import envherd
from envherd._program.installed import is_installed
from envherd._program.modules import is_users


def distribution(folder, name, *files):
    about = folder / f"{name}-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "RECORD").write_text("".join(f"{file},sha256=0,1\n" for file in files))


def test_python_its_packages_and_envherd_are_installed():
    assert all(is_installed(module.__file__) for module in (json, np, envherd))
    assert is_installed("<frozen os>")
    assert not is_installed(__file__)
    assert not is_installed("<string>")


def test_what_lies_beside_envherds_folder_is_the_users(run, tmp_path):
    shutil.copytree(Path(envherd.__file__).parent, tmp_path / "envherd")
    done = run("""
        import envherd
        from envherd._program.installed import is_installed

        print(envherd.__file__.startswith(__file__.removesuffix("program.py")), is_installed(__file__))
    """)
    assert done.stdout.split() == ["True", "False"]


def test_pythons_own_extension_modules_are_not_the_users():
    assert not any(map(is_users, (_ctypes, _decimal, _socket)))


def test_a_target_folder_holds_what_its_records_list_and_no_more(tmp_path):
    distribution(tmp_path, "sim", "sim/__init__.py", "sim/deep/arm.py", "single.py")
    for file in "sim/deep/arm.py", "sim/generated.py", "single.py":
        assert is_installed(str(tmp_path / file))
    for file in "train.py", "mine/__init__.py":
        assert not is_installed(str(tmp_path / file))


def test_a_folders_name_says_nothing(tmp_path):
    assert not is_installed(str(tmp_path / "site-packages" / "mine.py"))


def test_an_editable_project_is_the_users(tmp_path):
    distribution(tmp_path, "project", "__editable__.project.pth")
    (tmp_path / "project.egg-info").mkdir()
    (tmp_path / "project.egg-info" / "SOURCES.txt").write_text("project/env.py\n")
    assert not is_installed(str(tmp_path / "project" / "env.py"))


def test_an_editors_debugger_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydevd", types.SimpleNamespace(__file__=str(tmp_path / "pydev" / "pydevd.py")))
    assert is_installed(str(tmp_path / "pydev" / "_pydevd_bundle" / "pydevd_constants.py"))
    assert not is_installed(str(tmp_path / "train.py"))
