"""In a worker: measures what the policy costs for one env and for many, for the advice on packing.

A group of one env cannot show that. So a separate `act` takes a few steps on copies of the group's observation.
"""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

import numpy as np

from envherd._collector.plan import Group, GroupState, Plan
from envherd._collector.policy.acting import Policy, ReadWeights
from envherd._collector.recording import Recording
from envherd._collector.rollout import ALL_ROWS, Rollout
from envherd._runtime.ipc.status import BEAT
from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._runtime.worker.serving import current_status
from envherd._vector.buffers.step_buffer import Array, StepBuffer
from envherd._vector.worker.packing.shared_state import SharedState
from envherd._vector.worker.packing.watch import Baseline
from envherd._vector.worker.sampling import Cost, timed

_WARM_UP = 3
_STEPS = 5


class _StillEnvs:
    """Stands in for a rollout's envs. Every step gives each row the observation of the one env in `shown`."""

    def __init__(self, plan: Plan, group: Group, shown: StepBuffer) -> None:
        self._group = group
        self._buffer = StepBuffer(plan.observed, len(group.envs))
        for array, row in zip(self._buffer.observed, shown.observed, strict=True):
            array[:] = row
        self._buffer.pickles = shown.pickles * len(group.envs)

    def send(self, actions: Any) -> None:
        pass

    def receive(self, recording: Recording) -> Array | None:
        info = {key: values[0] for key, values in self._group.state.infos.items()}
        for env in self._group.envs:
            recording.infos.note(env, info)
        return recording.take(self._buffer, ALL_ROWS)


class PolicyProbe:
    """Make it before the group's first batch."""

    def __init__(self, plan: Plan, group: Group, policy_fn: bytes, loaded: Any) -> None:
        """`loaded` is the copy of `policy_fn` that the group uses."""
        self._plan = dataclasses.replace(plan, steps=_WARM_UP + _STEPS, keep=(), keep_required=(), restorable=False)
        self._group = group
        self._policy_fn = policy_fn
        reached = SharedState().add_factory(loaded)
        self._baseline = None if reached.doubts() else Baseline(reached)

    def costs(self, rows: int, shown: StepBuffer, read_weights: ReadWeights) -> dict[int, Cost] | None:
        """What a step costs the policy, for 1 row and for `rows`.

        None if more calls of the policy might change what the real one does, or if it fails on so many rows.
        """
        if self._baseline is None or self._baseline.changed():
            return None
        generators = GeneratorState()
        try:
            return {count: self._cost(count, shown, read_weights) for count in (1, rows)}
        except Exception:
            return None
        finally:
            generators.load()

    def _cost(self, rows: int, shown: StepBuffer, read_weights: ReadWeights) -> Cost:
        real = self._group.state
        state = GroupState(
            observations=[array.repeat(rows, axis=0) for array in real.observations],
            infos={key: values * rows for key, values in real.infos.items()},
            returns=np.zeros(rows),
            lengths=np.zeros(rows, int),
            generators=real.generators,
        )
        group = Group(self._group.index, range(rows), state)
        envs = _StillEnvs(self._plan, group, shown)
        policy = Policy(pickle.loads(self._policy_fn), group, self._plan)
        rollout = Rollout(self._plan, group, policy, envs, 0, read_weights)
        costs = [self._turn(rollout) for _ in range(self._plan.steps)]
        return sorted(costs[_WARM_UP:], key=sum)[_STEPS // 2]

    def _turn(self, rollout: Rollout) -> Cost:
        current_status().words[BEAT] += 1  # a time limit holds for each call, as in a batch
        return timed(rollout.advance)[1]
