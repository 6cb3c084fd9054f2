"""envherd.pettingzoo.TurnBased gives what PettingZoo's own loop gives."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from support import assert_same, kill

import envherd

pettingzoo = pytest.importorskip("pettingzoo", minversion="1.25")
pytest.importorskip("pygame")

from pettingzoo.classic import connect_four_v3, rps_v2, tictactoe_v3  # noqa: E402

from envherd.pettingzoo import ParallelVectorEnv, TurnBased  # noqa: E402

pytestmark = pytest.mark.by_value

GAMES = pytest.mark.parametrize("make", [tictactoe_v3.env, connect_four_v3.env], ids=["tic-tac-toe", "connect four"])


class Knockout(pettingzoo.AECEnv):
    """Action 1 takes the player out, and pays the others. The mask is in the info. It is cut after five moves."""

    metadata = {"name": "knockout"}
    possible_agents = ["a", "b", "c"]
    prize = 1

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {"action_mask": [1, 1, 0], "name": agent} for agent in self.agents}
        self.agent_selection = "a"
        self.moves = 0

    def observe(self, agent):
        return self.moves

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self.terminations[mover] = action == 1
        self.rewards = {agent: action * (-1 if agent == mover else self.prize) for agent in self.agents}
        self.truncations = dict.fromkeys(self.agents, self.moves == 5)
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        self._deads_step_first()


@GAMES
def test_whole_games_equal_pettingzoos_own_loop(make):
    ours = TurnBased(make())
    theirs = make()
    rng = np.random.default_rng(0)
    for seed in range(10):
        observation, _ = ours.reset(seed=seed)
        theirs.reset(seed=seed)
        totals = np.zeros(2)
        earned = np.zeros(2)
        ended = False
        for agent in theirs.agent_iter():
            seen, reward, done, _, _ = theirs.last()
            earned[theirs.possible_agents.index(agent)] += reward
            assert ended == done
            if done:
                theirs.step(None)
                continue
            assert_same(observation, {**seen, "player": np.int64(theirs.possible_agents.index(agent))})
            move = rng.choice(np.flatnonzero(seen["action_mask"]))
            theirs.step(move)
            observation, rewards, ended, truncated, _ = ours.step(move)
            assert observation in ours.observation_space and rewards in ours.reward_space and not truncated
            totals += rewards
        assert totals.tolist() == earned.tolist()
    with pytest.raises(ResetNeeded):
        ours.step(0)


def test_an_illegal_move_ends_the_game_as_pettingzoo_has_it():
    env = TurnBased(tictactoe_v3.env())
    env.reset()
    env.step(4)
    _, rewards, terminated, truncated, _ = env.step(4)
    assert (rewards.tolist(), terminated, truncated) == ([0, -1], True, False)


def test_a_player_that_is_out_gets_no_more_turns():
    env = TurnBased(Knockout())
    observation, _ = env.reset()
    assert observation["action_mask"].tolist() == [1, 1, 0]
    steps = [env.step(move) for move in (0, 1, 0, 0, 0)]
    assert [(step[0]["player"], step[4]["name"]) for step in steps[:4]] == [(1, "b"), (2, "c"), (0, "a"), (2, "c")]
    assert [step[1].tolist() for step in steps[:3]] == [[0, 0, 0], [1, -1, 1], [0, 0, 0]]
    assert [step[2:4] for step in steps[3:]] == [(False, False), (False, True)]


def test_without_a_mask_every_move_is_legal():
    env = TurnBased(rps_v2.env())
    observation, _ = env.reset()
    assert observation in env.observation_space and observation["action_mask"].tolist() == [1, 1, 1]


def test_attributes_of_the_game_can_be_read_and_set():
    game = Knockout()
    with envherd.VectorEnv([lambda: TurnBased(pettingzoo.utils.OrderEnforcingWrapper(game))], num_workers=0) as envs:
        envs.set_attr("prize", 5)
        assert envs.get_attr("prize") == (5,) and game.prize == 5


def test_an_evaluator_gives_each_players_return():
    def first_legal(_):
        return lambda observation: observation["action_mask"].argmax()

    with envherd.Evaluator(lambda: TurnBased(tictactoe_v3.env()), first_legal, 1) as evaluator:
        assert evaluator.evaluate([None]).fitness.tolist() == [[1, -1]]


@GAMES
def test_a_vector_env_replays_a_game_after_a_kill(make):
    alone = TurnBased(make())
    alone.reset(seed=0)
    with envherd.VectorEnv([lambda: TurnBased(make())] * 2, num_workers=1, max_restarts=1, recover="replay") as envs:
        observations, _ = envs.reset(seed=0)
        for turn in range(7):
            if turn == 3:
                kill(envs.stats()[0].pid)
            moves = observations["action_mask"].argmax(axis=1) if make is tictactoe_v3.env else np.full(2, turn % 2)
            observations, rewards, terminations, _, _ = envs.step(moves)
            expected = alone.step(moves[0])[0]
            assert_same({key: value[1] for key, value in observations.items()}, expected)
    assert rewards.tolist() == [[1, -1]] * 2 and terminations.all()


@pytest.mark.parametrize("front_end", [envherd.VectorEnv, ParallelVectorEnv])
@pytest.mark.parametrize("make", [tictactoe_v3.env, rps_v2.env])
def test_the_refusal_of_a_game_advises_only_what_works(front_end, make):
    with pytest.raises(TypeError, match=r"envherd\.pettingzoo\.TurnBased\(game\)") as caught:
        front_end([make], num_workers=0)
    assert ("parallel_env" in str(caught.value)) == (make is rps_v2.env)


class Unequal(Knockout):
    def action_space(self, agent):
        return spaces.Discrete(ord(agent))


class Continuous(Knockout):
    def action_space(self, agent):
        return spaces.Box(0, 1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tictactoe_v3.env, "Call it first"),
        (rps_v2.parallel_env, "ParallelVectorEnv"),
        (Unequal, r"'a' has Discrete\(97\) and 'b' has Discrete\(98\)"),
        (Continuous, "cannot make an action mask for Box"),
    ],
)
def test_what_it_cannot_play_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        TurnBased(make())


def test_a_game_is_restored_after_an_illegal_move_has_ended_an_earlier_one(caplog):
    def opened():
        return envherd.VectorEnv([lambda: TurnBased(tictactoe_v3.env())], num_workers=0, recover="replay")

    with opened() as envs:
        envs.reset(seed=0)
        for move in (0, 0, 0, 4):
            envs.step([move])
        state = envs.state_dict()
    with opened() as envs:
        assert envs.load_state_dict(state)[1]["restored"].all(), caplog.text


def first_legal_moves(env):
    """The steps of one episode."""
    observation, _ = env.reset(seed=0)
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(int(observation["action_mask"].argmax())))
        observation = steps[-1][0]
    return steps


@pytest.mark.parametrize("make", [tictactoe_v3.env, connect_four_v3.env, lambda: rps_v2.env(max_cycles=2), Knockout])
def test_a_match_is_one_episode_with_all_its_games(make):
    game = first_legal_moves(TurnBased(make()))
    match = first_legal_moves(TurnBased(pettingzoo.utils.wrappers.MultiEpisodeEnv(make(), 3)))
    assert_same([step[1] for step in match], [step[1] for step in game] * 3)
    assert_same(match[len(game) - 1][0], TurnBased(make()).reset(seed=1)[0])
    assert_same(match[-1], game[-1])


@pytest.mark.parametrize("make", [tictactoe_v3.env, connect_four_v3.env, rps_v2.env])
def test_the_last_position_can_be_rendered(make):
    env = TurnBased(make(render_mode="rgb_array"))
    first_legal_moves(env)
    assert env.render().std() > 0


@pytest.mark.parametrize("parallel", [False, True])
def test_pettingzoos_videos_are_not_overwritten_after_a_restart(tmp_path, parallel):
    pytest.importorskip("moviepy")
    wrapper = getattr(pettingzoo.utils.wrappers, "RecordVideoParallel" if parallel else "RecordVideo", None)
    if wrapper is None:
        pytest.skip("this PettingZoo records no videos")

    def make():
        game = (rps_v2.parallel_env if parallel else rps_v2.env)(render_mode="rgb_array", screen_height=64)
        filmed = wrapper(game, str(tmp_path), episode_trigger=lambda _: True)
        return filmed if parallel else TurnBased(filmed)

    def files():
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    with (ParallelVectorEnv if parallel else envherd.VectorEnv)([make], max_restarts=1) as envs:
        envs.reset()
        envs.reset()
        before = files()
        kill(envs.stats()[0].pid)
        envs.reset()
    assert len(before) == 1 and before.items() < files().items()
