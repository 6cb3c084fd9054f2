"""The ENV argument: its forms, and what is said when it leads nowhere."""

import sys

import pytest
from cli_support import FAULTY, envherd, unwrapped

from envherd._cli import target
from envherd._cli.sandbox import isolated
from envherd._cli.target import Target, TargetError


def make(text):
    resolved = Target.parse(text).resolved()
    return type(resolved().unwrapped).__name__, resolved.code(4, None)


def complaints(texts):
    said = []
    for text in texts:
        with pytest.raises(TargetError) as caught:
            make(text)
        said.append(str(caught.value))
    return said


@pytest.mark.parametrize(
    "text", ["CartPole-v1", "CartPole", "faulty_envs:Sound", "faulty_envs:Sound-v0", f"{FAULTY}:Sound"]
)
def test_each_form_makes_its_env_and_its_code_runs(text):
    name, code = isolated(60, make, text)
    assert name == ("CartPoleEnv" if "Cart" in text else "Sound")
    assert isolated(60, run_code, code) == 4


def run_code(code):
    names = {}
    exec(code, names)
    with names["envs"] as envs:
        return envs.num_envs


def test_a_file_may_import_its_neighbour_and_bear_any_name(script):
    script("from gymnasium.envs.classic_control import PendulumEnv", "my envs/neighbour.py")
    for name in ("random.py", "arm-2.py"):
        path = script("from neighbour import *\nif __name__ == '__main__': 1 / 0", f"my envs/{name}")
        assert isolated(60, make, f"{path}:PendulumEnv")[0] == "PendulumEnv"


def test_each_mistake_says_what_to_do():
    expected = {
        "CartPol-v1": "Did you mean CartPole-v1?",
        "cartpole-v1": "Did you mean CartPole-v1",
        "Pendulum-v7": "Did you mean Pendulum-v1",
        "Zzzzqqq-v0": "write module:Zzzzqqq-v0",
        "": "ENV is a Gymnasium id",
        "no/such.py:make": "there is no file no/such.py. Give its path",
        f"{FAULTY.with_name('faulty_env.py')}:Sound": f"Did you mean {FAULTY}?",
        str(FAULTY): "faulty_envs.py:make_env",
        "no_such.module:make": "there is no module no_such. Install its package",
        "faulty_envs:Suond": "Did you mean Sound?",
        "faulty_envs:zzz": "It defines Sound, ",
        "faulty_envs:instance": "Name a function or class",
        "faulty_envs:needs_arguments": "return needs_arguments(...)",
        "faulty_envs:needs_a_package": "pip install no-such-simulator",
        "faulty_envs:needs_an_extra": 'pip install "gymnasium[box2d]"',
    }
    for said, words in zip(isolated(100, complaints, list(expected)), expected.values(), strict=True):
        assert words in said


def test_an_id_whose_package_is_missing_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "highway_env", None)
    with pytest.raises(TargetError, match="pip install highway-env"):
        target.Target.parse("highway-v0").resolved()


@pytest.mark.parametrize(
    ("command", "env", "words"),
    [
        ("bench", "CartPol-v1", "Did you mean CartPole-v1?"),
        ("check", "[red]x.py:make", "there is no file [red]x.py"),
        ("check", f"{FAULTY}:needs_an_extra", "gymnasium[box2d]"),
        ("bench", f"{FAULTY}:Crashes", "`envherd check` on it says more"),
    ],
)
def test_the_commands_end_with_the_message_alone(command, env, words):
    done = envherd(command, env, "--json", code=2)
    assert words in unwrapped(done.stderr)
    assert done.stdout == ""
