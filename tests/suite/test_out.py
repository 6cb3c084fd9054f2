"""The `out` folder, videos, and what a terminal is shown."""

import functools
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import support
from marks import posix_only
from suite_envs import Troubled, Walk, act, explode, outcomes, plain_loop, walks

from envherd import evaluate_policy
from envherd._suite.outcome import EpisodeOutcome

pytestmark = pytest.mark.by_value

HERE = Path(__file__).parent
# The program of the tests that need one. Its arguments are `out`, and the seconds that a step takes.
PROGRAM = f"""
import sys
sys.path[:0] = [{str(HERE)!r}, {str(HERE.parent)!r}]
import envherd
from suite_envs import act, walks
envherd.evaluate_policy(act, walks(pause=float(sys.argv[2])), episodes=6, num_envs=2, out=sys.argv[1], policy_id="a")
"""


def never(observations, episodes):
    raise AssertionError("nothing was left to play")


def lines_of(out):
    return [json.loads(line) for line in (out / "episodes.jsonl").read_bytes().splitlines()]


def files_of(out):
    return {path: path.read_bytes() for path in out.iterdir() if path.name != ".lock"}


@pytest.fixture
def stored(tmp_path):
    """A folder that the first release with `evaluate_policy` wrote, for `walks()` and two episodes."""
    return Path(shutil.copytree(HERE / "stored" / "format-1", tmp_path / "out"))


def test_a_folder_of_format_1_opens_whole(stored):
    report = evaluate_policy(never, walks(), episodes=2, out=stored, policy_id="a")
    assert report.as_dict() == evaluate_policy(act, walks(), episodes=2).as_dict()


def test_a_folder_is_continued_only_under_the_first_policy_id_that_it_was_given(stored):
    evaluate_policy(never, walks(), episodes=2, out=stored, policy_id="early")
    before = files_of(stored)
    for other in (None, "late"):
        with pytest.raises(ValueError, match=f"of policy_id='early', but this call has policy_id={other!r}"):
            evaluate_policy(never, walks(), episodes=3, out=stored, policy_id=other)
    assert files_of(stored) == before


def test_tasks_and_episodes_may_be_added_and_the_log_counts_them(stored, caplog):
    tasks = {"new": Walk, **walks()}
    with caplog.at_level("INFO", "envherd"):
        report = evaluate_policy(act, tasks, episodes=3, out=stored, policy_id="a", num_envs=1)
    assert outcomes(report) == plain_loop(tasks, range(3))
    assert "6 episodes were loaded, 6 were played and 0 failed" in caplog.text
    assert evaluate_policy(never, tasks, episodes=3, out=stored, policy_id="a").as_dict() == report.as_dict()


def test_a_folder_is_held_until_its_evaluation_ends_even_by_an_error(tmp_path):
    def second(observations, episodes):
        evaluate_policy(never, Walk, episodes=1, out=tmp_path, policy_id="a")

    with pytest.raises(RuntimeError, match="in use by another evaluation") as kept:  # its frames stay alive
        evaluate_policy(second, Walk, episodes=1, out=tmp_path, policy_id="a")
    assert kept.traceback and evaluate_policy(act, Walk, episodes=1, out=tmp_path).success_rate == 1


def test_a_killed_program_plays_only_what_is_missing(script, tmp_path):
    out = tmp_path / "out"
    file = out / "episodes.jsonl"
    with subprocess.Popen([sys.executable, script(PROGRAM), out, "0.02"]) as program:
        support.wait_until(lambda: file.exists() and file.read_bytes().count(b"\n") >= 3)
        with pytest.raises(RuntimeError, match="in use by another evaluation"):
            evaluate_policy(never, walks(), episodes=6, out=out, policy_id="a")
        program.kill()
    kept = len(lines_of(out))
    with file.open("ab") as torn:
        torn.write(b'{"format": 1, "task": "wal')
    report = evaluate_policy(act, walks(log=tmp_path / "log"), episodes=6, out=out, policy_id="a")
    assert outcomes(report) == plain_loop(walks(), range(6))
    assert 0 < (tmp_path / "log").read_text().count("reset") == 18 - kept
    assert len(lines_of(out)) == 18


