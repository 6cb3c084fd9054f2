"""examples/ppo.py, run as a user runs it."""

import pickle
import runpy
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from marks import posix_only
from support import program_text

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")

PATH = Path(__file__).parents[2] / "examples" / "ppo.py"
SOURCE = PATH.read_text(encoding="utf-8")
SMALL = ["--envs", 4, "--steps", 32, "--total_steps", 1024]
# A pendulum that, if it is told whom, sends SIGTERM during the third batch.
STOPPER = program_text(__file__, "stopper.py")
GOALS = program_text(__file__, "goals.py")


@pytest.fixture(scope="module")
def ppo():
    return SimpleNamespace(**runpy.run_path(str(PATH)))


@posix_only
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(run, script, tmp_path):
    script(STOPPER, "stopper.py")
    flags = ["stopper:Stopper-v0", *SMALL, "--lag", 1, "--keep", "count", "--out"]
    run(SOURCE, *flags, "whole", "--workers", 0)
    doomed = f"import os\nos.environ['PPO_PID'] = str(os.getpid())\n{SOURCE}"
    assert "Stopped after update" in run(doomed, *flags, "parts", "--workers", 1, code=143).stdout
    resumed = run(SOURCE, *flags, "parts", "--workers", 0, "--resume").stdout
    assert "from update 0" not in resumed
    assert "not exactly" not in resumed
    whole, parts = (pickle.loads((tmp_path / name / "checkpoint.pkl").read_bytes()) for name in ("whole", "parts"))
    assert (whole["format"], whole["updates"], len(whole["episodes"])) == (1, 8, 20)
    assert parts["episodes"] == whole["episodes"]
    for name, weights in whole["agent"].items():
        assert parts["agent"][name].numpy().tobytes() == weights.numpy().tobytes(), name
    assert sorted(path.name for path in (tmp_path / "parts").iterdir()) == ["checkpoint.pkl", "curve.png"]


@pytest.fixture
def main(ppo, monkeypatch, tmp_path, capsys):
    """Runs the example in this process, which saves importing torch again. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    threads = torch.get_num_threads()
    handler = signal.getsignal(signal.SIGTERM)

    def run_main(*arguments):
        monkeypatch.setattr("sys.argv", ["ppo.py", *map(str, arguments)])
        ppo.main()
        return capsys.readouterr().out

    yield run_main
    torch.set_num_threads(threads)
    signal.signal(signal.SIGTERM, handler)


def test_a_checkpoint_of_release_bbd62c5_resumes_whole(main, tmp_path):
    """That commit's ppo.py wrote it with these flags, and was stopped after three updates with a batch in flight."""
    flags = ["CartPole-v1", *SMALL, "--lag", 1, "--workers", 0, "--out"]
    stored = Path(__file__).parent / "stored" / "ppo-checkpoint-1.pkl"
    assert pickle.loads(stored.read_bytes())["collector"]["format"] == 1
    (tmp_path / "parts").mkdir()
    shutil.copy(stored, tmp_path / "parts" / "checkpoint.pkl")
    resumed = main(*flags, "parts", "--resume")
    assert "from update 3" in resumed
    assert "not exactly" not in resumed
    main(*flags, "whole")
    whole, parts = (pickle.loads((tmp_path / name / "checkpoint.pkl").read_bytes()) for name in ("whole", "parts"))
    assert parts["episodes"] == whole["episodes"]
    # The first three updates were made on a machine whose last bits may differ. An update moves a weight by 1e-3.
    torch.testing.assert_close(parts["agent"], whole["agent"], rtol=1e-5, atol=1e-5)


def test_a_resume_says_which_envs_are_not_as_they_were_and_refuses_a_damaged_state(main, script, tmp_path, caplog):
    script(STOPPER.replace("Stopper", "Counter"), "counter.py")
    flags = ["counter:Counter-v0", "--envs", 2, "--steps", 60, "--total_steps", 120, "--workers", 0, "--out", "."]
    main(*flags)
    assert "Envs [0, 1] are not exactly as they were" in main(*flags, "--resume")
    assert "count" in caplog.text
    saved = pickle.loads((tmp_path / "checkpoint.pkl").read_bytes())
    del saved["collector"]["groups"]
    (tmp_path / "checkpoint.pkl").write_bytes(pickle.dumps(saved))
    with pytest.raises(SystemExit, match="envs in the checkpoint cannot be loaded"):
        main(*flags, "--resume")


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("how", ["--loop", "--workers=0"])
def test_the_success_rate_is_that_of_the_last_infos(main, script, key, how):
    script(GOALS, "goals.py")
    assert "success  25% (last 100)" in main(f"goals:{key}-v0", "--envs", 4, "--steps", 8, "--total_steps", 32, how)


def test_a_first_ready_run_resumes_only_as_one(main):
    flags = ["--envs", 2, "--steps", 8, "--total_steps", 48, "--workers", 1, "--lag", 1]
    assert "48 steps" in main(*flags, "--first_ready")
    assert "not exactly" not in main(*flags, "--first_ready", "--resume")
    with pytest.raises(SystemExit, match="began with first_ready True"):
        main(*flags, "--resume")


def test_the_plain_loop_trains_discrete_actions(main, tmp_path):
    output = main(*SMALL, "--loop", "--out", "loop")
    assert f"[{'#' * 20}]     1,024 steps" in output
    assert "  success" not in output  # CartPole has none
    assert (tmp_path / "loop" / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_truncation_is_worth_its_last_state_and_a_termination_nothing(ppo):
    agent = ppo.Agent(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2))
    agent.critic, agent.returns.update = torch.nn.Identity(), lambda _: None
    batch = SimpleNamespace(
        observations=np.ones((1, 3, 1)),
        rewards=np.zeros((1, 3)),
        terminations=np.array([[True, False, False]]),
        truncations=np.array([[False, True, False]]),
        valid=np.ones((1, 3), bool),
        final_observations=np.array([[2.0], [3.0]]),
        last_observations=np.full((3, 1), 5.0),
    )
    assert ppo.advantages_and_targets(agent, batch)[1][0].tolist() == pytest.approx([0, 0.99 * 3, 0.99 * 5])


def test_a_checkpoint_is_whole_or_refused(ppo, tmp_path):
    path = tmp_path / "checkpoint.pkl"
    ppo.save(path, settings={"seed": 1})
    with pytest.raises(TypeError):
        ppo.save(path, settings=(each for each in "unpicklable"))
    assert ppo.load(path, {"seed": 1}) == {"format": 1, "settings": {"seed": 1}}
    with pytest.raises(SystemExit, match="began with seed 1, not 2"):
        ppo.load(path, {"seed": 2})
    for content, words in [(path.read_bytes()[:-5], "damaged"), (pickle.dumps({"format": 2}), "a newer ppo")]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=words):
            ppo.load(path, {"seed": 1})
