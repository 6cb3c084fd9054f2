"""An `ExternalEnv` by itself. `test_old_python.py` has a real Python 3.8 and `gym`."""

import copy
import os
import random
import select
import signal
import subprocess
import sys
import venv

import gymnasium
import numpy as np
import psutil
import pytest
from external_support import EXIT, FAR, GIL, KEY, LEAVE, ODD, SEGFAULT, SLEEP, SPACES, behind_a_command, call, plain
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from marks import posix_only
from support import assert_same, ctrl_c_soon, kill, report, wait_until, wait_until_gone

import envherd
from envherd._external import connection
from envherd._external.env import _has_info

WAYS = {"directly": sys.executable, "behind a command": behind_a_command()}
each_way = pytest.mark.parametrize("python", WAYS.values(), ids=WAYS)
BARE = """
import os, sys
class Env:
    def reset(self): return 0
    def step(self, action): return 1, 0.5, False, {"path": sys.path, "prefix": sys.prefix, "variables": {**os.environ}}
"""


@pytest.fixture(scope="module", params=WAYS)
def env(request):
    with plain(WAYS[request.param]) as env:
        yield env


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A second venv, with no package at all."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=os.name != "nt")
    return folder


def test_a_gymnasium_env_gives_what_it_gives_here():
    direct = gymnasium.make("Pendulum-v1", max_episode_steps=9, g=3.0)
    with envherd.ExternalEnv("Pendulum-v1", python=sys.prefix, kwargs={"max_episode_steps": 9, "g": 3.0}) as env:
        assert (env.observation_space, env.action_space) == (direct.observation_space, direct.action_space)
        assert (env.spec.id, env.spec.max_episode_steps, env.metadata) == ("Pendulum-v1", 9, direct.metadata)
        for arguments in ({"seed": 3}, {}, {"options": {"x_init": 0.1}}):
            assert_same(env.reset(**arguments), direct.reset(**arguments))
            for _ in range(9):
                action = direct.action_space.sample()
                assert_same(env.step(action), direct.step(action))
        with pytest.warns(UserWarning, match="symmetric"):
            check_env(env, skip_render_check=True, skip_close_check=True)
        assert call(env, "get_wrapper_attr", "g") == 3.0
        assert env.set_wrapper_attr("_max_episode_steps", 1)
        env.reset()
        assert env.step(action)[3] is True


def test_a_seed_reaches_the_global_generators_and_four_values_become_five(env):
    random.seed(5)
    np.random.seed(5)
    expected = [np.full(4096, np.random.random() + random.random(), np.float32) for _ in range(8)]
    assert_same(env.reset(seed=5), (expected[0], {}))
    steps = [env.step(np.int64(1)) for _ in range(7)]
    assert_same([step[0] for step in steps], expected[1:])
    assert [step[1:4] for step in steps[-2:]] == [(1.0, False, False), (1.0, False, True)]
    with pytest.raises(TypeError, match="takes no options"):
        env.reset(options={"level": 1})


def test_an_old_observation_that_looks_like_a_pair_is_told_by_its_space():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Dict()])
    assert not _has_info((1, {}), space)
    assert _has_info(((1, {}), {}), space)


def test_arrays_of_growing_sizes_go_both_ways(env):
    sent = [
        np.random.default_rng(size).random(size) for size in (1, 3000, 3000, 50_000, 50_000, 700_000, 700_000, 9000)
    ]
    assert_same([call(env, "echo", array) for array in sent], sent)
    shares = env._connection._encoder.memory is not None
    assert shares == (env._connection._interpreter.is_local or os.name == "nt")


def test_attributes_are_the_far_envs(env):
    wrapped = gymnasium.Wrapper(env)
    assert wrapped.has_wrapper_attr("scale") and not wrapped.has_wrapper_attr("nothing")
    wrapped.set_wrapper_attr("length", 8)
    assert wrapped.get_wrapper_attr("length") == 8
    env.length = 7
    assert call(env, "run", "result = self.length") == 7
    assert not env.set_wrapper_attr("nothing", 1, force=False)
    with pytest.raises(AttributeError, match="has no attribute 'nothing'"):
        env.get_wrapper_attr("nothing")


