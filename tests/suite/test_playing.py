"""What `evaluate_policy` plays, and what the policy is given. These run on Ray too."""

import collections
import functools
import json
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from suite_envs import Walk, act, outcomes, plain_loop, walks

from envherd import evaluate_policy

pytestmark = pytest.mark.by_value


@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_the_report_is_a_plain_loops(num_envs):
    report = evaluate_policy(act, walks(), episodes=6, seed=10, num_envs=num_envs)
    assert outcomes(report) == plain_loop(walks(), range(10, 16))
    task = report.tasks["walk2"]
    assert task.seeds.tolist() == list(range(10, 16))
    assert [info["steps"] for info in task.infos] == task.lengths.tolist()
    assert task.infos[0]["at"].shape == (2,)
    assert task.success_rate == report.success_rate == pytest.approx(1 / 3)


def test_chunks_stop_at_the_episodes_end_and_at_max_steps():
    asked = []

    def act_ahead(observations, episodes):
        asked.extend(episodes.steps)
        return np.stack([act(observations) * (1 + step) / 4 for step in range(4)], axis=1)

    report = evaluate_policy(act_ahead, walks(), seed=[5, 3, 99, 1], chunk=4, max_steps=18, num_envs=3)
    assert outcomes(report) == plain_loop(walks(), [5, 3, 99, 1], chunk=4, max_steps=18)
    assert set(asked) == {0, 4, 8, 12, 16}


def test_no_step_reset_or_build_is_wasted(tmp_path):
    log = tmp_path / "log"
    report = evaluate_policy(act, walks(log=log), episodes=8, num_envs=3)
    events = [line.split() for line in log.read_text().splitlines()]
    counts = collections.Counter(event for _, event in events)
    assert counts["step"] == sum(task.lengths.sum() for task in report.tasks.values())
    assert counts["reset"] == 24
    assert counts["close"] == counts["build"] <= 9
    assert len({pid for pid, _ in events}) == counts["build"]
    assert np.cumsum([(event == "build") - (event == "close") for _, event in events]).max() <= 3


def test_rows_say_which_episode_they_are():
    seen = collections.defaultdict(list)

    def watching(observations, episodes):
        assert observations.shape == (len(episodes), int(episodes.task[-1]))
        assert [info["steps"] for info in episodes.infos] == episodes.steps.tolist()
        for seed, step, slot in zip(episodes.seeds, episodes.steps, episodes.slots, strict=True):
            seen[episodes.task, seed].append((step, slot))
        return act(observations)

    report = evaluate_policy(watching, walks(), episodes=4, num_envs=3)
    assert len(seen) == 12
    for (task, seed), rows in seen.items():
        assert rows == [(step, rows[0][1]) for step in range(report.tasks[task].lengths[seed])]


def test_a_slow_policy_gets_full_batches():
    rows = []

    def slow(observations, episodes):
        rows.append(len(episodes))
        time.sleep(0.2)  # far longer than a step, also on a busy machine
        return act(observations)

    evaluate_policy(slow, Walk, episodes=12, num_envs=4, max_steps=8)
    assert np.mean(rows) > 3


def test_the_policy_works_while_an_env_steps(tmp_path):
    class Waiting(Walk):
        def step(self, action):
            while self.seed == 0 and not (tmp_path / "served").exists():
                time.sleep(0.01)
            return super().step(action)

    def serving(observations, episodes):
        if 3 in episodes.seeds:
            (tmp_path / "served").touch()
        return act(observations)

    assert not evaluate_policy(serving, Waiting, episodes=4, num_envs=2, timeout=30).tasks["Waiting"].failed.any()