def test_a_file_may_be_cut_at_any_byte(stored):
    from envherd._suite.folder import Folder
    from envherd._suite.plan import SuiteSpec

    plan = SuiteSpec.parse(walks(), 2, 0, None, None, "is_success", 0)
    whole = b"".join((stored / "episodes.jsonl").read_bytes().splitlines(keepends=True)[:2])
    for size in [*range(0, len(whole), 17), len(whole) - 1]:
        (stored / "episodes.jsonl").write_bytes(whole[:size])
        with Folder(stored, plan, "a") as folder:
            folder.add(EpisodeOutcome("walk3", 1, 0.0))
        assert len(lines_of(stored)) == whole[: size + 1].count(b"\n") + 1


def test_a_failed_episode_is_stored_and_tried_again_by_the_next_call(tmp_path):
    evaluate_policy(
        act, {"a": functools.partial(Troubled, explode, 1)}, episodes=3, out=tmp_path, policy_id="a", max_restarts=1
    )
    assert [line["seed"] for line in lines_of(tmp_path) if line["error"]] == [1]
    report = evaluate_policy(act, {"a": Walk}, episodes=3, out=tmp_path, policy_id="a")
    assert outcomes(report) == plain_loop({"a": Walk}, range(3))
    assert [line["error"] for line in lines_of(tmp_path)] == [None] * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tasks": {"walk1": Walk, "walk2": Walk, "push": Walk}}, "has the task 'walk3', which this call lacks"),
        ({"seed": 1}, "its seeds are 0-1, not 1-2"),
        ({"episodes": 1}, "its seeds are 0-1, not 0"),
        ({"policy_id": None}, "nothing shows that they are this policy's.* policy_id="),
        ({"max_steps": 5}, "its max_steps is None, not 5"),
        ({"chunk": 2}, "its chunk is None, not 2"),
        ({"success": bool}, "its success is 'is_success', not a function"),
    ],
    ids=str,
)
def test_a_folder_of_another_evaluation_is_refused_and_left_alone(stored, arguments, words):
    before = files_of(stored)
    with pytest.raises(ValueError, match=words):
        evaluate_policy(never, **{"tasks": walks(), "episodes": 2, "out": stored, "policy_id": "a", **arguments})
    assert files_of(stored) == before


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("episodes.jsonl", lambda text: text.replace(b'"format": 1', b'"format": 3'), "line 1 .* format 3.*Upgrade"),
        ("episodes.jsonl", lambda text: text.replace(b"\n", b"\nnotes\n", 1), "line 2 .* is not an episode"),
        ("episodes.jsonl", lambda text: text.replace(b'"seed": 1', b'"seed": "1"'), "its 'seed' is '1'"),
        ("episodes.jsonl", lambda text: text.replace(b"walk2", b"other"), "task 'other', which is no part"),
        ("episodes.jsonl", lambda text: text.replace(b"\n", b"\r"), "line 1 .* one JSON object on each line"),
        ("episodes.jsonl", lambda text: text.decode().encode("utf-16"), "must be UTF-8"),
        ("episodes.jsonl", lambda text: text.replace(b'"error"', b'"return": NaN, "error"'), "neither a number"),
        ("suite.json", lambda text: text[:20], "suite.json.* cannot be read"),
        ("suite.json", lambda text: text.replace(b'"format": 1', b'"format": 3'), "format 3.*Upgrade"),
    ],
)
def test_a_damaged_folder_is_named_and_left_alone(stored, name, change, words):
    damaged = change((stored / name).read_bytes())
    (stored / name).write_bytes(damaged)
    with pytest.raises(ValueError, match=words):
        evaluate_policy(never, walks(), episodes=2, out=stored, policy_id="a")
    assert (stored / name).read_bytes() == damaged


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"tasks": ["push", "stack"]}', "suite.json.* not written by evaluate_policy"),
        ('{"format": 1, "tasks": {}}', "suite.json.* not written by evaluate_policy"),
        ("push, stack", "suite.json.* not written by evaluate_policy"),
        ('{"format": 3}', "format 3.*Upgrade"),
    ],
)
def test_files_of_the_same_names_are_not_overwritten(text, words, tmp_path):
    files = {tmp_path / "suite.json": text, tmp_path / "episodes.jsonl": '{"episode_index": 0}'}
    for path, content in files.items():
        path.write_text(content)
    with pytest.raises(ValueError, match=words):
        evaluate_policy(act, Walk, episodes=1, out=tmp_path, policy_id="a")
    assert {path: data.decode() for path, data in files_of(tmp_path).items()} == files


def test_a_folder_without_episodes_is_free_for_another_evaluation(stored):
    (stored / "episodes.jsonl").unlink()
    report = evaluate_policy(act, Walk, episodes=1, out=stored, policy_id="a")
    assert evaluate_policy(never, Walk, episodes=1, out=stored, policy_id="a").as_dict() == report.as_dict()


