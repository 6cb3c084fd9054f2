"""A head and two nodes, each with a network and a disk of its own, which are switched off and cut off."""

import concurrent.futures
import importlib
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, program_text, wait_until

import envherd
from cluster import lab

pytestmark = [lab.needs("nothing"), pytest.mark.timeout(400)]

RAY = {"backend": "ray", "ray_options": {"node_timeout": 12}}
# The user's own package: nodes cannot see the folder that it is in.
SIMULATOR = program_text(__file__, "simulator_package.py")


class Cluster:
    def __init__(self, ray, hidden):
        self.ray, self.hidden, self.machines = ray, hidden, []

    def mend(self):
        """See that there are two nodes with two CPUs each, and that Ray knows of no other."""
        wait_until(self.is_known, 200)
        while len(self.machines) < 2:
            self.machines.append(lab.Machine(self.hidden, cpus=2))
            wait_until(self.is_known, 200)
        wait_until(lambda: self.ray.available_resources().get("CPU") == 4)

    def is_known(self):
        time.sleep(0.2)  # each question costs the head CPU time that starting nodes need
        alive = {node["NodeManagerAddress"] for node in self.ray.nodes() if node["Alive"]}
        return alive == {lab.HEAD, *(machine.address for machine in self.machines)}

    def kill(self, machine):
        self.machines.remove(machine)
        machine.kill()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    ray = pytest.importorskip("ray")
    folder = tmp_path_factory.mktemp("project")
    (folder / "simulator").mkdir()
    (folder / "simulator/__init__.py").write_text(SIMULATOR)
    (folder / "simulator/late.py").write_text("def choose(score): return int(score > 0)")
    (folder / "simulator/env_id.txt").write_text("CartPole-v1")
    cluster = Cluster(ray, [folder, Path(envherd.__file__).parent, Path(__file__).parents[1]])
    with pytest.MonkeyPatch.context() as patch, lab.network() as address, ray.init(address, _node_ip_address=lab.HEAD):
        patch.syspath_prepend(folder)
        try:
            yield cluster
        finally:
            for machine in cluster.machines:
                machine.kill()
            sys.modules.pop("simulator", None)


