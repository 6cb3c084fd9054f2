"""Real Ray clusters for tests. `python -m cluster.lab COMMAND` runs a command beside a cluster of one node."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import wait_until

PORT = 6379
HEAD = "10.77.0.1"
_LOOPBACK = "127.0.0.2"  # Ray swaps 127.0.0.1 for an address that it probes for
# At Ray's usual niceness of 15, workers starve on a loaded machine.
_VARIABLES = {"RAY_worker_niceness": "0", "PYTHONUNBUFFERED": "1"}


def is_isolated():
    with contextlib.suppress(OSError):
        return os.environ.get("ENVHERD_ISOLATED") == os.readlink("/proc/self/ns/net")
    return False


def needs(kind):
    """A mark for tests that need isolation, and a cluster beside them ("cluster") or none ("nothing")."""
    suits = is_isolated() and ("RAY_ADDRESS" in os.environ) == (kind == "cluster")
    target = "test-ray" if kind == "cluster" else "test-cluster"
    return pytest.mark.skipif(not suits, reason=f"Ray is started only in a network namespace: run `make {target}`")


def _ray_start(address, *arguments):
    assert is_isolated(), "run this under tests/cluster/isolate.sh"
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    return [*start, f"--node-ip-address={address}", "--object-store-memory=200000000", *arguments]


def end_tree(process):
    """Kill a process that we started, and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextlib.contextmanager
def head(address, *arguments):
    """Yields the address of a new head node."""
    folder = Path(os.environ["RAY_TMPDIR"])
    command = _ray_start(address, "--head", f"--port={PORT}", "--include-dashboard=false", *arguments)
    with open(folder / "head.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | _VARIABLES)
    try:
        wait_until(lambda: "runtime started" in Path(log.name).read_text() or process.poll() is not None, 100)
        assert process.poll() is None, Path(log.name).read_text()
        yield f"{address}:{PORT}"
    finally:
        end_tree(process)


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Machine:
    """A Ray node with a network, processes and a view of the disk of its own, on the head's bridge."""

    _numbers = itertools.count(2)

    def __init__(self, hidden, cpus):
        number = next(self._numbers)
        self.address, self._cable = f"10.77.0.{number}", f"cable{number}"
        script = [
            "echo; read _",  # until the cable is in
            *(f"mount -t tmpfs tmpfs '{folder}'" for folder in (*hidden, os.environ["RAY_TMPDIR"])),
            f"ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up",
            # Ray gives up if its agents take 15 seconds to load, as they can on a busy machine.
            '("$@" || "$@" || "$@") >/dev/null 2>&1 & read _',
        ]
        self._process = subprocess.Popen(
            [
                *("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"),
                *("bash", "-ec", "\n".join(script), "node"),
                *_ray_start(self.address, f"--address={HEAD}:{PORT}", f"--num-cpus={cpus}"),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            env=os.environ
            | _VARIABLES
            | {"PYTHONPATH": "", "TMPDIR": os.environ["RAY_TMPDIR"], "MACHINE": self.address},
        )
        self._process.stdout.readline()
        ip(f"link add {self._cable} type veth peer name eth0 netns {self._process.pid}")
        ip(f"link set {self._cable} master lab up")
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()

    def ours(self):
        """Its envherd processes: the actors, reapers and workers, and what these started."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "EnvherdNode" in " ".join(process.cmdline()) or "ENVHERD_IMPORT_PATH" in process.environ():
                    found.append(process)
        return found

    def files(self):
        """Its envherd temporary files."""
        return list(Path(f"/proc/{self._process.pid}/root{os.environ['RAY_TMPDIR']}").glob("envherd*"))

    def cut(self):
        """Drop its packets. Neither end is told."""
        ip(f"link set {self._cable} nomaster")

    def kill(self):
        """Switch it off: the end of process 1 takes every other with it."""
        if self._process.poll() is None:
            with self._process:
                psutil.Process(self._process.pid).children()[0].kill()


@contextlib.contextmanager
def network():
    """A head with no CPUs, on a bridge that `Machine`s join. Yields its address."""
    ip("link add lab address 02:00:00:00:00:01 type bridge")
    try:
        ip(f"addr add {HEAD}/24 dev lab")
        ip("link set lab up")
        with head(HEAD, "--num-cpus=0") as address:
            yield address
    finally:
        ip("link delete lab")


if __name__ == "__main__":
    # As many CPUs as local workers would see, so that both back ends choose the same number of workers.
    cpus = f"--num-cpus={len(os.sched_getaffinity(0))}"
    with head(_LOOPBACK, cpus, "--num-gpus=2", '--resources={"licence": 2}') as address:
        sys.exit(subprocess.run(sys.argv[1:], env={**os.environ, "RAY_ADDRESS": address}).returncode)