def test_a_folder_that_an_editor_saved_reads_the_same(stored):
    clean = evaluate_policy(never, walks(), episodes=2, out=stored, policy_id="a").as_dict()
    for path in files_of(stored):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b": 1,", b": 1.0,"))
    assert evaluate_policy(never, walks(), episodes=2, out=stored, policy_id="a").as_dict() == clean


def test_infos_survive_strict_json():
    array = np.array([[np.inf, 0.1]], np.float32)
    info = {"array": array, "low": -np.inf, 3: {"$float": "x"}, "pair": (np.int8(1), np.True_), "thing": object()}
    line = EpisodeOutcome("a", 0, np.inf, info=info).as_line()
    json.loads(line, parse_constant=pytest.fail)
    back = EpisodeOutcome.from_line(line.encode())
    assert back.total == np.inf
    support.assert_same(back.info, {**info, "pair": [1, True], "thing": "<object object>"})


class Unprintable:
    def __repr__(self):
        raise RuntimeError("the simulator is closed")


def family():
    parent = {"children": []}
    parent["children"].append({"parent": parent})
    return parent


@pytest.mark.parametrize(
    ("make", "stored_as"),
    [
        (family, {"children": [{"parent": "..."}]}),
        (lambda: [[1]] * 2, [[1], [1]]),
        (lambda: np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (lambda: np.ones(2, np.longdouble), np.ones(2)),
        (Unprintable, "<Unprintable>"),
        (threading.Lock, "<unlocked _thread.lock object>"),
    ],
    ids=["cycle", "twice", "masked", "longdouble", "unprintable", "unpicklable"],
)
def test_an_odd_value_in_an_info_costs_no_episode(make, stored_as, tmp_path):
    class Odd(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"odd": make()}

    for policy in (act, never):
        report = evaluate_policy(policy, Odd, episodes=1, success=None, out=tmp_path, policy_id="a")
        support.assert_same(report.tasks["Odd"].infos[0]["odd"], stored_as)


def test_videos_are_filmed_and_names_stay_text(tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    pytest.importorskip("imageio_ffmpeg")
    names = ["../../up", "[bold]UP[/]\x1b[2J\n", "up"]
    tasks = dict.fromkeys(names, functools.partial(Walk, render_mode="rgb_array"))
    out = tmp_path / "a" / "b"
    report = evaluate_policy(act, tasks, episodes=2, seed=4, videos=1, out=out, policy_id="a", num_envs=2)
    videos = [task.videos[4] for task in report.tasks.values()]
    assert sorted(tmp_path.rglob("*.mp4")) == sorted(videos) == sorted((out / "videos").iterdir())
    with imageio.get_reader(videos[0]) as reader:
        frames = list(reader.iter_data())
    assert frames[0].shape == (34, 48, 3)
    assert [frame.mean() for frame in frames] == pytest.approx(8 * np.arange(report.tasks["up"].lengths[0] + 1), abs=3)
    assert str(report).splitlines()[2].startswith(repr(names[1]))
    again = evaluate_policy(never, tasks, episodes=2, seed=4, videos=1, out=out, policy_id="a")
    assert [task.videos for task in again.tasks.values()] == [{4: video} for video in videos]


def test_a_video_that_was_deleted_is_not_in_the_report(tmp_path, caplog):
    pytest.importorskip("imageio_ffmpeg")
    task = {"a": functools.partial(Walk, render_mode="rgb_array")}
    videos = evaluate_policy(act, task, episodes=2, videos=2, out=tmp_path, policy_id="a").tasks["a"].videos
    videos.pop(0).unlink()
    assert evaluate_policy(never, task, episodes=2, videos=2, out=tmp_path, policy_id="a").tasks["a"].videos == videos
    assert "1 episodes in out= have no video" in caplog.text


def test_without_a_terminal_nothing_is_printed(run, tmp_path):
    done = run(PROGRAM, tmp_path / "out", 0)
    assert done.stdout + done.stderr == ""


@posix_only
def test_a_terminal_gets_episodes_and_the_success_rate(script, tmp_path, monkeypatch):
    pexpect = pytest.importorskip("pexpect")
    monkeypatch.setenv("TERM", "xterm")
    with pexpect.spawn(sys.executable, [str(script(PROGRAM)), str(tmp_path / "out"), "0"], timeout=60) as program:
        program.expect(r"18/18.* episodes, 33\.3% success")
        program.expect(pexpect.EOF)
