import os
import re
import signal
import subprocess
import sys

import pytest
from support import wait_until

pytest.importorskip("mlagents", reason="needs ML-Agents, and so Python 3.10: run `make test-unity`")

pytestmark = pytest.mark.timeout(900)

CONFIG = """
    behaviors:
      Chooser:
        trainer_type: ppo
        hyperparameters: {batch_size: 256, buffer_size: 2048, learning_rate: 0.005, learning_rate_schedule: constant}
        network_settings: {hidden_units: 16, num_layers: 1}
        reward_signals: {extrinsic: {gamma: 0.5}}
        max_steps: 16000
        summary_freq: 2000
    environment_parameters:
      gravity: 0.25
"""
COMMAND = [sys.executable, "-c", "from envherd._cli import main; main()", "unity-learn"]


@pytest.fixture
def learn(stand_in, script, tmp_path):
    """Starts the command. The function that it returns waits for the end, and gives the output."""
    runs = []

    def start(*arguments, code=0):
        config, output = script(CONFIG, "config.yaml"), tmp_path / "output.txt"
        command = [*COMMAND, config, f"--env={stand_in.path}", "--seed=0", "--force", *arguments]
        with output.open("w") as file:
            runs.append(subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=subprocess.STDOUT))

        def finish():
            assert runs[-1].wait() == code, output.read_text()
            return output.read_text()

        return finish

    yield start
    for run in runs:
        run.kill()
        run.wait()


def at_work(stand_in, chosen):
    """Waits for a player that `chosen` accepts to be well into training."""
    return wait_until(lambda: [each for each in stand_in.players() if each["steps"] and chosen(each["seed"])], 400)[0]


def test_the_real_trainer_learns_on_four_players_and_survives_a_killed_worker(learn, stand_in, tmp_path):
    finish = learn("--num-envs=4", "--time-scale=7")
    victim = at_work(stand_in, lambda seed: seed == 2)
    os.kill(victim["worker"], signal.SIGKILL)
    output = finish()
    print(output)
    assert f"worker 2 (env 2, pid {victim['worker']}) was killed by SIGKILL" in output
    assert "fork" not in output.lower()
    rewards = [float(number) for number in re.findall(r"Mean Reward: (-?\d+\.\d+)", output)]
    assert rewards[0] < 0.3 and rewards[-1] > 0.9
    shares = re.findall(r"env \d: ([\d,]+) steps, ([\d.]+)%, restarts: (\d+)", output)[-4:]
    assert [int(restarts) for _, _, restarts in shares] == [0, 0, 1, 0]
    assert all(float(share) > 5 for _, share, _ in shares)
    assert sum(int(steps.replace(",", "")) for steps, _, _ in shares) >= 16000 / 8
    players = stand_in.players()
    assert len(players) == 5 and all(player["steps"] for player in players)
    for player in players:  # the successor too has the engine's settings and the parameter
        mail = [data for _, data in player["mail"]]
        assert bytes.fromhex("02000000 0000e040") in mail and any(b"gravity" in data for data in mail)
    results = tmp_path / "results" / "ppo"
    assert (results / "Chooser.onnx").exists()
    assert b"StandIn/Steps" in next(results.glob("Chooser/events.*")).read_bytes()


@pytest.mark.parametrize(
    ("flags", "kills", "words"),
    [
        (["--max-lifetime-restarts=0"], 1, "--max-lifetime-restarts=0"),
        (["--restarts-rate-limit-period-s=500"], 2, "--restarts-rate-limit-n=1"),
        (["--restarts-rate-limit-n=-1", "--max-lifetime-restarts=2"], 3, "--max-lifetime-restarts=2"),
    ],
)
def test_the_restart_flags_are_honoured(learn, stand_in, tmp_path, flags, kills, words):
    finish, seen = learn(*flags, code=1), []
    for _ in range(kills):
        player = at_work(stand_in, lambda seed: seed not in seen)
        seen.append(player["seed"])
        os.kill(player["pid"], signal.SIGKILL)
    output = finish()
    assert f"envherd unity-learn: the Unity player of env 0 (pid {player['pid']}) was killed by SIGKILL" in output
    assert f"stand-in player {player['pid']} is loading" in output
    assert f"not restarted, because of {words}" in output
    assert len(stand_in.players()) == kills
    assert (tmp_path / "results" / "ppo" / "Chooser.onnx").exists()


def test_a_given_port_and_the_players_arguments_are_passed_on(learn, stand_in):
    output = learn("--base-port=5005", "--no-graphics", "--env-args", "--fail", "start", code=1)()
    assert "libvulkan.so.1" in output and "Traceback" not in output
    (player,) = stand_in.players()
    assert player["port"] == 5005 and "-nographics" in player["arguments"]


def test_help_is_the_trainers_own():
    output = subprocess.run([*COMMAND, "--help"], capture_output=True, text=True, check=True).stdout
    assert "usage: envherd unity-learn" in output and "--max-lifetime-restarts" in output