def test_what_cannot_cross_is_named_and_the_env_goes_on(env):
    with pytest.raises(TypeError, match=r"argument 0 of echo\['a'\]\[1\] is of type range"):
        call(env, "echo", {"a": [0, range(2)]})
    with pytest.raises(TypeError, match=r"the result of run\[0\] is of type sims.Odd"):
        call(env, "run", "result = [Odd()]")
    with pytest.raises(TypeError, match="the attribute settings is of type"):
        env.get_wrapper_attr("settings")
    env.reset()
    with pytest.raises(TypeError, match="the action is of type object"):
        env.step(object())
    call(env, "run", "self.info = {'odd': Odd(), 'level': Level.HARD}; self.observe = Lazy")
    observation, *_, info = env.step(signal.SIGINT)
    call(env, "run", "self.info = {}; del self.observe")
    assert_same((observation, info), (np.ones(4096, "f4"), {"odd": "<not sent: it is of type sims.Odd>", "level": 2}))


def test_output_goes_to_its_stream_and_not_into_the_replies(env, capsys):
    call(env, "run", r"os.write(1, b'\xff\0' * 50_000 + b'out'); os.write(2, b'err'); assert not sys.stdin.read()")
    seen = ["", ""]

    def has_arrived():
        seen[:] = map(str.__add__, seen, capsys.readouterr())
        return seen[0].endswith("out") and seen[1].endswith("err")

    wait_until(has_arrived)
    assert seen[0].count("\0") == 50_000
    assert call(env, "echo", 1) == 1


@pytest.mark.parametrize(
    ("action", "kind", "text"),
    [(KEY, KeyError, "'joint'"), (ODD, envherd.RemoteError, "sims.Odd: no grip"), (LEAVE, envherd.RemoteError, "Exit")],
)
def test_an_exception_has_its_type_text_and_traceback(env, action, kind, text):
    with pytest.raises(kind, match=text) as caught:
        env.step(action)
    assert "during step" in report(caught.value)
    assert "in fail\n" in str(caught.value.__cause__) and "service.py" not in str(caught.value.__cause__)
    assert call(env, "echo", 1) == 1


def test_ctrl_c_shows_the_far_stack_and_the_late_reply_is_not_taken_for_the_next(env):
    with pytest.raises(KeyboardInterrupt) as caught, ctrl_c_soon():
        call(env, "nap", 1, np.zeros(50_000))
    assert "nap" in [entry.name for entry in caught.traceback]
    assert_same(call(env, "echo", np.ones(50_000)), np.ones(50_000))


@posix_only
def test_asking_for_the_stack_does_not_wake_native_code(env):
    assert call(env, "nap_in_c") == 0


