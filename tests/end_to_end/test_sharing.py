"""What a program shares stays shared, or is refused by name. What is large is stored once."""

import functools
import mmap
import multiprocessing as mp
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing import shared_memory

import numpy as np
import psutil
import pytest
from envs import Scripted, scripted
from marks import linux_only
from support import kill, wait_until_gone

import envherd

pytestmark = pytest.mark.filterwarnings("ignore:envherd forks your program")


def test_a_pipe_stays_connected_also_after_a_restart():
    ours, theirs = mp.Pipe()
    with envherd.VectorEnv(
        scripted(1, on={"reset": lambda: theirs.send("reset")}, always=True), max_restarts=1, inherit="none"
    ) as envs:
        envs.reset()
        kill(envs.call("pid")[0])
        envs.reset()
        envs.call("run", lambda: theirs.send("call"))
    assert [ours.recv() for _ in range(3)] == ["reset", "reset", "call"]


def test_a_memory_map_and_its_slices_stay_connected(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", np.int32, (4, 2))
    fills = [functools.partial(Scripted, {"reset": functools.partial(row.fill, 7)}) for row in table[1::2]]
    with envherd.VectorEnv(fills, inherit="none") as envs:
        envs.reset()
    assert table.tolist() == [[0, 0], [7, 7], [0, 0], [7, 7]]


def test_a_named_segment_outlives_the_workers_that_attach_to_it():
    segment = shared_memory.SharedMemory(create=True, size=8)
    with envherd.Pool(1) as pool:
        pool.submit(lambda: segment.buf.__setitem__(0, 9)).result()
    again = shared_memory.SharedMemory(segment.name)
    assert again.buf[0] == 9
    segment.unlink()
    if os.name == "posix":
        mp.resource_tracker._resource_tracker._stop()


@pytest.mark.slow
def test_a_shared_tensor_stays_shared_through_set_attr_and_tasks():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1).share_memory()
    with envherd.VectorEnv(scripted(2)) as envs, envherd.Pool(1) as pool:
        envs.set_attr("bias", layer.bias)
        pool.submit(lambda module: module.bias.data.fill_(5), layer).result()
        assert [bias.item() for bias in envs.get_attr("bias")] == [5, 5] and layer.bias.item() == 5


@linux_only
def test_an_array_over_shared_memory_is_inherited_and_never_copied():
    counts = np.frombuffer(mp.RawArray("d", 4))[1:]
    with envherd.VectorEnv(scripted(1, on={"reset": lambda: counts.fill(3)})) as envs:
        envs.reset()
    assert counts.tolist() == [3, 3, 3]
    with pytest.raises(pickle.PicklingError, match=r"variable 'counts' is a ndarray .*shared memory"):
        envherd.VectorEnv(scripted(1, on={"reset": lambda: counts.fill(3)}), inherit="none")


@linux_only
@pytest.mark.parametrize("share", [lambda: mmap.mmap(-1, 4), lambda: mp.RawArray("B", 4)])
def test_a_memoryview_of_shared_memory_is_inherited_and_never_copied(share):
    view = memoryview(share()).cast("B")[::2]
    with envherd.VectorEnv(scripted(1, on={"reset": lambda: view.__setitem__(1, 3)})) as envs:
        envs.reset()
    assert view.tolist() == [0, 3]
    with pytest.raises(pickle.PicklingError, match=r"variable 'view' is a memoryview .*shared memory"):
        envherd.VectorEnv(scripted(1, on={"reset": lambda: view[0]}), inherit="none")


@linux_only
def test_a_pool_inherits_the_queues_that_exist_and_names_one_that_came_later():
    context = mp.get_context("fork")  # the others start a resource tracker, which outlives the test
    early = context.Queue()
    with envherd.Pool(1) as pool:
        late = context.Queue()
        pool.submit(lambda: early.put(1)).result()
        assert early.get(timeout=20) == 1
        assert "variable 'late' is a Queue" in str(pool.submit(lambda: late.put(1)).exception())


def test_where_nothing_can_be_inherited_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setattr("envherd._runtime.system.machine.CAN_SNAPSHOT", False)
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"'lock' is a lock.*Only local workers on Linux.*Manager"):
        envherd.VectorEnv([lambda: Scripted(lock)])
    with pytest.raises(ValueError, match="inherit='all' needs local workers on Linux"):
        envherd.VectorEnv(scripted(1), inherit="all")


@linux_only
def test_a_fork_beside_another_thread_is_warned_of():
    stop = threading.Event()
    threading.Thread(target=stop.wait, name="uploader").start()
    with pytest.warns(RuntimeWarning, match="uploader"):
        envherd.VectorEnv(scripted(1), inherit="all").close()
    stop.set()


@linux_only
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)", "raise KeyError"])
def test_a_snapshot_leaves_nothing(ending):
    source = f"""import os, psutil, envherd
envs = envherd.make_vec("CartPole-v1", 2, inherit="all")
print(*(each.pid for each in psutil.Process().children(True)), flush=True)
{ending}"""
    pids = subprocess.run([sys.executable, "-c", source], capture_output=True).stdout.split()
    assert len(pids) >= 3
    wait_until_gone(list(map(int, pids)))


def private_megabytes(front_end):
    return (
        sum(psutil.Process(row.pid).memory_full_info().uss for row in front_end.stats())
        / 2**20
        / len(front_end.stats())
    )


@linux_only
@pytest.mark.parametrize("kind", ["array", "columns", "frame", "tensor"])
def test_a_large_capture_is_stored_once_and_writes_stay_private(kind):
    prices = np.ones((12_000_000, 2))
    if kind == "frame":
        prices = pytest.importorskip("pandas").DataFrame(prices)
    elif kind == "tensor":
        prices = pytest.importorskip("torch").tensor(prices)
    elif kind == "columns":
        prices = prices[:, 1]

    def make():
        env = Scripted()
        env.total = lambda: float(np.asarray(prices).sum())
        env.spoil = lambda: getattr(prices, "iloc", prices).__setitem__(0, 0) if env.index == 0 else None
        return env

    with envherd.VectorEnv([make] * 3, num_workers=2) as envs:
        envs.call("spoil")
        first, second, third = envs.call("total")
        assert first < second == third == np.asarray(prices).sum()
        assert private_megabytes(envs) < 80


@linux_only
def test_pools_and_actors_store_a_large_capture_once_and_see_later_changes():
    prices = np.ones(20_000_000)
    with envherd.Actors(lambda actor: (actor.send(prices.sum()), actor.weights(wait=True)), 2) as actors:
        assert [message.data for message in actors.gather()] == [2e7] * 2 and private_megabytes(actors) < 80
    with envherd.Pool(2) as pool:
        before = [pool.submit(lambda: prices.sum()) for _ in range(4)]
        prices[0] = 2
        assert pool.submit(lambda: prices.sum()).result() == 2e7 + 1
        assert [each.result() for each in before] == [2e7] * 4 and private_megabytes(pool) < 80


@linux_only
@pytest.mark.parametrize("inherit", ["auto", "all"])
def test_a_segment_outlives_a_worker_that_attached_to_it_by_name(inherit, run_file):
    assert run_file("attach_by_name.py", inherit).stderr == ""
