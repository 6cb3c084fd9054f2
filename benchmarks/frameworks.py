"""Contenders that need an environment of their own, which `make bench-frameworks` installs.

Each is a program that reads seconds and writes a rate. It has no network, and is stopped during the others' turns.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
ISOLATE = ROOT / "tests" / "cluster" / "isolate.sh"
NAMES = {"RLlib's env runners": "rllib", "Sample Factory": "sample_factory"}
_MARK = "rate: "


def installed():
    return {title: name for title, name in NAMES.items() if (ROOT / f".venv-{name}" / ".ready").exists()}


def serve(rate):
    """In the program."""
    os.write(1, f"\n{_MARK}0\n".encode())
    for line in sys.stdin:
        os.write(1, f"\n{_MARK}{rate(float(line))}\n".encode())


class Framework:
    def __init__(self, name, *arguments):
        program = ROOT / f".venv-{name}" / "bin" / "python", ROOT / "benchmarks" / f"peer_{name}.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = psutil.Popen([ISOLATE, *program, *map(str, arguments)], text=True, **pipes)
        self._answer()

    def _each(self, action):
        for process in self._process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def _answer(self):
        said = []
        for line in self._process.stdout:
            if line.startswith(_MARK):
                self._each(psutil.Process.suspend)
                return float(line.removeprefix(_MARK))
            said.append(line)
        raise RuntimeError(f"{self._process.args[2]} has ended. It said:\n{''.join(said[-40:])}")

    def rate(self, seconds):
        self._each(psutil.Process.resume)
        print(seconds, file=self._process.stdin, flush=True)
        return self._answer()

    def close(self):
        self._each(psutil.Process.resume)
        self._process.communicate()
