"""examples/self_play.py."""

import os
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
pytest.importorskip("pettingzoo")
pytest.importorskip("pygame")

PATH = ROOT / "examples" / "self_play.py"
SOURCE = PATH.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(PATH)))


def wins_of(output):
    return [int(wins) for wins in re.findall(r"beat a random player in (\d+) of 200 games", output)]


def test_a_short_run_learns_from_both_seats(run):
    first, second = wins_of(run(SOURCE, "--updates", 10).stdout)
    assert first > 175 and second > 160


@pytest.mark.soak
@pytest.mark.skipif("ENVHERD_SOAK" not in os.environ, reason="the test above is its short form")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_whole_run_wins_95_percent_from_both_seats(run, seed):
    output = run(SOURCE, "--seed", seed, timeout=880).stdout
    print(output)
    first, second = wins_of(output)
    assert min(first, second) >= 190


def test_an_advantage_is_from_the_side_of_the_mover_and_stops_at_a_games_end(example):
    """Player 0 moves, player 1 wins, and player 0 begins another game."""
    batch = SimpleNamespace(
        observations={"player": np.array([[0], [1], [0]])},
        rewards=np.array([[[0, 0]], [[-1, 1]], [[0, 0]]]),
        terminations=np.array([[False], [True], [False]]),
        truncations=np.zeros((3, 1), bool),
        extras={"value": np.array([[0.0], [0.25], [0.5]])},
    )
    gamma = example.GAMMA
    expected = [-gamma * 0.25 - gamma * example.LAMBDA * 0.75, 0.75, -gamma * 0.125 - 0.5]
    assert example.advantages_of(batch, np.array([0.125]))[:, 0] == pytest.approx(expected)


def test_a_move_is_judged_by_the_cells_around_where_it_lands(example):
    board = torch.zeros(1, 6, 7, 2)
    board[0, 5, 2, 1] = 1  # the other player's piece, at the bottom of column 2
    windows = example.surroundings_of_moves(board).reshape(7, 3, 7, 7)
    assert windows[2, 1].nonzero().tolist() == [[4, 3]]  # below the middle
    assert windows[3, 1].nonzero().tolist() == [[3, 2]]  # to its left
    assert windows[:, 2, 3, 3].all()  # the middle is empty


def test_a_full_column_is_never_chosen(example):
    legal = np.array([[0, 1, 0, 0, 1, 0, 0]], np.int8)
    distribution, _ = example.Agent()({"observation": np.zeros((1, 6, 7, 2), np.int8), "action_mask": legal})
    assert (distribution.probs > 0).tolist() == legal.astype(bool).tolist()
    assert distribution.entropy().isfinite().all()
