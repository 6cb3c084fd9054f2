import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("torch")
pytest.importorskip("matplotlib")

EXAMPLE = Path(__file__).parents[2] / "examples" / "pensieve.py"


@pytest.fixture(scope="module")
def pensieve():
    spec = importlib.util.spec_from_file_location("pensieve", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(path, *arguments):
    return subprocess.run([sys.executable, path, *map(str, arguments)], capture_output=True, text=True, timeout=110)


def test_it_consumes_exactly_the_epochs_asked_for(tmp_path):
    done = run_example(EXAMPLE, "--epochs", 7, "--plot", tmp_path / "plot.png")
    assert done.returncode == 0, done.stderr
    assert "consumed 7 epochs, 28 rollouts" in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_actor_s_failure_ends_it_with_the_cause(script, tmp_path):
    source = EXAMPLE.read_text().replace("        actor.send(", "        1 / (actor.index - 2)\n        actor.send(")
    done = run_example(script(source), "--epochs", 3, "--plot", tmp_path / "plot.png")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr
    assert "actor 2" in done.stderr
    assert "consumed" not in done.stdout


def test_it_learns_to_fill_a_fast_link(pensieve):
    fast = [([1.0], [10.0])]
    curve = pensieve.train(fast, fast, epochs=80, num_actors=2, seed=0)
    assert curve[0][1] < 2
    assert curve[-1][1] > 4  # the top bitrate is 4.3


def test_the_simulator_agrees_with_arithmetic(pensieve):
    steady = [1.0, 0.0, 2.5], [2.0, 9.0, 2.0]
    states, levels, rewards = pensieve.play(lambda state: 5, steady)
    delays = pensieve.SIZES[1:, 5] / (2 * 0.95) + 0.08  # each longer than the one chunk that is buffered
    expected = 4.3 - 4.3 * (delays - 4)
    expected[0] -= 4.3 - 0.75
    np.testing.assert_allclose(rewards, expected)
    assert (np.shape(states), levels) == ((47, 6, 8), [5] * 47)

    states, _, rewards = pensieve.play(lambda state: 0, ([1.0, 1.0], [0.0, 100.0]))
    assert max(state[1, -1] for state in states) == pytest.approx(6)  # a full buffer, in tens of seconds
    assert rewards[1:] == [0.3] * 46


@pytest.mark.parametrize(
    "data",
    [
        b"0\t1\n5\t2.5\n7 0",
        b"\xef\xbb\xbf0,1\r\n5, 2.5\r\n,\r\n7,0\r\n",
        b'Bus ride\n"seconds";"Mbit/s"\n0;1\n# a tunnel\n5;2.5\n\n7;0\n',
        "0 1\n5 2.5\n7 0\n".encode("utf-16"),
        b"0,1\n0.0,1.0\n5.0,2.5\n7.0,0.0\n",
        b",0,1\n0,0.0,1.0\n1,5.0,2.5\n2,7.0,0.0\n",
        b"Bus route 31\n2011 measurements\n0;1\n5;2,5\n7;0\n",
    ],
)
def test_traces_as_people_save_them(pensieve, tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    for name in (".DS_Store", "Thumbs.db", "README.md"):
        (tmp_path / name).write_bytes(b"\0\1")
    assert pensieve.read_traces(tmp_path) == [([5, 2], [2.5, 0])]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 1\n5 fast\n", "line 2: expected seconds and Mbit/s"),
        ("0 1\n5 2 3\n", "line 2: expected"),
        ("0;1\n5;2,500\n", "line 2: expected"),
        ("n/a 1\n5 2\n6 2\n", "line 1: expected"),
        ("about 0.0 1.5\n5 2\n6 2\n", "line 1: expected"),
        ("time,rate,place\n0,1,bus\n5,2,bus\n", "line 2: expected"),
        ("0 1\n#N/A 2\n6 2\n", "line 2: expected"),
        ("0 1\n5 nan\n", "line 2: numbers must be finite"),
        ("5 1\n4 1\n", "line 2: time must not go back"),
        ("0 1\n5 0\n", "carries no data"),
        ("", "carries no data"),
    ],
)
def test_a_bad_trace_is_refused_by_line(pensieve, tmp_path, text, words):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match=words):
        pensieve.read_traces(tmp_path)
