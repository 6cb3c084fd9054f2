import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import uuid

import numpy as np
import pytest
from support import assert_same, ctrl_c_soon, is_alive, program_text, report, wait_until, wait_until_gone

import envherd

pytest.importorskip("mlagents_envs", reason="needs ML-Agents, and so Python 3.10: run `make test-unity`")

from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityEnvironmentException, UnityWorkerInUseException
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from envherd.unity import UnityEnvs

CHOOSER, WALKER, LOOKER = (f"{name}?team=0" for name in ("Chooser", "Walker", "Looker"))
CROWD = ["--scene", "crowd"]


def echo(_env=None):
    return [RawBytesChannel(uuid.UUID(int=7))]


def policy(step):
    """Right for agents with an even id, and wrong for the others."""
    actions = {}
    for behavior, (decisions, _) in step.items():
        answer = decisions.obs[0][:, :1] * (1 - decisions.agent_id[:, None] % 2 * 2)
        walks = behavior == WALKER
        actions[behavior] = ActionTuple(continuous=answer.repeat(2, 1)) if walks else ActionTuple(discrete=answer > 0)
    return actions


def advance(envs, steps, count=1):
    for _ in range(count):
        steps = envs.step([policy(step) for step in steps])
    return steps


def plain(step):
    fields = ("obs", "reward", "agent_id", "action_mask", "interrupted", "group_id", "group_reward")
    return {name: [{key: getattr(part, key, None) for key in fields} for part in pair] for name, pair in step.items()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def alone(path, seed, count):
    """The steps of ML-Agents' own class, in this process."""
    env = UnityEnvironment(str(path), base_port=free_port(), seed=seed, additional_args=CROWD)
    try:
        env.reset()
        for _ in range(count):
            step = {behavior: env.get_steps(behavior) for behavior in env.behavior_specs}
            yield plain(step)
            for behavior, action in policy(step).items():
                env.set_actions(behavior, action)
            env.step()
    finally:
        env.close()


def test_four_players_step_as_each_does_alone(stand_in):
    expected = [list(alone(stand_in.path, 10 + env, 30)) for env in range(4)]
    with UnityEnvs(stand_in.path, 4, seed=10, additional_args=CROWD) as envs:
        steps, crowds = envs.reset(), set()
        assert list(envs.behavior_specs) == [WALKER]
        for time in range(30):
            for env, step in enumerate(steps):
                assert (step.env_id, step.worker_restarted) == (env, False)
                assert_same(plain(step), expected[env][time])
                crowds.add(len(step[WALKER][0]))
            steps = advance(envs, steps)
        assert len(crowds) > 2
        assert [spec.shape for spec in envs.behavior_specs[LOOKER].observation_specs] == [(3,), (3, 84, 84)]
        assert [row.steps for row in envs.stats()] == [30] * 4
    with pytest.raises(envherd.WorkerError, match="closed"):
        envs.reset()


def test_first_ready_goes_on_past_a_slow_player(stand_in, tmp_path):
    with UnityEnvs(stand_in.path, 2, side_channels=echo) as envs:
        steps = envs.reset()
        envs.side_channels[0][0].send_raw_data(f"await {tmp_path / 'go'}".encode())
        envs.send([policy(step) for step in steps])
        for _ in range(10):
            (step,) = envs.recv()
            assert step.env_id == 1
            envs.send([policy(step)], [1])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(2, timeout=0.1)
        with pytest.raises(ValueError, match=r"envs \[0\] were already sent"):
            envs.send([{}], [0])
        (tmp_path / "go").touch()
        assert [step.env_id for step in envs.recv(2)] == [0, 1]
        with pytest.raises(ValueError, match="for ever"):
            envs.recv()
        envs.side_channels[1][0].send_raw_data(b"kept")
        envs.send([{}, {}])
        assert all((step[CHOOSER][0].obs[0][:, 1] == 0).all() for step in envs.reset())
        assert envs.side_channels[1][0].get_and_clear_received_messages() == [b"kept"]


def test_a_shared_side_channel_talks_with_every_player(stand_in):
    (channel,), parameters = echo(), EnvironmentParametersChannel()
    parameters.set_float_parameter("gravity", 2.5)
    with UnityEnvs(stand_in.path, 2, side_channels=[channel, parameters]) as envs:
        assert [step[CHOOSER][0].obs[0][0, 2] for step in envs.reset()] == [2.5, 2.5]
        channel.send_raw_data(b"hello")
        for env in range(2):
            envs.send([{}], [env])
            envs.recv()
            assert channel.get_and_clear_received_messages() == [b"hello"]


@pytest.mark.parametrize("victim", ["pid", "worker"])
def test_a_killed_player_or_worker_is_named_with_the_players_output(stand_in, victim):
    with UnityEnvs(stand_in.path, 4) as envs:
        steps = envs.reset()
        player = stand_in.with_seed(2)
        os.kill(player[victim], signal.SIGKILL)
        wait_until_gone([player["pid"]])
        with pytest.raises(envherd.WorkerCrashed) as caught:
            advance(envs, steps)
        who = "the Unity player of env 2 (" if victim == "pid" else "worker 2 (env 2, "
        assert f"{who}pid {player[victim]}) was killed by SIGKILL" in str(caught.value)
        assert f"stand-in player {player['pid']} is loading its scene" in str(caught.value)
        assert [step.env_id for step in envs.recv(3)] == [0, 1, 3]


@pytest.mark.parametrize("victim", ["pid", "worker"])
def test_a_killed_player_or_worker_is_restarted_alone(stand_in, victim, caplog):
    (channel,), parameters = echo(), EnvironmentParametersChannel()
    channel.send_raw_data(b"set-up")
    settings = {"additional_args": CROWD, "side_channels": [channel, parameters], "max_restarts": 1}
    with UnityEnvs(stand_in.path, 4, **settings) as envs:
        steps = envs.reset()
        for gravity in (1.0, 9.5):
            parameters.set_float_parameter("gravity", gravity)
            channel.send_raw_data(b"passing")
            steps = advance(envs, steps)
        looker = steps[2][LOOKER][0]
        before = advance(envs, steps)
        assert (len(looker), len(before[2][LOOKER][0])) == (1, 0)  # it is between two decisions
        old, walkers = stand_in.with_seed(2), before[2][WALKER][0]
        os.kill(old[victim], signal.SIGKILL)
        wait_until_gone([old["pid"]])
        with caplog.at_level(logging.WARNING, "envherd"):
            steps = advance(envs, before)
        assert "restarting worker 2" in caplog.text and f"pid {old[victim]}) was killed by SIGKILL" in caplog.text
        assert [step.worker_restarted for step in steps] == [False, False, True, False]
        for behavior, last in ((WALKER, walkers), (LOOKER, looker)):
            lost = steps[2][behavior][1]
            assert_same([lost.agent_id, lost.obs], [last.agent_id, last.obs])
            assert lost.interrupted.all() and not lost.reward.any()
        assert steps[2][WALKER][0].obs[0][:, 1:].tolist() == [[0, 9.5]] * 2
        (new,) = (each for each in stand_in.players() if each["seed"] not in range(4))
        assert [data for name, data in new["mail"] if name == str(channel.channel_id)] == [b"set-up"]
        steps = advance(envs, steps, 5)
        assert not any(step.worker_restarted for step in steps)
        assert [row.restarts for row in envs.stats()] == [0, 0, 1, 0]
        os.kill(new[victim], signal.SIGKILL)
        wait_until_gone([new["pid"]])
        with pytest.raises(envherd.WorkerCrashed) as caught:
            advance(envs, steps)
        assert "used up max_restarts=1" in report(caught.value)


def test_a_given_port_is_used_again_after_a_restart_and_named_when_taken(stand_in, tmp_path):
    port = free_port()
    with UnityEnvs(stand_in.path, 1, base_port=port, max_restarts=1, log_folder=tmp_path / "logs") as envs:
        envs.reset()
        with pytest.raises(UnityWorkerInUseException, match=f"Port {port}, for env 0, is in use"):
            UnityEnvs(stand_in.path, 1, base_port=port)
        os.kill(stand_in.with_seed(0)["worker"], signal.SIGKILL)
        assert envs.reset()[0].worker_restarted
    assert [player["port"] for player in stand_in.players()] == [port, port]
    assert "loading its scene" in (tmp_path / "logs" / "Player-0.log").read_text()


@pytest.mark.parametrize(("stage", "words"), [("start", "libvulkan.so.1"), ("handshake", "no Academy")])
@pytest.mark.parametrize("logged", [False, True])
def test_players_that_die_while_starting_make_one_error(stand_in, tmp_path, stage, words, logged):
    with pytest.raises(envherd.WorkerCrashed, match=rf"(?s)exited with code 3.*{words}"):
        UnityEnvs(stand_in.path, 2, additional_args=["--fail", stage], log_folder=tmp_path if logged else None)


def test_a_player_that_never_connects_times_out(stand_in):
    with pytest.raises(envherd.WorkerTimeout, match=r"player of env 0 .* did not answer within timeout_wait=1 "):
        UnityEnvs(stand_in.path, 1, timeout_wait=1, additional_args=["--fail", "silence"])


def test_a_frozen_player_is_killed_at_the_time_limit(stand_in):
    with UnityEnvs(stand_in.path, 1, timeout=5) as envs:
        steps, pid = envs.reset(), stand_in.with_seed(0)["pid"]
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(envherd.WorkerTimeout, match=rf"(?s)timeout=5.*player {pid} is loading"):
            advance(envs, steps, 100)
        wait_until_gone([pid])


def test_after_ctrl_c_a_reset_replaces_a_player_that_is_still_stuck(stand_in):
    with UnityEnvs(stand_in.path, 2, timeout_wait=600) as envs:
        steps, pid = envs.reset(), stand_in.with_seed(1)["pid"]
        os.kill(pid, signal.SIGSTOP)
        envs.send([policy(step) for step in steps])
        with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
            envs.recv(2)
        steps = envs.reset()
        assert [step.worker_restarted for step in steps] == [False, True]
        advance(envs, steps)
        wait_until_gone([pid])


def test_wrong_actions_are_refused_before_any_is_sent(stand_in):
    with UnityEnvs(stand_in.path, 2) as envs:
        with pytest.raises(RuntimeError, match="reset"):
            envs.step([{}, {}])
        steps = envs.reset()
        for actions, words in [
            ({CHOOSER: None}, "a list with a dict for each"),
            ([{}], "each of 2 envs, got 1"),
            ([{}, None], "env 1 must be a dict"),
            ([{}, {"Chooser": None}], r"no known behavior: there are \['Chooser\?team=0'\]"),
            ([{}, {CHOOSER: np.zeros((8, 1))}], "must be an ActionTuple"),
            ([{}, {CHOOSER: ActionTuple(discrete=np.zeros((7, 1)))}], r"discrete \(8, 1\), got \(7, 0\) and \(7, 1\)"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                envs.step(actions)
        advance(envs, steps)
        assert [row.steps for row in envs.stats()] == [1, 1]


def test_wrong_arguments_are_named(stand_in, tmp_path):
    for arguments, words in [
        ({"file_name": tmp_path / "absent"}, "no Unity player at"),
        ({"file_name": None}, "only one Unity Editor"),
        ({"num_envs": 0}, "num_envs must be at least 1"),
        ({"seed": 2**31 - 1}, "32 bits"),
        ({"base_port": 65535}, "at most 65536"),
        ({"additional_args": "--scene crowd"}, "must be a list"),
        ({"side_channels": echo()[0]}, "list of SideChannels"),
        ({"side_channels": echo() + echo()}, "different ids"),
        ({"max_restart": 1}, "max_restarts"),
    ]:
        with pytest.raises((TypeError, ValueError, UnityEnvironmentException), match=words):
            UnityEnvs(**{"file_name": stand_in.path, "num_envs": 2, **arguments})
    stand_in.path.chmod(0o644)
    with pytest.raises(UnityEnvironmentException, match="chmod"):
        UnityEnvs(stand_in.path, 1)


PROGRAM = program_text(__file__, "two_players.py")


def start(program, stand_in):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, program, stand_in.path], text=True, **pipes)


def test_two_runs_at_once_do_not_collide_and_say_nothing_of_forks(stand_in, script):
    program = script(PROGRAM)
    with start(program, stand_in) as first, start(program, stand_in) as second:
        assert [run.stdout.readline() for run in (first, second)] == ["ready\n"] * 2
        assert len({player["port"] for player in stand_in.players() if is_alive(player["pid"])}) == 4
        assert [run.communicate("\n") for run in (first, second)] == [("[20, 20]\n", "")] * 2


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_no_player_outlives_the_caller(stand_in, script, name):
    with start(script(PROGRAM), stand_in) as run:
        assert run.stdout.readline() == "ready\n"
        players = [player["pid"] for player in stand_in.players()]
        assert len(players) == 2 and all(os.getpgid(pid) == pid for pid in players)
        if name == "SIGKILL":
            os.kill(players[0], signal.SIGSTOP)  # this one cannot leave by itself
        run.send_signal(getattr(signal, name))
        wait_until(lambda: run.poll() is not None)
        wait_until_gone(players)
