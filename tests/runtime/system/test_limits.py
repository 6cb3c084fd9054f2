"""Under real limits, as a user who is not root: one error that names the limit, and nothing left."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
from marks import linux_only
from support import program_text

pytestmark = linux_only

PRELUDE = program_text(__file__, "limits_prelude.py")


@pytest.fixture
def limited(script):
    """Runs a program's body without privileges, after a shell command that has them. Returns what it printed."""

    def run(body, prepare="true", wrapper=()):
        command = [sys.executable, "-B", str(script(PRELUDE + textwrap.dedent(body)))]
        if os.getuid() == 0:
            if not shutil.which("setpriv"):
                pytest.skip("needs setpriv to give up root")
            user = 200_000 + os.getpid() % 50_000  # one with no other processes, who may still read root's Python
            keep = "+dac_read_search"
            drop = [
                f"--reuid={user}",
                f"--regid={user}",
                "--clear-groups",
                f"--inh-caps={keep}",
                f"--ambient-caps={keep}",
            ]
            command = ["setpriv", *drop, *command]
        shell = [*wrapper, "sh", "-ec", f'{prepare}; exec "$@"', "sh", *command]
        variables = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(shell, capture_output=True, text=True, timeout=100, cwd="/", env=variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def cgroup():
    """Makes a cgroup below ours with the given files set. Returns the shell command that enters it."""
    made = []

    def make(controller, version1, version2):
        paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = [(f"/sys/fs/cgroup/{key}{path}", version1) for key, path in paths.items() if controller in key.split(",")]
        parent, files = own[0] if own else (f"/sys/fs/cgroup{paths.get('', '')}", version2)
        folder = Path(parent) / f"envherd-test-{uuid.uuid4().hex}"
        try:
            folder.mkdir()
            made.append(folder)
            for name, value in files.items():
                (folder / name).write_text(str(value))
        except OSError as error:
            pytest.skip(f"cannot make a {controller} cgroup: {error}")
        return f"echo $$ > {folder}/cgroup.procs"

    yield make
    for folder in made:
        folder.rmdir()  # fails if a process is left in it


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            'limit("RLIMIT_NPROC", my_threads() + 20); attempt(CartPoleEnv, 64, num_workers=64)',
            ["64 workers need at least 67 processes", "RLIMIT_NPROC", "ulimit -u"],
        ),
        (
            'limit("RLIMIT_NPROC", my_threads() + 40); attempt(threaded, 4, num_workers=4)',
            ["can't start new thread", "RLIMIT_NPROC", "ulimit -u"],
        ),
        (
            'limit("RLIMIT_NOFILE", 64); attempt(CartPoleEnv, 64, num_workers=64)',
            ["138 descriptors", "RLIMIT_NOFILE (ulimit -n) is 64 descriptors", "ulimit -n"],
        ),
        (
            "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); attempt(CartPoleEnv, 20, num_workers=20)",
            ["RLIMIT_NOFILE", "limits.conf"],
        ),
        (
            'limit("RLIMIT_FSIZE", 1 << 20); attempt(lambda: large_observations(2), 2)',
            ["8.0 MB more of shared memory", "RLIMIT_FSIZE", "ulimit -f"],
        ),
        (
            'limit("RLIMIT_AS", 2 << 30); attempt(lambda: bytearray(4 << 30), 1)',
            ["MemoryError", "RLIMIT_AS", "ulimit -v"],
        ),
    ],
)
def test_an_rlimit_is_named(limited, body, words):
    kind, message = limited(body)
    assert kind == "ResourceLimitError", message
    for each in words:
        assert each in message


def test_workers_that_fit_under_a_limit_start(limited):
    body = (
        'limit("RLIMIT_NPROC", my_threads() + 12); limit("RLIMIT_NOFILE", 40); attempt(CartPoleEnv, 8, num_workers=8)'
    )
    assert limited(body) == ["no error", ""]


@pytest.mark.parametrize("body", ["attempt(CartPoleEnv, 64, num_workers=64)", "attempt(threaded, 4, num_workers=4)"])
def test_a_cgroups_process_limit_is_named(limited, cgroup, body):
    kind, message = limited(body, cgroup("pids", {"pids.max": 40}, {"pids.max": 40}))
    assert kind == "ResourceLimitError", message
    assert "pids.max is 40 processes" in message
    assert "--pids-limit" in message


def memory_limit(cgroup):
    return cgroup("memory", {"memory.limit_in_bytes": 400 << 20}, {"memory.max": 400 << 20, "memory.swap.max": 0})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("attempt(heavy, 8)", "7 more workers of"),
        ("attempt(heavy, 8, num_workers=8)", "the kernel killed one"),
        ("attempt(lambda: large_observations(20), 16, num_workers=1)", "shared memory needs at least 640"),
    ],
)
def test_a_cgroups_memory_limit_is_named(limited, cgroup, body, words):
    kind, message = limited(body, memory_limit(cgroup))
    assert kind == "ResourceLimitError", message
    assert words in message
    assert "is 400.0 MB" in message


def test_a_leak_ends_in_a_named_kill_from_which_a_restart_recovers(limited, cgroup):
    body = """
        class Leaky(CartPoleEnv):
            leaked = []
            def step(self, action):
                self.leaked.append(b"x" * 50_000_000)
                return self.observation_space.sample(), 1, False, False, {}
        envs = envherd.VectorEnv([Leaky], max_restarts=1)
        envs.reset()
        restarts = 0
        try:
            for _ in range(40):
                restarts += "worker_restarted" in envs.step([0])[4]
        except envherd.WorkerCrashed as error:
            print(json.dumps([restarts, str(error)]))
    """
    restarts, message = limited(body, memory_limit(cgroup))
    assert restarts == 1
    assert "killed it because memory ran out" in message


def test_a_full_dev_shm_is_an_error_and_no_bus_error(limited):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    prepare = "mount -t tmpfs -o size=2m tmpfs /dev/shm; export ENVHERD_PORTABLE=1"  # memfd has no such limit
    kind, message = limited("attempt(lambda: large_observations(2), 2)", prepare, ["unshare", "--mount"])
    assert kind == "ResourceLimitError", message
    assert "--shm-size" in message


@pytest.mark.parametrize("by", ["affinity", "quota"])
def test_usable_cores_honour_affinity_and_quotas(limited, cgroup, by):
    prepare = cgroup("cpu", {"cpu.cfs_quota_us": 100_000}, {"cpu.max": "100000 100000"}) if by == "quota" else "true"
    body = f"""
        if {by == "affinity"}:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with envherd.make_vec("CartPole-v1", 8) as envs:
            print(envs.num_workers)
    """
    assert limited(body, prepare) == 1