@pytest.fixture(autouse=True)
def no_process_is_left(running):
    """In place of the usual check, as the nodes are this process's children."""
    running.mend()
    yield
    wait_until(lambda: not any(machine.ours() or machine.files() for machine in running.machines), 60)
    assert {group["state"] for group in running.ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.fixture
def simulator(running):
    return importlib.import_module("simulator")


def once_it_waits(board, machine, mishap):
    """Close the gate on `machine`. The future does `mishap` once a worker waits there."""

    def strike():
        wait_until((board / "waiting").exists, 200)
        mishap()

    (board / f"gate {machine.address}").touch()
    executor = concurrent.futures.ThreadPoolExecutor(1)
    future = executor.submit(strike)
    executor.shutdown(wait=False)
    return future


def step_until_restarted(envs):
    before = envs.reset(seed=0)[0]
    for turn in range(7):
        result = envs.step(np.full(envs.num_envs, turn % 2))
        if "worker_restarted" in result[4]:
            return before, result
        before = result[0]
    raise AssertionError("no env was restarted")


def test_a_node_killed_in_a_step_truncates_its_envs_alone(running, simulator, tmp_path):
    doomed, survivor = running.machines
    env_fns = [lambda: simulator.Cart(tmp_path)] * 4
    with envherd.VectorEnv(env_fns, num_workers=4, max_restarts=1, **RAY) as envs:
        lost = np.array(envs.get_attr("machine")) == doomed.address
        assert lost.sum() == 2
        assert len(survivor.files()) == 1, "the code was sent"
        struck = once_it_waits(tmp_path, doomed, lambda: running.kill(doomed))
        before, (observations, rewards, terminations, truncations, infos) = step_until_restarted(envs)
        struck.result()
        assert_same(infos["worker_restarted"], lost)
        assert_same(truncations, lost)
        assert_same(rewards, 1.0 - lost)
        assert_same(observations[lost], before[lost])
        assert not terminations.any()
        assert set(envs.get_attr("machine")) == {survivor.address}
        assert sum(envs.step(np.zeros(4, int))[1].sum() for _ in range(2)) >= 4


def test_a_node_killed_in_a_generation_leaves_the_fitness_unchanged(running, simulator, tmp_path, caplog):
    doomed, population = running.machines[0], np.random.default_rng(0).normal(size=(40, 4))
    arguments = lambda: simulator.Cart(tmp_path), simulator.policy
    with envherd.Evaluator(*arguments) as local:
        expected = [vars(local.evaluate(population, 2, seed)) for seed in range(3)]
    with envherd.Evaluator(*arguments, max_restarts=1, **RAY) as evaluator:
        assert evaluator.num_workers == 4
        assert_same(vars(evaluator.evaluate(population, 2, 0)), expected[0])
        struck = once_it_waits(tmp_path, doomed, lambda: running.kill(doomed))
        assert_same(vars(evaluator.evaluate(population, 2, 1)), expected[1])
        struck.result()
        assert_same(vars(evaluator.evaluate(population, 2, 2)), expected[2])
        assert sorted(row.restarts for row in evaluator.stats()) == [0, 0, 1, 1]
    assert f"was lost with Ray node {doomed.address}" in caplog.text


def test_workers_behind_a_cut_link_are_gone_before_their_successors_start(running, simulator, tmp_path):
    severed = running.machines[0]
    env_fns = [lambda: simulator.Cart(tmp_path)] * 4
    with envherd.VectorEnv(env_fns, num_workers=4, max_restarts=1, **RAY) as envs:
        lost = np.array(envs.get_attr("machine")) == severed.address
        struck = once_it_waits(tmp_path, severed, severed.cut)
        assert_same(step_until_restarted(envs)[1][3], lost)
        struck.result()
        wait_until(lambda: not severed.ours() and not severed.files())
        last_sign_of_life = max(map(float, (tmp_path / "waiting").read_text().split()))
        assert last_sign_of_life < np.array(envs.get_attr("born"))[lost].min()
    running.kill(severed)


def test_actors_report_a_gap_and_move_to_a_node_that_has_yet_to_see_weights(running, simulator):
    options = {"backend": "ray", "ray_options": {"node_timeout": 12, "num_cpus": 2}}
    with envherd.Actors(simulator.act, 1, weights=np.zeros(10**5), max_restarts=1, **options) as actors:
        for version in range(1, 4):
            actors.publish(np.full(10**5, version))
        messages = [next(actors) for _ in range(5)]
        running.kill(next(machine for machine in running.machines if machine.address == messages[0].data[0]))
        messages += itertools.islice(actors, 10)
    first, second = (list(life) for _, life in itertools.groupby(messages, lambda message: message.data[0]))
    for life in (first, second):
        assert [message.data[1] for message in life] == list(range(len(life)))
    assert [message.gap for message in messages] == [message is second[0] for message in messages]
    assert {(message.weights_version, message.data[2]) for message in second} == {(3, 3)}


def test_a_lost_node_is_named_and_so_is_the_lack_of_another(running, simulator, tmp_path):
    options = {"backend": "ray", "ray_options": {"node_timeout": 12, "num_cpus": 2, "resource_timeout": 1}}
    env_fns = [lambda: simulator.Cart(tmp_path)]
    with envherd.VectorEnv(env_fns, **options) as plain, envherd.VectorEnv(env_fns, max_restarts=1, **options) as hardy:
        (address,) = plain.get_attr("machine")
        for machine in list(running.machines):
            running.kill(machine)
        with pytest.raises(envherd.WorkerCrashed, match=rf"(?s)lost with Ray node {address}.*pass max_restarts="):
            plain.reset()
        with pytest.raises(envherd.WorkerCrashed, match=r"no other can take it.*lacks 2 CPU"):
            hardy.reset()
