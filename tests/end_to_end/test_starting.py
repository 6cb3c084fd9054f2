"""Workers start from any program, and a start that fails says why."""

import functools
import json
import os
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import time
import venv

import numpy as np
import psutil
import pytest
from envs import Scripted, scripted, zeros
from marks import linux_only, posix_only
from support import hang, note, report, segfault

import envherd

PROGRAM = """
import gymnasium as gym, envherd
print("top level")
class Mine(gym.Wrapper): answer = 42

envs = envherd.make_vec(lambda: Mine(gym.make("CartPole-v1")), 2)
_ = envs.reset(), envs.step(envs.action_space.sample())
print("answers", envs.get_attr("answer"))
"""


@pytest.mark.parametrize("how", ["script", "-m", "-c", "stdin", "REPL", "IPython"])
def test_an_unguarded_program_runs_once(how, script, tmp_path):
    if how == "IPython":
        pytest.importorskip("IPython")
    path = script(PROGRAM)
    arguments = {
        "script": [str(path)],
        "-m": ["-m", "program"],
        "-c": ["-c", PROGRAM],
        "stdin": ["-"],
        "REPL": ["-i"],
        "IPython": ["-m", "IPython", "--no-banner", "--ipython-dir", str(tmp_path), "-c", PROGRAM],
    }[how]
    done = subprocess.run(
        [sys.executable, *arguments], input=PROGRAM, capture_output=True, text=True, cwd=tmp_path, timeout=100
    )
    assert (done.stdout.count("top level"), done.stdout.count("answers (42, 42)")) == (1, 1), done.stderr


@posix_only
def test_a_daemon_process_may_start_workers(run):
    done = run("""
        import multiprocessing, envherd
        def work():
            with envherd.make_vec("CartPole-v1", 2) as envs:
                print(envs.reset()[0].shape)
        process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        process.start()
        process.join()
    """)
    assert done.stdout == "(2, 4)\n"


def test_workers_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(envherd.VectorEnv(scripted(2))))
    thread.start()
    thread.join()
    with made[0] as envs:
        envs.reset()
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [1, 1]


@pytest.mark.parametrize("registered", [False, True])
def test_a_second_virtualenv_and_a_class_loaded_from_a_path(registered, run, script, tmp_path):
    venv.create(tmp_path / "second", symlinks=os.name == "posix")
    packages = next((tmp_path / "second").rglob("site-packages"))
    (packages / "only_in_second.py").write_text("REWARD = 2.5")
    script(
        """
        import gymnasium as gym
        class Bandit(gym.Env):
            observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(3)
            def reset(self, *, seed=None, options=None):
                return 0, {}
            def step(self, action):
                import only_in_second
                return 0, pay(action) * only_in_second.REWARD, False, False, {}
        def pay(action):
            return float(action == 2)
        """,
        "far/away/my env.py",
    )
    done = run(
        f"""
        import importlib.util, os, site, sys
        import numpy as np, envherd
        print("top level")
        site.addsitedir({str(packages)!r})
        sys.prefix = os.environ["VIRTUAL_ENV"] = os.path.abspath("second")
        spec = importlib.util.spec_from_file_location("plugin", "far/away/my env.py")
        module = importlib.util.module_from_spec(spec)
        if {registered}:
            sys.modules["plugin"] = module
        spec.loader.exec_module(module)
        envs = envherd.VectorEnv([module.Bandit, lambda: module.Bandit()])
        envs.reset()
        values = np.zeros(3)
        for actions in np.random.default_rng(0).integers(3, size=(100, 2)):
            values[actions] += 0.5 * (envs.step(actions)[1] - values[actions])
        print("learnt", values.round(1).tolist())
        """
    )
    assert done.stdout == "top level\nlearnt [0.0, 0.0, 2.5]\n"


def test_a_package_that_sys_path_no_longer_leads_to(run, script):
    script("from .inner import Env", "vendor/simulator/__init__.py")
    script(
        "from gymnasium.envs.classic_control import CartPoleEnv\nclass Env(CartPoleEnv): pass",
        "vendor/simulator/inner.py",
    )
    done = run("""
        import os, sys, envherd
        sys.path.insert(0, os.path.abspath("vendor"))
        import simulator
        sys.path.pop(0)
        os.chdir("vendor/simulator")
        envs = envherd.make_vec(simulator.Env, 1)
        envs.set_attr("where", os.getcwd)
        print(envs.reset()[0].shape, envs.call("where") == (os.getcwd(),))
    """)
    assert done.stdout == "(1, 4) True\n"


def test_a_caller_with_a_grpc_server_and_a_held_lock_is_never_forked(run_file):
    pytest.importorskip("grpc")
    done = run_file("grpc_and_held_lock.py")
    assert (done.stdout, done.stderr) == ("top level\n10.0\n", "")