class Nested(gym.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (200, 200, 3), np.uint8), order=spaces.Text(9), pair=spaces.Tuple([spaces.Discrete(9)])
    )
    action_space = spaces.Dict(arm=spaces.Box(0, 9, (2,)), rest=spaces.Tuple([spaces.Discrete(9), spaces.Text(9)]))

    def reset(self, *, seed=None, options=None):
        self.seen = {"image": np.full((200, 200, 3), seed, np.uint8), "order": f"go{seed}", "pair": (seed,)}
        return self.seen, {"lock": (each for each in ())}

    def step(self, action):
        return self.seen, 1, True, False, {"action": action, "lock": (each for each in ())}


def test_nested_spaces_text_and_infos_that_cannot_be_pickled():
    def echo(observations, episodes):
        return {"arm": observations["image"][:, 0, 0, :2], "rest": (observations["pair"][0], observations["order"])}

    def echoed(info):
        return info["action"]["rest"] == (info["action"]["arm"][1], f"go{info['action']['arm'][0]}")

    task = evaluate_policy(echo, Nested, episodes=5, num_envs=3, success=echoed).tasks["Nested"]
    assert task.success_rate == 1
    assert [info["action"]["rest"] for info in task.infos] == [[seed, f"go{seed}"] for seed in range(5)]
    assert task.infos[0]["lock"].startswith("<generator")


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_tensors_are_actions(library):
    from envherd._suite.batches import split

    module = pytest.importorskip(library)
    if library == "torch":
        batch = module.tensor([[0.5], [-1.0]], dtype=module.bfloat16, requires_grad=True)
    else:
        batch = module.numpy.array([[0.5], [-1.0]], dtype="bfloat16")
    for given in (batch, list(batch)):
        rows = split(given, spaces.Box(-1, 1, (1,)), 2, None, "task")
        assert [(type(row[0]), row[0].dtype, row[0].tolist()) for row in rows] == [
            (np.ndarray, np.float32, [value]) for value in (0.5, -1.0)
        ]
        assert rows[0][0].flags.writeable


def test_an_id_is_a_task_and_success_may_be_left_out():
    report = evaluate_policy(lambda _, episodes: [0] * len(episodes), "CartPole-v1", episodes=2, success=None)
    assert report.tasks["CartPole-v1"].returns.tolist() == [11, 10]
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["success_rate"] is None


@pytest.mark.parametrize(
    ("policy", "options", "words"),
    [
        (lambda rows: rows[0], {}, r"shape \(2,\), not \(1, 2\).* task 'Walk'"),
        (lambda rows: rows, {"chunk": 3}, r"shape \(1, 2\), not \(1, 3, 2\).*chunk=3"),
        (lambda rows: None, {}, "without a `return`"),
        (lambda rows: (rows, None), {}, "which is no array|not made of numbers"),  # the latter before NumPy 1.24
        (lambda rows: rows * np.nan, {"max_restarts": 2}, "step 1 of task 'Walk'.*it holds NaN"),
    ],
)
def test_a_wrong_action_is_named(policy, options, words):
    with pytest.raises(ValueError, match=words):
        evaluate_policy(lambda observations, _: policy(observations), Walk, episodes=1, **options)


@pytest.mark.parametrize(("action", "words"), [(2, "out of range"), (-1, "out of range"), (0.5, "made of integers")])
def test_a_wrong_discrete_action_is_named(action, words):
    with pytest.raises(ValueError, match=words):
        evaluate_policy(lambda *_: [action], "CartPole-v1", episodes=1)


@pytest.mark.parametrize("action", [1.0, np.True_])
def test_a_float_or_a_bool_for_a_discrete_action_is_named_if_the_env_refuses_it(action):
    with pytest.raises(ValueError, match=r"step 1 of task 'CartPole-v1', act gave .* made of integers"):
        evaluate_policy(lambda *_: [action], "CartPole-v1", episodes=1, max_restarts=1)


