"""envherd.Evaluator: returns that depend on nothing but the seed, and errors that name the candidate."""

import os
import random
import shutil
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from support import hang, report, segfault, wait_until

import envherd

pytestmark = pytest.mark.by_value

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Noisy(gym.Env):
    """Draws from every generator that it can reach, also as it is built. Action 2 earns NaN."""

    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)
        self.terrain = np.random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        noise = np.random.random() + random.random() + self.np_random.random() + self.action_space.sample()
        reward = np.nan if action == 2 else noise + self.terrain + action
        return self.observation_space.sample(), reward, np.random.random() < 0.1, False, {}


def threshold(params):
    params += 0.01  # in place: no other episode may see it
    return lambda observation: int(observation[0] > params[0])


def scripted(params):
    """A candidate is its own policy, of no arguments."""
    return lambda observation: params()


POPULATION = np.linspace(0, 1, 10)[:, None]


@pytest.fixture(scope="module")
def expected():
    with envherd.Evaluator(Noisy, threshold, 1) as evaluator:
        return evaluator.evaluate(POPULATION, 20, 7, "independent")


@pytest.mark.parametrize("count", [2, 5, pytest.param(64, marks=linux)])
def test_returns_do_not_depend_on_the_workers(expected, count):
    with envherd.Evaluator(Noisy, threshold, count) as evaluator:
        evaluator.evaluate(POPULATION[:3], seed=1)
        result = evaluator.evaluate(list(POPULATION), 20, 7, "independent")
        assert sum(row.steps for row in evaluator.stats()) == 203
    assert result.returns.tobytes() == expected.returns.tobytes()
    assert np.array_equal(result.lengths, expected.lengths) and len(np.unique(result.returns)) == 200
    assert np.array_equal(result.fitness, result.returns.mean(axis=1))


def test_returns_do_not_depend_on_kills(expected):
    def mortal(params):
        os.environ["PLAYED"] = os.environ.get("PLAYED", "") + "x"  # which is not put back between episodes
        if len(os.environ["PLAYED"]) == 25 and envherd.worker_info().restarts < 2:
            psutil.Process().kill()
        return threshold(params)

    with envherd.Evaluator(Noisy, mortal, 2, max_restarts=3) as evaluator:
        psutil.Process(evaluator.stats()[0].pid).kill()
        result = evaluator.evaluate(POPULATION, 20, 7, "independent")
        assert sum(row.restarts for row in evaluator.stats()) >= 2
    assert result.returns.tobytes() == expected.returns.tobytes()


def test_seeding(capsys):
    same = np.zeros((4, 1))
    with envherd.Evaluator(Noisy, threshold, 2) as evaluator:
        common, independent, antithetic = (
            evaluator.evaluate(same, 3, 5, seeding) for seeding in ("common", "independent", "antithetic")
        )
        assert [len(np.unique(each.returns)) for each in (common, independent, antithetic)] == [3, 12, 6]
        assert np.array_equal(antithetic.returns[:2], antithetic.returns[2:])
        assert np.array_equal(evaluator.evaluate(same[:2], 2, 5, "independent").returns, independent.returns[:2, :2])
        assert not np.isin(evaluator.evaluate(same, 3, 6).returns, common.returns).any()
        assert evaluator.evaluate(same, 9, max_steps=2, progress=True).lengths.max() == 2
    assert "36/36 episodes" in capsys.readouterr().err


@pytest.mark.slow
def test_a_torch_that_is_imported_late_is_seeded(run):
    pytest.importorskip("torch")
    source = """
        import envherd
        def policy_fn(params):
            import torch
            push = torch.rand(1).numpy()
            return lambda observation: push
        with envherd.Evaluator("Pendulum-v1", policy_fn, 1) as evaluator:
            first, second = evaluator.evaluate([0, 0], 2, max_steps=5).returns.tolist()
        assert first == second, (first, second)
    """
    run(source)


def test_each_mistake_is_named_and_the_evaluator_goes_on():
    late = iter([0, -1])
    mistakes = [
        (lambda: 1 / 0, ZeroDivisionError, "during the policy, in step 1 of episode 0"),
        (lambda: 7, ValueError, "gave the action 7, which does not fit the action space Discrete(3): it is out of"),
        (late.__next__, ValueError, "gave the action -1"),
        (lambda: np.zeros(2), ValueError, "its shape is (2,), not ()"),
        (lambda: 0.5, ValueError, "integers"),
        (lambda: None, ValueError, "lack a `return`"),
        (lambda: 2, ValueError, "the return of candidate 1 is NaN"),
        (segfault, envherd.WorkerCrashed, "during episode 0"),
    ]
    with envherd.Evaluator(Noisy, scripted, 2) as evaluator:
        before = evaluator.evaluate([int] * 4)
        assert before.lengths.min() > 1
        for policy, kind, words in mistakes:
            with pytest.raises(kind) as caught:
                evaluator.evaluate([int, policy, int, int])
            assert words in report(caught.value) and "candidate 1" in report(caught.value)
        for arguments, kind, words in [
            (([],), ValueError, "population is empty"),
            ((np.zeros((0, 3)),), ValueError, "population is empty"),
            (([int] * 3, 1, 0, "antithetic"), ValueError, "must be even, got 3"),
            (([int], 1, 0, "mirror"), ValueError, "seeding must be"),
            (([int], 0), ValueError, "episodes must be at least 1"),
            (({"w": 1},), TypeError, r"pass \[params\]"),
        ]:
            with pytest.raises(kind, match=words):
                evaluator.evaluate(*arguments)
        assert np.array_equal(evaluator.evaluate([int] * 4).returns, before.returns)


