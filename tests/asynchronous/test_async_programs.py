"""AsyncEnvs in whole programs."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from marks import linux_only, posix_only
from support import is_alive

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize("way", ["carried", pytest.param("snapshot", marks=linux_only)])
def test_workers_get_the_settings_of_the_task_that_starts_them(run, way):
    done = run((PROGRAMS / "settings.py").read_text("utf-8"), way)
    assert (done.stdout, done.stderr) == ("7 raise 0.5 0 True\n", "")


@posix_only
def test_ctrl_c_ends_the_program_and_a_hung_env():
    command = [sys.executable, str(PROGRAMS / "interrupted.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as program:
        worker = int(program.stdout.readline())
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert not is_alive(worker)
