"""What serves a training loop: no workers at all, batches of one size, true advice, and quiet OpenMP threads."""

import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import threadpoolctl
from envs import scripted, zeros
from marks import linux_only
from support import assert_same, note, wait_until

import envherd
from envherd._runtime.system import omp_runtimes, openmp


def noisy():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: np.random.normal() + random.random())


def test_no_workers_gives_the_same_results_and_leaves_the_callers_generators_alone():
    def play(workers):
        with envherd.VectorEnv([noisy] * 3, num_workers=workers) as envs:
            assert envs.num_workers == workers and bool(psutil.Process().children()) == bool(workers)
            return envs.reset(seed=4), [envs.step(zeros(envs)) for _ in range(30)]

    def evaluate(workers):
        with envherd.Evaluator(noisy, lambda _: lambda _: 0, workers) as evaluator:
            return evaluator.evaluate([0, 1], 3, seeding="independent").returns

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert_same((play(0), evaluate(0)), (play(3), evaluate(2)))
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_no_workers_raises_the_exception_itself_and_refuses_what_needs_a_process():
    with envherd.VectorEnv(scripted(2, {1: {1: lambda: 1 / 0}}), num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step(zeros(envs))
        assert traceback.extract_tb(caught.tb)[-1].name == "<lambda>" and "env 1" in caught.value.__notes__[0]
        assert envs.reset()[0][:, 0].tolist() == [0, 1] and envherd.worker_info() is None
    with pytest.raises(ValueError, match=r"timeout=5\.0 needs worker processes"):
        envherd.VectorEnv(scripted(1), num_workers=0, timeout=5)


def test_recv_gives_exactly_so_many_of_those_that_have_waited_longest(tmp_path):
    on = {0: {1: lambda: wait_until((tmp_path / "go").exists)}}
    with envherd.VectorEnv(
        [lambda make=make: gym.wrappers.RecordEpisodeStatistics(make()) for make in scripted(4, on, length=1)]
    ) as envs:
        envs.reset()
        envs.send(zeros(envs))
        *_, infos, first = envs.recv(num_envs=2)
        assert 0 not in first and infos["episode"]["l"].tolist() == [1, 1]
        wait_until(lambda: sum(row.steps for row in envs.stats()) == 3)
        (second,) = envs.recv(num_envs=1)[-1]
        note(tmp_path, "go")
        assert {*first, second} == {1, 2, 3} and envs.recv(num_envs=1)[-2]["_episode"].tolist() == [True]
        envs.send(zeros(envs))
        with pytest.raises(ValueError, match="not both"):
            envs.recv(1, num_envs=1)


def test_send_refuses_to_skip_a_vector_wrapper():
    with envherd.make_vec("CartPole-v1", 2) as envs:
        wrapped = gym.wrappers.vector.ClipReward(envs, 0, 0.5)
        wrapped.reset()
        with pytest.raises(RuntimeError, match="inside ClipReward"):
            wrapped.unwrapped.send(zeros(envs))
        assert wrapped.step(zeros(envs))[1].tolist() == [0.5, 0.5]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("policy", [None, "ACTIVE"])
def test_a_team_is_parked_only_while_workers_step_and_changes_no_number(policy, run, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False) if policy is None else monkeypatch.setenv(
        "OMP_WAIT_POLICY", policy
    )
    done = run("""
        import threading, time, numpy as np, envherd
        teams = lambda: [each for each in threading.enumerate() if each.name == "envherd-openmp"]
        envs = envherd.make_vec("CartPole-v1", 2)
        envs.reset(), envs.step(np.zeros(2, int))
        import torch
        numbers = lambda: (torch.get_num_threads(), torch.linspace(0, 1, 10**6).sum().item())
        before = numbers()
        for _ in range(2):
            envs.step(np.zeros(2, int))
            print(len(teams()), numbers() == before)
            [team.join() for team in teams()]
        envs.step(np.zeros(2, int)), envs.close()
        print(len(teams()))
    """)
    assert done.stdout.split() == ["0" if policy else "1", "True"] * 2 + ["0"]


class LlvmRuntime(threading.local):
    """Like the real one, it has a block time for each thread."""

    milliseconds = 200

    def kmp_get_blocktime(self):
        return self.milliseconds

    def kmp_set_blocktime(self, milliseconds):
        self.milliseconds = milliseconds


@pytest.fixture
def llvm(monkeypatch):
    library = LlvmRuntime()
    monkeypatch.setattr(omp_runtimes, "loaded", lambda: {"libomp": library})
    return library


def test_the_block_time_of_llvms_runtime_is_shortened_and_put_back(llvm):
    openmp.hold("first", list)
    openmp.hold("second", list)
    openmp.release("first")
    assert llvm.milliseconds == 0
    openmp.release("second")
    assert llvm.milliseconds == 200


def test_each_thread_that_steps_has_its_own_block_time_shortened_and_put_back(llvm):
    with ThreadPoolExecutor(1) as other:
        other.submit(llvm.kmp_set_blocktime, 50).result()
        openmp.hold("envs", list)
        assert openmp.is_held() and not other.submit(openmp.is_held).result()
        other.submit(openmp.hold, "envs", list).result()
        assert other.submit(llvm.kmp_get_blocktime).result() == 0
        other.submit(openmp.release, "envs").result()
        assert other.submit(llvm.kmp_get_blocktime).result() == 50
    openmp.release("envs")
    assert llvm.milliseconds == 200


@linux_only
def test_runtimes_are_found_through_what_the_oldest_threadpoolctl_has(monkeypatch):
    pytest.importorskip("torch")
    found = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
    oldest = SimpleNamespace(select=lambda user_api: SimpleNamespace(info=lambda: found))
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: oldest)
    omp_runtimes._search.cache_clear()
    assert found and all(library.omp_get_num_procs() for library in omp_runtimes.loaded().values())
