"""`envherd doctor`, and the command line as a whole."""

import getpass
import os
import re
import sys
from pathlib import Path

import pytest
from cli_support import by_topic, complaints, envherd, envherd_json, unwrapped

from envherd._cli.doctor import command, mpi
from envherd._cli.finding import Finding

posix = pytest.mark.skipif(os.name != "posix", reason="needs rlimits and shell scripts")


@pytest.mark.slow
def test_the_report_covers_the_machine_and_holds_no_secret():
    variables = {"API_TOKEN": "hunter2", "OMP_NUM_THREADS": "8", "MKL_NUM_THREADS": "hunter3"}
    done = envherd("doctor", "--workers", 3, variables=variables)
    text = unwrapped(done.stdout + done.stderr)
    for words in ("usable of", "gymnasium==", "OMP_NUM_THREADS=8", "Unset OMP_", "would fit", "3 started in"):
        assert words in text
    assert "hunter" not in text and "API_TOKEN" not in text and str(Path.home()) not in text


def test_folders_and_the_users_name_are_masked():
    paths = [Path.home() / "arm.py", Path(sys.prefix) / "arm.py", f"/scratch/{getpass.getuser()}/arm.py"]
    for path in paths:
        masked = command._anonymous(Finding("workers", "fault", str(path), str(path), str(path)))
        assert masked.text == masked.fix == masked.evidence
        assert re.fullmatch(r"(~|<python>|/scratch/<user>).arm\.py", masked.text)


@posix
def test_the_number_that_it_says_fits_is_what_starts():
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))

    findings = envherd_json("doctor", "--workers", 64, code=1, preexec_fn=limit)["findings"]
    room = by_topic(findings)["room"]
    assert complaints(findings)["room"] == "fault" and "ulimit -n" in room["fix"]
    most = int(re.search(r"About (\d+) workers", room["text"])[1])
    assert 2 < most < 16
    assert envherd_json("doctor", "--workers", most, preexec_fn=limit)["passed"]


@posix
@pytest.mark.parametrize(
    ("launcher", "library", "level", "words"),
    [
        ("mpirun (Open MPI) 4.1.4", "'Open MPI v4.1.6, package: Open MPI me@host'", "ok", "uses Open MPI 4.1.6."),
        ("mpirun (Open MPI) 4.1.4", "'MPICH Version:  4.2.0'", "warning", "uses MPICH 4.2.0. They do not match"),
        ("mpirun (Open MPI) 4.1.4", "'Open MPI v5.0.3'", "warning", "do not match"),
        ("HYDRA build details: Version: 4.0", "'Intel(R) MPI Library 2021.10'", "ok", "from MPICH 4.0"),
        ("", "__import__('os').abort()", "warning", "SIGABRT during the import of mpi4py"),
    ],
)
def test_mpirun_is_compared_with_a_stand_in_mpi4py(launcher, library, level, words, script, monkeypatch, tmp_path):
    script("class rc: pass", "mpi4py/__init__.py")
    script(f"def Get_library_version(): return {library}", "mpi4py/MPI.py")
    script(f"#!/bin/sh\necho '{launcher}'", "mpirun").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    finding = mpi.finding()
    assert finding.level == level and words in finding.text and "me@host" not in finding.text


def test_help_lists_the_commands():
    assert {"bench", "check", "doctor", "unity-learn"} <= set(envherd("--help").stdout.split())


def test_workers_of_the_commands_import_neither_typer_nor_rich(run):
    run("""
        import sys
        import envherd._cli.bench.contenders, envherd._cli.check.examination, envherd._cli.doctor.mpi
        assert not {"typer", "rich"} & set(sys.modules)
    """)
