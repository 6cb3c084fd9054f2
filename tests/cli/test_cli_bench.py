"""`envherd bench`, and the measuring under it."""

import json
import subprocess
import sys
import time
from contextlib import closing

import faulty_envs
import gymnasium as gym
import pytest
from cli_support import FAULTY, envherd, envherd_json, unwrapped

from envherd._cli import rates
from envherd._cli.bench import command
from envherd._cli.bench.contenders import APART, ASYNC, LIMIT, PACKED, SYNC, Contest, Costs, Row
from envherd._cli.target import Target
from envherd._runtime.system import machine

QUICK = "--rounds", 2, "--seconds", 0.01


@pytest.mark.slow
def test_json_holds_every_round_of_every_contender_and_nothing_that_the_env_prints():
    count = machine.usable_cores() + 1
    result = envherd_json("bench", f"{FAULTY}:Noisy", "-n", count, *QUICK, "--verbose")
    [table] = result["results"]
    processes = {row["name"]: row["processes"] for row in table["rows"]}
    assert processes == {PACKED: count - 1, APART: count, SYNC: 1, ASYNC: count, LIMIT: count - 1}
    for row in table["rows"]:
        assert row["failure"] is None and len(row["samples"]) == 2
        assert 0 < min(row["samples"]) <= row["rate"] <= max(row["samples"])
    assert f"envherd.make_vec(Noisy, num_envs={count}" in result["code"]


@pytest.mark.slow
def test_a_peer_that_fails_is_a_row_also_on_an_ascii_console():
    done = envherd("bench", f"{FAULTY}:Unforkable", "-n", 2, *QUICK, variables={"PYTHONIOENCODING": "ascii"})
    text = unwrapped(done.stdout)
    assert "SyncVectorEnv failed It raised RuntimeError during stepping: not [red]here[/red]" in text
    assert "AsyncVectorEnv failed It raised" in text
    assert "#" in text and "\\u" not in text and "\x1b" not in text
    assert max(map(len, done.stdout.splitlines()[1:])) <= 80
    assert "round 2 of 2" in done.stderr


def test_a_meter_counts_the_steps_of_every_env(monkeypatch):
    envs = gym.vector.SyncVectorEnv([faulty_envs.Sound] * 3)
    meter = rates.Meter(envs)
    calls = []
    monkeypatch.setattr(envs, "step", calls.append)
    monkeypatch.setattr(rates, "perf_counter", lambda: len(calls) / 1e4)
    assert meter.rate(0.1) == pytest.approx(3e4)
    assert len({tuple(actions) for actions in calls}) > 1


class Slow(faulty_envs.Sound):
    def act(self):
        time.sleep(0.02)


def test_the_limit_is_of_real_steps():
    with closing(rates.MachineLimit(Slow, workers=2)) as limit:
        assert 0 < limit.rate(0.1) < 2 * 50 * 1.3


@pytest.mark.parametrize(
    ("packable", "packed", "apart", "ending"),
    [
        (True, 900, 100, "num_envs=8)"),
        (True, 100, 900, "num_envs=8, num_workers=8)"),
        (False, 900, 100, "num_envs=8, num_workers=2)"),
        (False, 105, 100, "num_envs=8)"),
    ],
)
def test_the_advice_follows_the_figures(packable, packed, apart, ending):
    race = Contest(Target("arm:make", "arm", "make"), Costs(0, 0, 0, packable), 2, 1, 1, 1)
    figures = {PACKED: packed, APART: apart, SYNC: 50, ASYNC: 10, LIMIT: 1000}
    words, code = command._advice(race, 8, [Row(name, 1, [rate]) for name, rate in figures.items()])
    assert code.endswith(ending)
    assert ("envherd check" in words) == ending.endswith("2)")


@pytest.mark.parametrize("option", [("-n", 0), ("--seconds", "nan")])
def test_a_bad_number_is_refused(option):
    assert option[0] in envherd("bench", "CartPole-v1", *option, code=2).stderr


@pytest.mark.slow
def test_with_a_policy_it_also_tries_no_workers():
    pytest.importorskip("torch")
    command = [
        sys.executable,
        "-m",
        "envherd",
        "bench",
        "Pendulum-v1",
        "--policy",
        "-n",
        "2",
        "--rounds",
        "1",
        "--json",
    ]
    result = json.loads(subprocess.check_output([*command, "--seconds", "0.02"]))
    rows = result["results"][0]["rows"]
    assert result["policy"] and all(row["rate"] > 0 for row in rows) and "envherd, num_workers=0" in str(rows)
