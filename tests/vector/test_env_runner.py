"""EnvRunner and its slots, with no process."""

import pickle

import numpy as np
import pytest
from envs import Scripted
from gymnasium.vector import AutoresetMode

from envherd._runtime.ipc import status
from envherd._vector.buffers.infos import as_dicts
from envherd._vector.buffers.layout import InterruptedEpisode
from envherd._vector.buffers.step_buffer import StepBuffer
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.slot import EnvSlot


class Bench:
    """Envs 4 and 5, whose episodes last one step and three."""

    def __init__(self, mode):
        self.status = status.Status(memoryview(bytearray(status.SIZE)))
        self.slots = [EnvSlot(4 + at, Scripted(length=length), mode, self.status) for at, length in enumerate((1, 3))]
        self.runner, self.buffer = EnvRunner(self.slots, self.status), StepBuffer(Scripted.observation_space, 2)
        self.writer = StepWriter(self.buffer, range(4, 6), 4, InfoWriter())
        self.runner.reset([{}, {}], self.writer, [4, 5])

    def step(self, envs=None):
        """Each env's episode, time, reward and flags; then the infos and the final observations."""
        self.runner.step([0] * len(envs or self.slots), self.writer, envs)
        infos, _, finals, *_ = pickle.loads(self.writer.infos.finish() or pickle.dumps(({}, {}, {})))
        rows = np.column_stack([self.buffer.observed[0][:, 1:], *self.buffer.arrays[:3]])
        return rows.tolist(), dict(as_dicts(infos)), dict(as_dicts(finals))


def test_next_step_autoreset_spends_a_step_on_the_reset():
    bench = Bench(AutoresetMode.NEXT_STEP)
    assert bench.step()[0] == [[0, 1, 1, 1, 0], [0, 1, 1, 0, 0]]
    assert bench.step()[0] == [[1, 0, 0, 0, 0], [0, 2, 1, 0, 0]]
    assert bench.status.words[status.STEPS] == 4


def test_same_step_autoreset_keeps_the_final_observation():
    rows, _, finals = Bench(AutoresetMode.SAME_STEP).step()
    assert rows == [[1, 0, 1, 1, 0], [0, 1, 1, 0, 0]] and list(finals) == [4] and finals[4]["obs"][2] == 1


def test_chosen_envs_leave_the_other_rows_alone():
    assert Bench(AutoresetMode.NEXT_STEP).step([5])[0] == [[0, 0, 0, 0, 0], [0, 1, 1, 0, 0]]


@pytest.mark.parametrize("done", [False, True])
def test_an_interrupted_episode_ends_once_and_the_next_has_its_seed(done):
    bench = Bench(AutoresetMode.NEXT_STEP)
    bench.slots[1].interrupt(InterruptedEpisode(99, np.array([0, 7, 7], np.float32), True, done))
    rows, infos, _ = bench.step([5])
    assert rows[1] == ([1, 0, 0, 0, 0] if done else [7, 7, 0, 0, 1]) and infos[5]["worker_restarted"]
    assert bench.step([5])[1] == {} and bench.slots[1].env.seeds == [None, 99]


def test_the_status_names_the_env_that_raised():
    bench = Bench(AutoresetMode.NEXT_STEP)
    bench.slots[1].env.on = {1: lambda: 1 / 0}
    with pytest.raises(ZeroDivisionError):
        bench.step()
    assert bench.status.item == 5