def test_a_candidate_that_keeps_failing_is_named():
    with (
        envherd.Evaluator(Noisy, scripted, 2, max_restarts=2) as evaluator,
        pytest.raises(envherd.WorkerCrashed, match="episode of candidate 2 has failed 3 times"),
    ):
        evaluator.evaluate([int, int, segfault, int])


def test_an_env_that_raises_is_restarted():
    class Flaky(Noisy):
        def step(self, action):
            if not envherd.worker_info().restarts:
                raise ConnectionError("the simulator is gone")
            return super().step(action)

    with envherd.Evaluator(Flaky, scripted, 1, max_restarts=1) as evaluator:
        assert evaluator.evaluate([int]).lengths[0, 0] > 0


def test_ctrl_c_just_as_a_stuck_episode_is_sent_leaves_it_usable(tmp_path):
    def begin_and_hang():
        (tmp_path / "begun").touch()
        hang()

    def send_and_interrupt(*message):
        del process.send
        process.send(*message)
        wait_until((tmp_path / "begun").exists)
        signal.raise_signal(signal.SIGINT)

    with envherd.Evaluator(Noisy, scripted, 1) as evaluator:
        before = evaluator.evaluate([int], 5)
        process = evaluator._group.workers[0].process
        process.send = send_and_interrupt
        with pytest.raises(KeyboardInterrupt):
            evaluator.evaluate([begin_and_hang])
        assert np.array_equal(evaluator.evaluate([int], 5).returns, before.returns)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_leaves_it_usable_even_with_a_stuck_episode():
    caller = os.getpid()

    def interrupt_and_hang():
        os.kill(caller, signal.SIGINT)
        hang()

    with envherd.Evaluator(Noisy, scripted, 2) as evaluator:
        before = evaluator.evaluate([int] * 4, 5)
        with pytest.raises(KeyboardInterrupt):
            evaluator.evaluate([interrupt_and_hang, int, int, int])
        assert np.array_equal(evaluator.evaluate([int] * 4, 5).returns, before.returns)
        assert sum(row.restarts for row in evaluator.stats()) == 1


@pytest.mark.slow
@linux
def test_64_workers_with_torch_have_one_thread_each(run_file):
    pytest.importorskip("torch")
    run_file("one_thread_each.py")


@linux
def test_a_missing_library_is_one_error():
    def make():
        import ctypes

        ctypes.CDLL("libnot_installed.so.3")

    with pytest.raises(OSError, match=r"libnot_installed\.so\.3") as caught:
        envherd.Evaluator(make, threshold, 64)
    assert "workers in all" in report(caught.value)


@linux
def test_too_low_a_process_limit_is_one_error(run):
    source = """
        import os, resource, envherd
        if os.getuid() == 0:  # root is exempt from the limit
            os.setreuid(54321, 0)
        resource.setrlimit(resource.RLIMIT_NPROC, (40, 40))
        try:
            envherd.Evaluator("CartPole-v1", print, 64)
        except envherd.ResourceLimitError as error:
            print(error)
    """
    said = run(source).stdout
    assert "64 workers need" in said and "ulimit -u" in said


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_under_mpirun(script):
    source = """
        import os, envherd
        def policy_fn(params):
            assert not [name for name in os.environ if name.startswith(("OMPI_", "PMIX_"))]
            return lambda observation: 0
        with envherd.Evaluator("CartPole-v1", policy_fn, 4) as evaluator:
            print(os.environ["OMPI_COMM_WORLD_SIZE"], evaluator.evaluate(range(8), max_steps=5).fitness.sum())
    """
    command = ["mpirun", "--allow-run-as-root", "-np", "1", sys.executable, str(script(source))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "40.0"]), done.stderr


class Lenient(gym.Env):
    """Takes a number for its array of one, and goes wrong by itself at the third step."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        if self.time == 3 and self.fault == "raises" and not envherd.worker_info().restarts:
            raise ValueError("the solver diverged")
        return np.full(1, np.nan if self.fault == "nan" else 0), float(action), self.time == 5, False, {}


def test_the_envs_own_fault_is_not_laid_on_the_policy():
    def policy_fn(_):
        return lambda observation: float(observation[0])

    for fault, words in ("raises", "the solver diverged"), ("nan", "overflow in the env"):
        evaluator = envherd.Evaluator(lambda fault=fault: Lenient(fault), policy_fn, 1)
        with evaluator, pytest.raises(ValueError, match=words) as caught:
            evaluator.evaluate([0])
        assert "policy" not in str(caught.value)
    with envherd.Evaluator(lambda: Lenient("raises"), policy_fn, 1, max_restarts=1) as evaluator:
        assert evaluator.evaluate([0]).lengths.tolist() == [[5]]