def test_an_env_that_takes_floats_for_discrete_actions_answers_for_its_own_errors():
    class Lenient(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            assert self.steps < 3
            return self.env.step(int(action))

    report = evaluate_policy(lambda *_: [1.0], lambda: Lenient(gym.make("CartPole-v1")), episodes=1, max_restarts=1)
    assert "AssertionError" in report.tasks["task"].errors[0]


def test_a_success_key_that_never_appears_is_named_early_and_then_raised():
    with (
        pytest.warns(RuntimeWarning, match="'success' never appeared .* task 'walk1'"),
        pytest.raises(ValueError, match="Did you mean 'is_success'") as caught,
    ):
        evaluate_policy(act, walks(), episodes=2, num_envs=1, success="success")
    assert caught.value.report.tasks["walk3"].lengths.all()


def test_a_key_that_appears_only_on_success_is_no_mistake():
    class Sparse(Walk):
        def step(self, action):
            *results, info = super().step(action)
            return *results, {"won": 1.0} if info["is_success"] else {}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert evaluate_policy(act, Sparse, episodes=3, seed=1, success="won").success_rate == 1 / 3
    with pytest.warns(RuntimeWarning, match="task 'b'.*count as misses"):
        report = evaluate_policy(act, {"a": Sparse, "b": Walk}, episodes=3, success="won")
    assert report.success_rate == 1 / 6


def judged_by(value, how):
    class Telling(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"won": value}

    success = "won" if how == "key" else lambda info: info["won"]
    return evaluate_policy(act, Telling, episodes=1, max_steps=1, success=success, max_restarts=1)


@pytest.mark.parametrize("how", ["key", "function"])
@pytest.mark.parametrize("value", ["False", [False, False], {"task": False}, np.zeros(2)], ids=repr)
def test_a_success_that_is_neither_true_nor_false_is_named(value, how):
    with pytest.raises(ValueError, match=r"task 'Telling'.*neither true nor false"):
        judged_by(value, how)


@pytest.mark.parametrize("how", ["key", "function"])
@pytest.mark.parametrize(("value", "rate"), [(np.nan, 0), ([False], 0), (None, 0), (np.ones(1), 1)], ids=repr)
def test_a_key_and_a_function_agree_on_what_is_true(value, rate, how):
    assert judged_by(value, how).success_rate == rate


def test_an_env_that_ignores_its_seed_is_named_and_one_with_few_starts_is_not():
    class Deaf(Walk):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            return super().reset(seed=self.resets)

    def few(starts):
        class Few(Walk):
            def reset(self, *, seed=None, options=None):
                return super().reset(seed=seed % starts)

        return Few

    with pytest.warns(RuntimeWarning, match="task 'deaf' seems to ignore the seed") as caught:
        tasks = {"deaf": Deaf, "one": few(1), "two": few(2), "many": Walk}
        evaluate_policy(act, tasks, episodes=300, num_envs=2, max_steps=1)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"tasks": {}}, ValueError, "tasks is empty"),
        ({"tasks": []}, ValueError, "tasks is empty"),
        ({"tasks": ["CartPole-v1"]}, TypeError, "For a list of ids"),
        ({"tasks": {"a": Walk()}}, TypeError, r"tasks\['a'\] must be"),
        ({"tasks": {1: Walk}}, TypeError, "must be text"),
        ({"act": None}, TypeError, "act must be a function"),
        ({"seed": []}, ValueError, "empty list"),
        ({"seed": [1, 2, 1]}, ValueError, "has 1 in it 2 times"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"episodes": 10**12}, ValueError, "episodes must be at most"),
        ({"num_envs": 0}, ValueError, "num_envs must be at least 1"),
        ({"chunk": 0}, ValueError, "chunk must be at least 1"),
        ({"success": True}, TypeError, "success must be"),
        ({"policy_id": 7}, TypeError, "policy_id must be text"),
        ({"policy_id": ""}, ValueError, "policy_id is empty"),
        ({"videos": 1}, ValueError, "pass out="),
        ({"max_restart": 1}, TypeError, "Did you mean 'max_restarts'"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        functools.partial(evaluate_policy, act=act, tasks=Walk)(**arguments)
