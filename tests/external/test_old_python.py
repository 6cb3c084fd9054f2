"""A real Python 3.8, with NumPy 1.23, `gym` and procgen. `make test-external` builds it."""

import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cli_support import by_topic, envherd_json
from external.far import directly
from external_support import FAR, GIL, SEGFAULT, SPACES, assert_plays_as_directly, assert_runs_in_each_front_end, call
from gymnasium import spaces
from support import assert_same, samples_of, wait_until_gone

import envherd

OLD = os.environ.get("ENVHERD_OLD_PYTHON")
COINRUN = "procgen:procgen-coinrun-v0"

pytestmark = [
    pytest.mark.skipif(not OLD, reason="run by `make test-external`"),
    pytest.mark.filterwarnings("ignore:.*takes no seed"),
]


def coinrun():
    return envherd.ExternalEnv(COINRUN, python=OLD, kwargs=directly.PROCGEN)


def test_procgen_gives_the_same_bytes_and_says_that_it_takes_no_seed():
    with coinrun() as env, pytest.warns(RuntimeWarning, match="takes no seed.*rand_seed"):
        assert (env.observation_space, env.action_space) == (spaces.Box(0, 255, (64, 64, 3), "u1"), spaces.Discrete(15))
        assert_plays_as_directly(env, OLD, COINRUN, directly.choice_of(15))


def test_the_manuals_wrapper_resets_procgen_in_mid_episode():
    scope = {}
    exec(next(each for each in samples_of("docs/external.md") if "ForceReset" in each), scope)

    def level(env):
        env.reset()
        return env.step(4)[4]["level_seed"]

    with coinrun() as env:
        assert len({level(env) for _ in range(4)}) == 1
        assert len({level(scope["ForceReset"](env)) for _ in range(4)}) > 1


def test_a_space_that_the_far_gym_lacks_is_named():
    with envherd.ExternalEnv("CartPole-v1", python=OLD) as env:
        with pytest.raises(TypeError, match=r"Text space, which gym 0\.23\.1 cannot make"):
            env.set_wrapper_attr("words", spaces.Text(3))
        assert not env.has_wrapper_attr("words")


@pytest.mark.parametrize("name", ["CartPole-v1", directly.MINIGRID])
def test_an_installed_env_is_restored(name):
    with envherd.VectorEnv([lambda: envherd.ExternalEnv(name, python=OLD)], num_workers=0, recover="replay") as envs:
        envs.reset(seed=0)
        for _ in range(30):
            envs.step(np.array([1]))
        assert envs.load_state_dict(envs.state_dict())[1]["restored"][0]


def test_the_old_minigrid_gives_the_same_bytes():
    with envherd.ExternalEnv(directly.MINIGRID, python=OLD) as env:
        assert assert_plays_as_directly(env, OLD, directly.MINIGRID, directly.choice_of(3)) > 1


@pytest.mark.parametrize("version", ["0.17.3", "0.23.1", "0.25.2", "0.26.2"])
def test_each_gym_is_seeded_stepped_and_drawn(version):
    variables = {"PYTHONPATH": f"{OLD}/gym-{version}"}
    with envherd.ExternalEnv("CartPole-v1", python=OLD, env_vars=variables) as env:
        assert assert_plays_as_directly(env, OLD, "CartPole-v1", directly.choice_of(2), variables=variables) > 1
    if version == "0.26.2":  # which cannot make an env of the earlier kind
        return
    options = {"kwargs": {"render_mode": "rgb_array"}, "env_vars": variables, "cwd": FAR}
    with envherd.ExternalEnv("old_envs:Painter-v0", python=OLD, **options) as env:
        assert env.reset(seed=1)[0] in env.observation_space and list(env.observation_space) == ["z", "a"]
        assert env.step(env.action_space.sample())[2:4] == (False, True)
        assert (env.render().shape, env.metadata["render_fps"]) == ((2, 2, 3), 9)


def test_procgen_runs_in_each_front_end():
    assert_runs_in_each_front_end(coinrun, 7, "CnnPolicy")


def test_the_command_line_checks_it():
    found = envherd_json("check", "CartPole-v1", "--python", OLD, "--steps", 60, "--seconds", 0.3)
    assert found["replays"] and by_topic(found["findings"])["seed"]["level"] == "ok"
    assert f"ExternalEnv('CartPole-v1', python={OLD!r})" in found["code"]


def test_the_manuals_first_sample_runs(run):
    run(samples_of("docs/external.md")[0].replace("~/envs/old", OLD))


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The command that runs the old Python through a server of this test's own, on loopback."""
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    settings = {"ListenAddress": f"127.0.0.1:{port}", "HostKey": folder / "host", "PidFile": "none"}
    settings |= {"AuthorizedKeysFile": folder / "user.pub", "AuthenticationMethods": "publickey"}
    settings |= {"StrictModes": "no", "DisableForwarding": "yes"}  # the temporary folder's parents are open to all
    (folder / "config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # which its service would make
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    with subprocess.Popen([sshd, "-D", "-e", "-f", folder / "config"], stderr=subprocess.PIPE, text=True) as server:
        assert "listening" in server.stderr.readline()
        options = [f"UserKnownHostsFile={folder / 'known'}", "BatchMode=yes", "IdentityAgent=none"]
        client = ["ssh", "-F", "none", "-i", folder / "user", "-p", str(port), *(f"-o{each}" for each in options)]
        yield [*client, f"{getpass.getuser()}@127.0.0.1", f"{OLD}/bin/python"]
        server.terminate()


def plain_over(ssh):
    return envherd.ExternalEnv(entry_point="sims:Plain", python=ssh, cwd=FAR, env_vars={"LEVEL": "a 'b"}, **SPACES)


def test_through_ssh_arrays_variables_and_a_crash_arrive(ssh):
    with plain_over(ssh) as env:
        versions = call(env, "run", "result = sys.version_info[:2], np.__version__, os.environ['LEVEL']")
        assert versions == ((3, 8), "1.23.5", "a 'b")
        for value in (np.arange(300_000.0), np.arange(300_000.0), {"a": (np.float32(2), np.array(["é"]), b"\n\0")}):
            assert_same(call(env, "echo", value), value)
        with pytest.raises(envherd.WorkerCrashed, match=r"(?s)SIGSEGV during step.*in fail.*contact buffer overflow"):
            env.step(SEGFAULT)


def test_through_ssh_a_hang_shows_the_far_stack_and_ends_with_its_worker(ssh):
    with envherd.VectorEnv([lambda: plain_over(ssh)], timeout=2) as envs:
        envs.reset()
        (pids,) = envs.call("pids")
        with pytest.raises(envherd.WorkerTimeout, match="in fail"):
            envs.step(np.array([GIL]))
        wait_until_gone(pids)


def test_through_ssh_a_memory_limit_is_refused(ssh):
    with pytest.raises(ValueError, match="max_worker_memory cannot count"):
        envherd.VectorEnv([lambda: plain_over(ssh)], max_worker_memory=10**9)
