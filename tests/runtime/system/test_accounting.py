"""What counts as used memory, and what the search for descendants survives."""

import subprocess
import sys

import psutil
import pytest
from marks import linux_only, posix_only


@linux_only
def test_reclaimable_slab_and_free_swap_count_as_room(tmp_path, monkeypatch):
    from envherd._runtime.system.posix import linux

    files = {"memory.max": 1000, "memory.current": 900, "memory.swap.max": 300, "memory.swap.current": 100}
    for name, value in {**files, "memory.stat": "inactive_file 50\nslab_reclaimable 400"}.items():
        (tmp_path / name).write_text(str(value))
    read = linux._read
    monkeypatch.setattr(linux, "_cgroups", lambda _: [str(tmp_path)])
    monkeypatch.setattr(linux, "_read", lambda *path: "SwapFree: 1 kB" if "meminfo" in path[0] else read(*path))
    assert [limit.room for limit in linux.cgroup_limits("memory")] == [100 + 50 + 400 + 200]


@linux_only
def test_a_cgroup_is_found_under_a_mount_with_odd_characters(tmp_path, monkeypatch):
    from envherd._runtime.system.posix import linux

    folder = tmp_path / "c groups\N{NO-BREAK SPACE}" / "job"
    folder.mkdir(parents=True)
    (folder / "cpu.max").write_text("150000 100000")
    top = str(folder.parent).replace(" ", r"\040")
    files = {
        "/proc/self/cgroup": "0::/machine\\x2da.scope/job\n",  # as systemd writes a dash
        "/proc/self/mountinfo": f"30 24 0:26 /machine\\134x2da.scope {top} rw shared:4 - cgroup2 cgroup2 rw\n",
    }
    read = linux._read
    monkeypatch.setattr(linux, "_read", lambda *path: files.get(path[0]) or read(*path))
    assert linux.cpu_quota() == 1.5


@linux_only
@pytest.mark.parametrize("device", ["/dev/nvidia-uvm", "/dev/dxg"])
def test_an_open_device_shows_that_cuda_has_started(device, monkeypatch):
    from envherd._runtime.snapshot import runtimes
    from envherd._runtime.system.posix import linux

    monkeypatch.setattr(linux, "open_files", lambda: {(device, 7)})
    assert "CUDA" in [runtime.name for runtime in runtimes.started()]


@posix_only
def test_one_unreadable_process_does_not_end_the_search(monkeypatch):
    from envherd._runtime.system.posix import descendants

    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as unreadable, subprocess.Popen(command, **pipes) as marked:

        def environ(process):
            if process.pid == unreadable.pid:
                raise SystemError
            return {"MARK": "1"} if process.pid == marked.pid else {}

        monkeypatch.setattr(psutil.Process, "environ", environ)
        assert descendants.kill_marked("MARK", 1, among_children=True) == [marked.pid]
        unreadable.kill()
