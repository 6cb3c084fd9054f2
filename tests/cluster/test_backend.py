"""What is special to the Ray back end, on a cluster of one node."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from envs import Random, scripted, zeros
from gymnasium import spaces
from published_versions import check_kept_versions
from support import assert_same, is_alive, kill, program_text, samples_of, wait_until, wait_until_gone

import envherd
from cluster import lab
from cluster.workloads import linear_policy, population, trajectory
from envherd._runtime.options import Options

pytestmark = lab.needs("cluster")


@pytest.fixture(scope="module", autouse=True)
def ray():
    ray = pytest.importorskip("ray")
    with ray.init():
        yield ray


@pytest.mark.parametrize("sample", samples_of("docs/cluster.md"), ids=lambda _: "sample")
def test_the_manuals_samples_run(sample, run):
    assert "Traceback" not in run(sample).stderr


def test_trajectories_are_identical_on_both_back_ends():
    space = spaces.Dict(image=spaces.Box(0, 255, (200, 200, 3), np.uint8), text=spaces.Text(5), n=spaces.Discrete(9))
    env_fns = [lambda: Random(space, spaces.Discrete(3))] * 5
    with (
        envherd.VectorEnv(env_fns, num_workers=2) as here,
        envherd.VectorEnv(env_fns, num_workers=2, backend="ray") as there,
    ):
        assert_same(trajectory(there, 20), trajectory(here, 20))


def test_workers_have_the_hash_seed_and_the_pythonpath_of_local_ones(tmp_path):
    (tmp_path / "vendored.py").write_text("VERSION = 2")
    seen = []
    for backend in ("local", "ray"):
        with envherd.Pool(1, backend=backend, env_vars={"PYTHONPATH": tmp_path}, inherit="none") as pool:
            seen.append(pool.submit(lambda: (hash("word"), __import__("vendored").VERSION)).result())
    assert seen[0] == seen[1]


def test_fitness_is_identical_on_both_back_ends():
    results = []
    for backend in ("local", "ray"):
        with envherd.Evaluator("CartPole-v1", linear_policy, backend=backend) as evaluator:
            results.append([vars(evaluator.evaluate(population(seed), 2, seed, "independent")) for seed in (1, 2)])
    assert_same(*results)
    assert len(set(results[0][0]["fitness"])) > 5


def test_workers_and_the_caller_read_the_versions_that_are_kept():
    check_kept_versions(Options(backend="ray"))


def test_a_step_costs_one_call_for_all_the_workers_of_a_node(monkeypatch):
    from envherd._runtime.backends.ray import transport

    batches, call = [], transport.RayTransport._call
    monkeypatch.setattr(transport, "_QUIET", 60)  # however loaded the machine is, the caller is the one to send
    monkeypatch.setattr(transport, "_MAX_DELAY", 60)
    with envherd.make_vec("CartPole-v1", 8, num_workers=4, backend="ray", ray_options={"num_cpus": 0.1}) as envs:
        envs.reset()
        monkeypatch.setattr(transport.RayTransport, "_call", lambda *a: batches.append(len(a[1].commands)) or call(*a))
        for _ in range(20):
            envs.step(zeros(envs))
        assert [size for size in batches if size] == [4] * 20


def test_a_step_is_carried_out_while_the_caller_does_something_else(tmp_path):
    with envherd.VectorEnv(scripted(1, {0: {1: (tmp_path / "stepped").touch}}), backend="ray") as envs:
        envs.reset()
        envs.step_async(zeros(envs))
        wait_until((tmp_path / "stepped").exists)
        assert envs.step_wait()[1] == [1]


def test_a_node_that_always_has_an_answer_ready_still_sees_an_idle_worker_die(monkeypatch):
    from envherd._runtime.backends.ray import transport

    # However loaded the machine is, each call then carries the question that `stats` asks.
    monkeypatch.setattr(transport, "_FETCH_IDLE", 60)
    monkeypatch.setattr(transport, "_FETCH_ACTIVE", 60)
    with envherd.VectorEnv(scripted(1), backend="ray") as envs:
        envs.reset()
        kill(envs.stats()[0].pid)
        wait_until(lambda: envs.stats()[0].state == "failed")


def test_resources_are_reserved_and_given_back_and_options_reach_workers(ray):
    before = ray.cluster_resources()
    options = {"num_cpus": 0.5, "num_gpus": 1, "resources": {"licence": 1}, "runtime_env": {"env_vars": {"A": "b"}}}
    with envherd.VectorEnv(scripted(2), backend="ray", ray_options=options) as envs:
        wait_until(lambda: ray.available_resources().get("CPU", 0) == before["CPU"] - 1)
        assert not {"GPU", "licence"} & set(ray.available_resources())
        seen = envs.call("run", lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["A"]))
        assert sorted(seen) == [("0", "b"), ("1", "b")]
        family = [process.pid for process in psutil.Process(envs.call("pid")[0]).parents()[:2]]
    assert all(ray.available_resources()[name] == before[name] for name in ("CPU", "GPU", "licence"))
    wait_until_gone(family)


def test_rays_own_thread_cap_does_not_pass_for_the_users(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with envherd.Pool(1, backend="ray", threads_per_worker=2, ray_options={"num_cpus": 1}) as pool:
        assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == "2"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_gpus": 1}, r"3 workers cannot be placed.* lacks .*1 GPU \(2 of 2 free\)"),
        ({"resources": {"robot": 2}}, r"6 robot \(0 of 0 free\)"),
        ({"num_cpus": 1000}, r"each needs 1,000 CPU.* lacks [\d,]+ CPU"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_is_missing(ray, options, words):
    with pytest.raises(envherd.ResourceLimitError, match=words):
        envherd.Pool(3, backend="ray", ray_options={**options, "resource_timeout": 0.2})
    assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]


def test_workers_share_the_free_cpus_with_a_warning_but_need_one(ray, caplog):
    count = int(ray.cluster_resources()["CPU"]) + 1
    with envherd.VectorEnv(scripted(count), backend="ray") as envs:
        assert len(set(envs.call("pid"))) == count
        assert f"{count} workers share the {count - 1} CPUs" in caplog.text
        wait_until(lambda: "CPU" not in ray.available_resources())
        with pytest.raises(envherd.ResourceLimitError, match=r"lacks 1 CPU \(0 of"):
            envherd.Pool(backend="ray", ray_options={"resource_timeout": 0.2})


def test_a_paused_caller_keeps_its_workers_and_a_killed_one_leaves_nothing(script):
    source = program_text(__file__, "paused_caller.py")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script(source)], env=variables, **pipes) as caller:
        try:
            pids = [int(word) for word in caller.stdout.readline().split()]
            caller.send_signal(signal.SIGSTOP)
            time.sleep(9)  # longer than the node's lease, and than the caller's patience
            caller.send_signal(signal.SIGCONT)
            print(file=caller.stdin, flush=True)
            assert int(caller.stdout.readline().split()[0]) == pids[0]
            assert all(map(is_alive, pids))
        finally:
            caller.kill()
    wait_until_gone(pids, 60)
