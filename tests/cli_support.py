"""Runs the `envherd` command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

FAULTY = Path(__file__).with_name("faulty_envs.py")


def envherd(*arguments, code=0, cwd=None, variables=(), **popen):
    """The finished command, whose exit code was `code` and which showed no traceback."""
    done = subprocess.run(
        [sys.executable, "-m", "envherd", *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=cwd,
        env={**os.environ, "COLUMNS": "80", **dict(variables)},
        timeout=110,
        **popen,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    return done


def envherd_json(*arguments, **options):
    return json.loads(envherd(*arguments, "--json", **options).stdout)


def unwrapped(text):
    return " ".join(text.split())


def by_topic(findings):
    return {finding["topic"]: finding for finding in findings}


def complaints(findings):
    return {finding["topic"]: finding["level"] for finding in findings if finding["level"] in ("warning", "fault")}
