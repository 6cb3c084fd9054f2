"""Each script of docs/trainers.md runs against the real package."""

import re
import zipfile
from pathlib import Path

import pytest
from marks import posix_only
from support import program_text

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples" / "trainers"
pytestmark = [pytest.mark.timeout(300), pytest.mark.slow]


@pytest.fixture
def recipe(run, monkeypatch):
    """Runs a recipe with `then` added to its end, and returns what it printed."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run_recipe(name, *arguments, then=""):
        done = run((RECIPES / f"with_{name}.py").read_text("utf-8") + then, *arguments, timeout=280)
        assert "Traceback" not in done.stderr
        return done.stdout

    return run_recipe


def mean_return(output):
    return float(re.search(r"^mean return: (.*)", output, re.M)[1])


def test_the_page_shows_every_recipe():
    shown = re.findall(r'^--8<-- "(.*)"', (ROOT / "docs" / "trainers.md").read_text("utf-8"), re.M)
    assert sorted(ROOT / path for path in shown) == sorted(RECIPES.glob("*.py"))


@pytest.mark.parametrize(("name", "needs"), [("cleanrl", "torch"), ("skrl", "skrl"), ("tianshou", "tianshou")])
def test_it_learns(name, needs, recipe):
    pytest.importorskip(needs)
    assert mean_return(recipe(name)) > 60  # random actions get about 22


def test_rl_zoo_trains_and_evaluates_in_workers(recipe, script, tmp_path):
    pytest.importorskip("rl_zoo3")
    script(
        """
        import pathlib

        import envherd

        def note(env):
            pathlib.Path("in-worker" if envherd.worker_info() else "in-caller").touch()
            return env
        """,
        "witness.py",
    )
    arguments = "--algo ppo --env CartPole-v1 -n 512 --seed 0 --eval-freq 512 --eval-episodes 4 -params n_envs:2"
    output = recipe("rl_zoo", *arguments.split(), "env_wrapper:'witness.note'")
    reward = re.search(r"num_timesteps=512, episode_reward=([\d.]+)", output)[1]
    assert float(reward) >= 8 and f"Episode length: {reward}" in output  # CartPole pays 1 a step
    assert [path.name for path in tmp_path.glob("in-*")] == ["in-worker"]
    assert (tmp_path / "logs" / "ppo" / "CartPole-v1_1" / "CartPole-v1.zip").exists()


def test_torchrl_gets_the_last_and_first_observation_of_each_episode(recipe):
    pytest.importorskip("torchrl")
    then = """
done = batch["next", "done"].squeeze(-1)
assert batch.shape == (4, 50) and done[:, :-1].any() and envs.closed
assert (batch["next", "observation"][done][:, 2].abs() > 0.2).all()  # the pole has fallen
assert (batch["observation"][:, 1:][done[:, :-1]].abs() <= 0.05).all()  # and stands again
assert (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1])[~done[:, :-1]].all()
"""
    assert 12 < mean_return(recipe("torchrl", then=then)) < 40


def test_optuna_finishes_every_trial(recipe):
    pytest.importorskip("optuna")
    output = recipe("optuna", then="print(*(trial.state.name for trial in study.trials))")
    assert mean_return(output) > 150
    assert len(re.findall("COMPLETE|PRUNED", output)) == 8


@posix_only
def test_a_stopped_and_resumed_sb3_run_equals_an_unbroken_one(run, tmp_path, monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    source = (RECIPES / "with_sb3_resume.py").read_text("utf-8")
    stopper = program_text(__file__, "sb3_stopper.py")

    def take_weights():
        with zipfile.ZipFile(tmp_path / "final.zip") as archive:
            weights = archive.read("policy.pth")
        (tmp_path / "final.zip").unlink()
        return weights

    run(source)
    unbroken = take_weights()
    run(stopper + source, code=143)
    assert not (tmp_path / "final.zip").exists()
    resumed = run(source + "print(model._num_timesteps_at_start, model.num_timesteps)")
    assert resumed.stdout.split() == ["1024", "2048"]
    assert "envherd" not in resumed.stderr
    assert take_weights() == unbroken


def test_tianshou_learns_tic_tac_toe(recipe):
    pytest.importorskip("tianshou")
    assert mean_return(recipe("tianshou_game")) > 0.7  # random first moves get about 0.3
