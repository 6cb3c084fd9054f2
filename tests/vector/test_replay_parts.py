"""The parts of `replay/`, with no process."""

import collections
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
from lasting_envs import Curriculum, Drift, Hidden, InnerGenerator

from envherd._vector.buffers.step_buffer import StepBuffer
from envherd._vector.replay import formats, log
from envherd._vector.replay.attributes import Attributes
from envherd._vector.replay.episodes import Checkpoint, Digests, EnvState, Episode, Setting, Snapshot, Start
from envherd._vector.replay.generators import Generators
from envherd._vector.replay.kept import KeptAttributes

START = Start(pickle.dumps({"seed": 3}), Snapshot(), {})


class Fed:
    """A log of two envs, whose observation at step `t` is `t`."""

    def __init__(self):
        self.buffer = StepBuffer(Drift.observation_space, 2)
        self.log = log.EpisodeLog(self.buffer, lambda env: [])
        self.time = 0
        self.send([0, 1], [{}, {}], resetting=True, starts=[0, 1])

    def send(self, envs, values, resetting=False, starts=()):
        self.log.submitted(envs, values, resetting)
        self.buffer.observed[0][:] = self.time
        self.time += 1
        self.log.started(dict.fromkeys(starts, START))
        self.log.committed(envs, self.buffer)


def test_lockstep_steps_and_steps_by_env_give_the_same_episode():
    together = Fed()
    apart = Fed()
    for step in range(9):
        starts = [1] if step == 5 else []
        together.send(None, np.array([step, -step]), starts=starts)
        apart.send([0, 1], [step, -step], starts=starts)
    assert [together.log.episode(env) for env in (0, 1)] == [apart.log.episode(env) for env in (0, 1)]
    episode = together.log.episode(1)
    assert (episode.arguments, episode.actions, len(episode.checks)) == ({"seed": 3}, [-6, -7, -8], 4)


def test_a_long_episode_outlives_the_steps_that_the_log_drops_and_an_endless_one_is_forgotten(monkeypatch):
    monkeypatch.setattr(log, "MAX_STEPS", 9000)
    fed = Fed()
    for step in range(9000):
        fed.send(None, np.array([step, 0]), starts=[1] if step % 10 == 0 else [])
    assert fed.log.episode(0).actions == list(range(9000)) and len(fed.log.episode(1).actions) == 9
    fed.send(None, np.array([0, 0]))
    assert "9,000 steps" in fed.log.episode(0)


def test_a_reset_that_begins_no_episode_is_one_of_its_steps_and_a_dropped_step_ends_it():
    fed = Fed()
    fed.send([0], [{"seed": None}], resetting=True)
    assert (fed.log.episode(0).actions, fed.log.episode(0).resets) == ([None], {0: {"seed": None}})
    fed.log.cancelled([0])
    assert "dropped" in fed.log.episode(0) and isinstance(fed.log.episode(1), Episode)


def test_a_checkpoint_comes_back_from_its_stored_form():
    generators = pickle.dumps(Generators(Drift(), with_globals=False).capture())
    snapshot = Snapshot(generators, pickle.dumps({"A.b": [1]}), Digests({"A.c": 1}, {"A.d": 2}, True))
    settings = [Setting("configure", "f", ((1,), {})), Setting("reset_options", "", {"task": 1})]
    episode = Episode({"seed": 1}, snapshot, settings, [0, None], [1, 2, 3], [(1, settings[0])], {2: snapshot}, {1: {}})
    envs = [EnvState(4, settings, snapshot.kept, {"M.r": [0.5]}, episode), EnvState(obstacle="it is too long")]
    stored = formats.dump_checkpoint(Checkpoint("sb3", "SameStep", ["a", "b"], envs))
    assert b"envherd" not in pickle.dumps(stored)
    loaded = formats.load_checkpoint(stored, "sb3")
    assert repr(formats.dump_checkpoint(loaded)) == repr(stored)
    assert loaded.envs[0].episode.snapshots[2].digests == snapshot.digests and loaded.envs[1] == envs[1]


@pytest.mark.parametrize("make", [Drift, InnerGenerator])
def test_generators_are_put_back_in_another_env(make):
    env = make()
    other = make()
    env.extra = np.random.RandomState(1)
    Generators(other, with_globals=False).restore(Generators(env, with_globals=False).capture())
    assert (other.np_random.random(), other.extra.rand()) == (env.np_random.random(), env.extra.rand())


def test_kept_attributes_go_to_the_layer_that_had_them():
    env, other = (Curriculum(Hidden(Curriculum(Drift()))) for _ in range(2))
    env.total_steps = 1
    env.env.progress = 2
    env.env.env.total_steps = 3
    KeptAttributes(other, []).restore(KeptAttributes(env, ["total_steps", "progress", "fixed"]).capture())
    assert (other.total_steps, other.env.progress, other.env.env.total_steps) == (1, 2, 3)
    assert not hasattr(other.env, "total_steps")


@dataclasses.dataclass
class Record:
    best: int


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (0, 1),
        (0.1, np.float64(0.2)),
        (None, "a"),
        ([1, [2]], [1, [3]]),
        ({"a": {1}}, {"a": {2}}),
        (collections.deque([1]), collections.deque([1, 1])),
        (np.zeros((200, 200)), np.eye(200)),
        (Record(1), Record(2)),
    ],
)
def test_a_plain_attribute_that_has_changed_is_found(before, after):
    envs = Drift(), Drift()
    watchers = [Attributes(env, ()) for env in envs]
    for env, watcher in zip(envs, watchers, strict=True):
        env.value = before
        env.handle = object()
        watcher.after_reset()
    assert watchers[1].compare(watchers[0].digests(thorough=True)) == ((), (), ())
    envs[0].value = after
    assert watchers[1].compare(watchers[0].digests(thorough=True)) == (("Drift.value",), (), ())


def test_checksums_do_not_depend_on_the_order_of_a_set(monkeypatch):
    program = "from envherd._program.checksums import Checksum; s = set('abcdefg')\n"
    program += "print(Checksum([s, {frozenset(s)}], callable).number)"
    answers = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        answers.add(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert len(answers) == 1