def test_workers_know_what_the_script_registered(run):
    done = run(
        """
        import threading, gymnasium as gym, envherd
        from gymnasium.envs.classic_control import CartPoleEnv
        class Mine(CartPoleEnv): pass
        gym.register("Mine-v0", Mine, max_episode_steps=1)
        gym.register("Unused-v0", Mine, kwargs={"lock": threading.Lock()})
        with envherd.VectorEnv([lambda: gym.make("Mine-v0")]) as envs:
            envs.reset()
            print(envs.step([0])[3], type(envs.get_attr("unwrapped")[0]) is Mine)
        envherd.make_vec("Unused-v0")
    """,
        code=1,
    )
    assert done.stdout == "[ True] True\n"
    assert "the registration of Unused-v0 cannot be pickled" in done.stderr


def test_workers_know_what_an_import_registered(run):
    pytest.importorskip("ale_py")
    done = run("""
        import ale_py, gymnasium as gym, envherd
        with envherd.VectorEnv([lambda: gym.make("ALE/Pong-v5")] * 2) as envs:
            print(envs.reset()[0].shape)
    """)
    assert done.stdout == "(2, 210, 160, 3)\n"
    assert "Overriding" not in done.stderr


def test_a_class_from_the_script_comes_home_unharmed(run):
    done = run("""
        import gymnasium as gym, envherd
        scale = 1
        class Mistake(Exception):
            def scaled(self):
                return scale
        def make():
            raise Mistake
        try:
            envherd.VectorEnv([make])
        except Mistake as error:
            scale = 2
            print(error.scaled(), 'program.py", line 8, in make' in str(error.__cause__))
    """)
    assert done.stdout == "2 True\n"


def test_an_unpicklable_factory_names_the_variable():
    class Settings:
        def __init__(self):
            self.size, self.guard = 3, threading.Lock()

    fine, settings = 1, Settings()
    with pytest.raises(
        pickle.PicklingError, match=r"env_fns\[1\].*variable 'settings' -> the attribute 'guard' is a lock"
    ):
        envherd.VectorEnv([Scripted, lambda: Scripted(fine, settings)], inherit="none")


@pytest.mark.slow
def test_64_workers_that_fail_alike_are_one_error(tmp_path):
    count = 64 if sys.platform == "linux" and "ENVHERD_PORTABLE" not in os.environ else 4

    def make():
        # They fail together, since the error does not wait long for a worker that is still starting.
        note(tmp_path, envherd.worker_info().index)
        while len(os.listdir(tmp_path)) < count:
            time.sleep(0.1)
        raise FileNotFoundError(2, f"no model for worker {envherd.worker_info().index}", "arm.xml")

    with pytest.raises(FileNotFoundError) as caught:
        envherd.VectorEnv([make] * count, num_workers=count)
    assert caught.value.filename == "arm.xml"
    assert f"{count} workers in all: 0-{count - 1}" in report(caught.value)
    assert report(caught.value).count("Traceback") == 1


@pytest.mark.parametrize("stage", ["the initializer", "the building of its env"])
@pytest.mark.parametrize(("fault", "kind"), [(segfault, envherd.WorkerCrashed), (hang, envherd.WorkerTimeout)])
def test_a_start_that_dies_or_sticks_names_the_stage(stage, fault, kind):
    early = stage == "the initializer"
    env_fns = scripted(1, on={} if early else {"init": fault})
    with pytest.raises(kind) as caught:
        envherd.VectorEnv(env_fns, initializer=fault if early else None, start_timeout=6 if fault is hang else 100)
    assert f"during {stage}" in str(caught.value)
    assert f"in {fault.__name__}" in str(caught.value)


def test_an_interpreter_that_cannot_start_is_reported(tmp_path):
    with pytest.raises(envherd.WorkerCrashed, match=r"(?s)during start-up.*encodings"):
        envherd.VectorEnv(scripted(2), env_vars={"PYTHONHOME": tmp_path})


def test_an_env_may_start_processes_threads_and_workers_of_its_own():
    def busy():
        thread = threading.Thread(target=subprocess.check_call, args=([sys.executable, "-S", "-c", ""],))
        thread.start()
        thread.join()
        with envherd.make_vec("CartPole-v1", 2) as inner:
            return inner.reset()[0].shape

    with envherd.VectorEnv(scripted(1)) as envs:
        assert envs.call("run", busy) == ((2, 4),)


def variables(*names):
    return [os.environ.get(name) for name in names]


def test_variables_thread_caps_and_the_initializer(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"OMPI_COMM_WORLD_RANK": "0", "PMIX_RANK": "0", "MKL_NUM_THREADS": "3", "LATE": "yes"}.items():
        monkeypatch.setenv(name, value)
    names = "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "LATE", "GPU", "PREPARED"
    with envherd.VectorEnv(
        [lambda: Scripted() if os.environ["PREPARED"] else None] * 2,
        env_vars=lambda index: {"GPU": index},
        initializer=lambda: os.environ.update(PREPARED="1"),
        threads_per_worker=2,
    ) as envs:
        seen = envs.call("run", functools.partial(variables, *names))
    assert seen == tuple([None, None, "3", "2", "yes", gpu, "1"] for gpu in "01")


