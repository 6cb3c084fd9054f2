"""`envherd check`: each faulty env gets its finding and no other, and sound envs get none."""

import dataclasses

import pytest
from cli_support import FAULTY, by_topic, complaints, envherd, envherd_json, unwrapped

from envherd._cli.check import contract, examination, running
from envherd._cli.check.examination import Examination
from envherd._cli.target import Target
from envherd._runtime.system import machine


@pytest.fixture(autouse=True)
def records_go_to_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def examine(name, steps=120, timeout=60):
    result = Examination(Target.parse(f"{FAULTY}:{name}"), steps, 1000, timeout)
    result.run(lambda *_: None)
    return result, [dataclasses.asdict(finding) for finding in result.findings]


def probe(name, *methods):
    """The findings of some probes only, since each costs the start of a worker."""
    result = Examination(Target.parse(f"{FAULTY}:{name}"), 120, 1000, 60)
    for method in methods:
        getattr(result, method)()
    return [dataclasses.asdict(finding) for finding in result.findings]


@pytest.mark.parametrize(
    ("name", "methods", "expected", "words"),
    [
        ("OutOfBounds", ["_play"], {"space": "fault"}, "At step 13, obs[1] is 2.5, outside [-1, 1]"),
        ("WrongKeyType", ["_play"], {"space": "fault"}, "obs['arm'] is float64, and its space float32"),
        ("NotANumber", ["_play"], {"numbers": "fault"}, "At step 13, obs[0] is NaN"),
        ("GlobalGenerators", ["_play"], {"generators": "warning"}, "of random and np.random"),
        ("GlobalGenerators", ["_seed", "_packing"], {"packing": "warning"}, "not safe to pack: a second env"),
        ("NoOptions", ["_checker"], {"checker": "fault"}, "`options`"),
        ("Unseeded", ["_seed", "_packing"], {"seed": "fault", "packing": "warning"}, "another process, from step 6"),
        ("Remembers", ["_seed"], {"seed": "fault"}, "the second time, from step 6"),
        ("Singleton", ["_seed", "_packing"], {"packing": "warning"}, "in one process it exited with code 9"),
        ("unpicklable", ["_start"], {"start": "fault"}, "unpicklable cannot be pickled: argument 0 is a lock"),
        ("OneOnTheMachine", ["_start"], {"start": "fault"}, "two in separate workers it raised FileExistsError"),
    ],
)
def test_a_fault_gets_its_finding_and_a_fix(name, methods, expected, words, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    findings = probe(name, *methods)
    assert complaints(findings) == expected
    finding = by_topic(findings)[next(iter(expected))]
    assert words in finding["text"] and finding["fix"]


@pytest.mark.parametrize(
    ("name", "topic", "words", "frame"),
    [
        ("RaisesWhenBuilt", "start", "FileNotFoundError during the building of the env: arm.xml", "in __init__"),
        ("returns_nothing", "start", "lack a `return`", ""),
        ("OldApi", "run", "step must return (observation, reward, terminated, truncated, info), got 4", ""),
        ("Exits", "run", "raised SystemExit during step: 3", "in act"),
        ("Crashes", "run", "during step", "in act"),
        ("Hangs", "run", "hung for 5 s during step", "in act"),
    ],
)
def test_an_env_that_cannot_run_is_a_finding(name, topic, words, frame, monkeypatch):
    real = examination.isolated

    def isolated(timeout, function, *arguments):  # only the probe that hangs is short of time
        return real(5 if name == "Hangs" and function.__name__ == "play" else timeout, function, *arguments)

    monkeypatch.setattr(examination, "isolated", isolated)
    monkeypatch.setattr(Examination, "_start", lambda self: None)
    result, findings = examine(name)
    assert complaints(findings) == {topic: "fault"}
    assert words in findings[0]["text"] and frame in findings[0]["evidence"]
    assert findings[-1]["level"] == "skipped" and result.safe_to_pack is None


def test_waiting_and_every_kind_of_growth_are_seen():
    findings = probe("Sluggard", "_play")
    assert complaints(findings) == {"threads": "warning", "processes": "warning", "memory": "warning"}
    verdict = by_topic(findings)["time"]["text"]
    assert "It waits" in verdict or "too busy" in verdict  # the next test has the line between the two


@pytest.mark.parametrize(
    ("share", "computing", "pauses", "words"),
    [
        (1.0, 1.0, 1000, "It waits for 95%"),
        (0.05, 1.0, 1000, "too busy"),
        (0.05, 1.0, 0, "It computes"),
        (1.0, 19.0, 1000, "It computes"),
    ],
)
def test_a_busy_machine_gives_no_wrong_verdict_on_waiting(share, computing, pauses, words, monkeypatch):
    monkeypatch.setattr(running, "_share_of_a_core", lambda: share)
    finding, waits = running._time(1000, 20.0, computing, pauses, [])
    assert words in finding.text
    assert waits == words.startswith("It waits")


def test_rewards_are_inspected_too():
    for reward, words in ((float("inf"), "the reward is infinite"), (None, "no number"), ([1.0, 2.0], "no number")):
        inspector = contract.Inspector(contract.spaces.Discrete(2))
        inspector.look(0, reward)
        assert words in inspector.findings()[1].text


@pytest.mark.slow
def test_packing_that_envherd_would_get_wrong_is_a_fault():
    result = envherd_json("check", f"{FAULTY}:WronglyDeclared", "--steps", 120, "-n", 5, code=1)
    assert complaints(result["findings"]) == {"packing": "fault"}
    assert (result["passed"], result["safe_to_pack"]) == (False, False)
    assert result["code"].endswith("make_vec(WronglyDeclared, num_envs=5, num_workers=5)")


@pytest.mark.slow
def test_a_sound_env_is_told_to_pack_and_the_report_ends_with_the_code():
    done = envherd("check", "faulty_envs:Noisy", "--steps", 120, "-n", 500, cwd=FAULTY.parent)
    assert " safe to pack" in done.stdout and "not safe" not in done.stdout
    assert "0 faults, 0 warnings" in done.stdout
    assert done.stdout.endswith(f"envs = envherd.make_vec(Noisy, num_envs=500, num_workers={machine.usable_cores()})\n")
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "simulator 1.0" not in done.stdout + done.stderr


@pytest.mark.slow
def test_the_users_text_stays_text_on_an_ascii_console():
    done = envherd("check", f"{FAULTY}:Raises", code=1, variables={"PYTHONIOENCODING": "ascii"})
    assert r"no level [bold]nine[/bold] in caf\xe9 \u4e16\u754c" in unwrapped(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "package"),
    [
        ("CartPole-v1", "gymnasium"),
        ("HalfCheetah-v5", "mujoco"),
        ("ALE/Pong-v5", "ale_py"),
        ("MiniGrid-DoorKey-5x5-v0", "minigrid"),
    ],
)
def test_well_known_envs_get_no_fault(env, package):
    pytest.importorskip(package)
    result = envherd_json("check", env, "--steps", 300, "--timeout", 100)
    assert "fault" not in complaints(result["findings"]).values()
    assert (result["safe_to_pack"], result["waits"]) == (True, False)
    assert result["code"].endswith(f'make_vec("{env}", num_envs=16)')


@pytest.mark.slow
def test_a_crash_leaves_a_file_that_replays_it(tmp_path):
    source = """
import faulthandler
from gymnasium.envs.classic_control import CartPoleEnv
class Brittle(CartPoleEnv):
    def step(self, action):
        if abs(self.state[2]) > 0.15:
            faulthandler._sigsegv()
        return super().step(action)
"""
    (tmp_path / "brittle.py").write_text(source)
    envherd("check", "brittle:Brittle", "--steps", "500", code=1, cwd=tmp_path)
    (record,) = tmp_path.glob("*.envherd")
    assert "It came back" in envherd("replay", record.name, code=1, cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "replays"), [("Sound", True), ("CountsEpisodes", False)])
def test_it_says_whether_an_env_replays(name, replays):
    result = envherd_json("check", f"{FAULTY}:{name}", "--minutes", 0.02)
    assert result["replays"] is replays