@posix_only
def test_a_fork_can_neither_use_it_nor_end_it(env):
    if (pid := os.fork()) == 0:
        try:
            env.reset()
        except RuntimeError as error:
            env.close()
            os._exit(0 if "inside the env factory" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert call(env, "echo", 1) == 1
    with pytest.raises(TypeError, match="inside the env factory"):
        copy.deepcopy(env)


@posix_only
@each_way
def test_a_crash_has_the_signal_the_stack_and_the_last_output(python):
    with plain(python) as env:
        simulator = call(env, "start_simulator", sys.platform == "linux")
        call(env, "nap", 0.2)  # whose stack must not pass for the crash's
        for _ in range(2):
            with pytest.raises(envherd.WorkerCrashed, match="was killed by SIGSEGV during step") as caught:
                env.step(SEGFAULT)
        lines = str(caught.value).splitlines()
        assert lines[1] == "  It was in:" and lines[2].endswith("in fail") and lines[3].endswith("in step")
        assert lines[-2:] == ["    contact buffer overflow", "  A segfault comes from native code that the env calls."]
        wait_until_gone([simulator])


def test_an_exit_has_its_code_also_where_pipes_cannot_be_polled(monkeypatch):
    monkeypatch.delattr(select, "poll", raising=False)
    with plain() as env, pytest.raises(envherd.WorkerCrashed, match="exited with code 7 during step"):
        assert call(env, "nap", 0.2, 1) == 1
        env.step(EXIT)


@posix_only
def test_a_killed_monitor_takes_a_busy_server_and_its_simulator_along():
    with plain() as env:
        server, monitor = call(env, "pids")
        simulator = call(env, "start_simulator", False)
        kill(monitor)
        wait_until_gone([server, simulator])
        with pytest.raises(envherd.WorkerCrashed, match="was killed by SIGKILL"):
            env.reset()


@posix_only
def test_a_stray_write_to_the_replies_is_refused():
    with plain() as env, pytest.raises(envherd.WorkerError, match="sent a reply that is none of envherd's"):
        call(env, "run", "os.write(sys._getframe(3).f_locals['self']._ends['replies'], b'hello' * 9); self.nap(60)")


@each_way
def test_it_ends_with_its_owner_even_while_it_holds_the_gil(python, script):
    program = f"""
        import sys
        sys.path.insert(0, {str(FAR.parents[1])!r})
        from external_support import plain
        plain({python!r}).step({GIL})
    """
    with subprocess.Popen([sys.executable, script(program)], stdout=subprocess.PIPE, text=True) as owner:
        next(line for line in owner.stdout if "overflow" in line)
        others = [each.pid for each in psutil.Process(owner.pid).children(recursive=True)]
        psutil.Process(owner.pid).kill()
    assert len(others) >= 2
    wait_until_gone(others)


def test_close_reaches_the_env_and_leaves_nothing(tmp_path):
    me = psutil.Process()
    count = getattr(me, "num_fds", lambda: 0)
    before = count()
    env = plain()
    pids = call(env, "pids")
    env.set_wrapper_attr("farewell", str(tmp_path / "closed"))
    env.close()
    env.close()
    assert (tmp_path / "closed").exists() and not any(map(psutil.pid_exists, pids))
    assert count() <= before
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        env.reset()


def test_a_close_that_hangs_is_cut_and_says_where(monkeypatch):
    monkeypatch.setattr(connection, "_CLOSE_WAIT", 1)
    env = plain()
    call(env, "run", f"self.close = lambda: self.step({SLEEP})")
    with pytest.raises(envherd.WorkerTimeout, match=r"(?s)during close.*in fail"):
        env.close()


def test_the_far_side_has_its_own_packages_and_variables(bare, script, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    script("raise SystemExit('this hides a module of the standard library')", "queue.py")
    monkeypatch.chdir(tmp_path)
    entry_point = f"{script(BARE, 'task/bare.py')}:Env"
    with envherd.ExternalEnv(entry_point=entry_point, python=bare, env_vars={"LEVEL": "a b"}, **SPACES) as env:
        info = env.step(0)[-1]
    assert info["prefix"] == info["variables"]["VIRTUAL_ENV"] == str(bare)
    assert info["variables"]["LEVEL"] == "a b"
    assert not [entry for entry in info["path"] if entry.startswith(sys.prefix) and "site-packages" in entry]


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"id": "procgen:procgen-coinrun-v0"}, ModuleNotFoundError, r"'procgen' in .*bare.*looked for in: .*packages"),
        ({"id": "CartPole-v1"}, ModuleNotFoundError, "Neither gymnasium nor gym"),
        ({"id": "CartPol-v1", "python": sys.executable}, LookupError, "Did you mean CartPole-v1"),
        ({"entry_point": "none.py:make"}, FileNotFoundError, "there is no file .*none.py"),
        ({"entry_point": "json:laods"}, AttributeError, "Did you mean loads"),
        ({"entry_point": "builtins:dict"}, TypeError, "must return an env"),
        ({"entry_point": "bare:Env"}, TypeError, "has no observation_space. Pass"),
        ({"entry_point": "bare:Env", "cwd": "nowhere"}, FileNotFoundError, "cwd='nowhere' cannot be entered"),
        ({"entry_point": "bare"}, ValueError, "module:name"),
        ({}, TypeError, "either an id"),
        ({"id": "A-v0", "kwargs": {"f": print}}, TypeError, r"kwargs\['f'\] is of type"),
        ({"id": "A-v0", "env_vars": {"N": 1}}, TypeError, "env_vars must be"),
        ({"id": "A-v0", "python": "."}, FileNotFoundError, "a folder with no Python"),
        ({"id": "A-v0", "python": "python2.1"}, FileNotFoundError, "not on the PATH"),
        ({"id": "A-v0", "python": "uv run python"}, FileNotFoundError, "make it a list"),
        ({"id": "A-v0", "python": []}, TypeError, "python must be"),
        (
            {"id": "A-v0", "python": [sys.executable, "-c", "exit('no such image')"]},
            envherd.WorkerCrashed,
            "(?s)did not start: its command exited with code 1.*no such image",
        ),
    ],
)
def test_a_start_that_fails_says_why(arguments, kind, text, bare, script, tmp_path, monkeypatch):
    script(BARE, "bare.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind, match=text):
        envherd.ExternalEnv(**{"python": bare, **arguments})