def threads_at_work():
    """All but the one that only reports stacks."""
    tasks = pathlib.Path("/proc/self/task").glob("*/comm") if sys.platform == "linux" else ()
    return psutil.Process().num_threads() - sum(each.read_text() == "envherd-stack\n" for each in tasks)


@pytest.mark.slow
def test_torch_and_blas_run_one_thread_and_have_fresh_generators(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def work():
        _ = torch.ones(500, 500) @ torch.ones(500, 500), np.ones((500, 500)) @ np.ones((500, 500))
        return threads_at_work(), torch.get_num_threads(), torch.rand(1).item()

    with envherd.VectorEnv(scripted(2, on={"init": work})) as envs:
        (*threads, one), (*_, other) = envs.call("run", work)
        envs.reset(seed=[4, 4])
        assert len(set(envs.call("run", work))) == 1
    assert threads == [1, 1]
    assert one != other


def test_global_generators_start_apart_and_follow_a_seeded_reset():
    def draw():
        return random.random(), np.random.random()

    with envherd.VectorEnv(scripted(2)) as envs:
        first, second = envs.call("run", draw)
        assert first[0] != second[0]
        assert first[1] != second[1]
        envs.reset(seed=7)
        assert envs.call("run", draw)[1] == (random.Random(8).random(), np.random.RandomState(8).random())


def test_worker_info():
    def look():
        info = envherd.worker_info()
        return info.index, info.env_index, info.restarts, info.free_port()

    assert envherd.worker_info() is None
    with envherd.VectorEnv(scripted(3), num_workers=2) as one, envherd.VectorEnv(scripted(1)) as other:
        seen = one.call("run", look) + other.call("run", look)
    assert [row[:3] for row in seen] == [(0, 0, 0), (0, 1, 0), (1, 2, 0), (0, 0, 0)]
    assert len({row[3] for row in seen}) == 4


@linux_only
@pytest.mark.parametrize(
    ("on_import", "forked"),
    [
        ("", True),
        ("threading.Thread(target=time.sleep, args=(999,), daemon=True).start()", False),
        ("device = open(os.devnull)", False),
        ("if 'reaper' in ' '.join(sys.argv): os.abort()", False),
    ],
)
def test_workers_are_forked_unless_an_import_makes_that_unsafe(on_import, forked, run, script):
    # A stand-in for one of the packages that are imported before the fork.
    script(f"import os, sys, threading, time\nPID = os.getpid()\n{on_import}", "minigrid.py")
    done = run("""
        import json, os, gymnasium as gym, envherd, minigrid
        def make():
            env = gym.make("CartPole-v1")
            env.inherited = minigrid.PID != os.getpid()
            return env
        with envherd.VectorEnv([make] * 2, num_workers=2) as envs:
            print(json.dumps(envs.get_attr("inherited")))
    """)
    assert json.loads(done.stdout) == [forked, forked]


def test_each_worker_imports_the_users_modules_for_itself(run, script):
    script(
        """
        import numpy as np, gymnasium as gym
        NOISE = np.random.default_rng()
        def make():
            env = gym.make("CartPole-v1")
            env.noise = NOISE.random()
            return env
        """,
        "helper.py",
    )
    done = run("""
        import envherd, helper
        print(len(set(envherd.VectorEnv([helper.make] * 2, num_workers=2).get_attr("noise"))))
    """)
    assert done.stdout == "2\n"


def test_importing_envherd_imports_nothing_heavy_and_starts_nothing(run):
    done = run("""
        import sys, threading, psutil, envherd
        for name in envherd.__all__:
            getattr(envherd, name)
        heavy = {"torch", "typer", "rich", "ray"} & set(sys.modules)
        print(heavy, psutil.Process().children(), threading.active_count())
    """)
    assert done.stdout == "set() [] 1\n"


@linux_only
def test_a_worker_imports_nothing_that_its_fork_server_could(run):
    """Whatever is imported after the fork costs time and memory once for each worker."""
    done = run(
        """
        import sys, gymnasium, envherd

        def imported_in_the_worker():
            names = [name for name in sys.modules if name.startswith(("envherd", "setproctitle"))]
            return [name for name in names if list(sys.modules).index(name) > list(sys.modules).index(LAST)]

        LAST = "gymnasium.envs.classic_control"
        with envherd.make_vec("CartPole-v1", 1) as envs:
            envs.set_attr("late", imported_in_the_worker)
            print(envs.call("late"))
        """
    )
    assert done.stdout == "([],)\n"
