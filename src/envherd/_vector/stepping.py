"""A worker's hot loop: steps and resets its envs, and writes down the results."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.seeding import seed_globals
from envherd._runtime.status import ITEM, STEPS, Status
from envherd._vector import protocol
from envherd._vector.frame import Frame
from envherd._vector.infos import Packer
from envherd._vector.leaves import is_array, leaves
from envherd._vector.protocol import Layout, Loss

_RESTARTED = {"worker_restarted": True}


class _Target:
    """The fastest ways to write one worker's rows of a frame.

    Attributes:
        rows: by env, a view of its row in each array leaf.
        lines: for each env in order: its index, its row's number, its first view, and the env.
    """

    def __init__(self, frame: Frame, envs: dict[int, Any], first_row: int) -> None:
        self.frame, self.first_row = frame, first_row
        self.rows = {index: [array[index - first_row, ...] for array in frame.observed] for index in envs}
        self.lines = [(index, index - first_row, next(iter(self.rows[index]), None), envs[index]) for index in envs]
        self.scalars = tuple(array.data for array in frame.arrays[:3])


class Stepper:
    """Runs the requests of `protocol` on one worker's envs."""

    def __init__(self, envs: dict[int, Any], layout: Layout, losses: dict[int, Loss], status: Status) -> None:
        self._envs, self._status, self._words = envs, status, status.words
        self._indices = range(min(envs), max(envs) + 1)
        self._mode = layout.autoreset
        self._same_step = layout.autoreset is AutoresetMode.SAME_STEP
        self._inline = layout.block is None
        self._actions = []
        if layout.block is None:
            self._targets = [_Target(Frame(layout.space, len(envs)), envs, self._indices[0])] * 2
        else:
            memory = layout.block.open()
            self._targets = [_Target(frame, envs, 0) for frame in layout.frames(memory)]
            self._actions = [batch[self._indices.start : self._indices.stop] for batch in layout.actions(memory)]
        self._array_actions = bool(layout.action_shape)
        self._array_leaves = [leaf for leaf in leaves(layout.space) if is_array(leaf.space)]
        self._other_leaves = [leaf for leaf in leaves(layout.space) if not is_array(leaf.space)]
        # For a space that is one array, what an observation is when it needs no second look.
        self._dtype = self._targets[0].frame.observed[0].dtype if is_array(layout.space) else None
        self._shape = layout.space.shape
        self._infos, self._final_infos, self._final_observations = Packer(), Packer(), Packer()
        self._pickles: dict[int, bytes] = {}
        # The envs whose next step is not simply `env.step`: those that are done, and those that were lost.
        self._special: dict[int, Loss | None] = dict(losses)
        self._seeds = {env: loss.seed for env, loss in losses.items()}
        self.stage = ""

    def handle(self, request: Payload) -> bytes:
        operation, target = request[0] >> 1, self._targets[request[0] & 1]
        stage = "step" if operation else "reset"
        if self.stage != stage:
            self.stage = self._status.stage = stage
        try:
            if operation >= protocol.STEP_ALL:
                actions = self._actions[operation - protocol.STEP_ALL]
                # An env may keep or change an array that it is given.
                self._step(target.lines, actions.copy() if self._array_actions else actions, target)
            else:
                envs, arguments = pickling.loads(memoryview(request)[1:])
                if operation == protocol.RESET:
                    self._reset(envs, arguments, target)
                else:
                    self._step([target.lines[index - self._indices.start] for index in envs], arguments, target)
        except BaseException:
            self.stage = ""
            self._extras(None)
            raise
        if self._inline:
            at = [env - target.first_row for env in envs]
            return self._extras((list(envs), [array[at].tobytes() for array in target.frame.arrays]))
        if self._infos.tables or self._final_observations.tables or self._pickles:
            return self._extras(None)
        return b""

    def _extras(self, rows: tuple[list[int], list[bytes]] | None) -> bytes:
        tables = self._infos.take(), self._final_infos.take(), self._final_observations.take()
        pickles, self._pickles = self._pickles, {}
        return pickle.dumps((*tables, pickles, rows), 5)

    def _step(self, lines: list[tuple[int, int, Any, Any]], actions: Any, target: _Target) -> None:
        words, special, dtype, shape, ndarray = self._words, self._special, self._dtype, self._shape, np.ndarray
        rewards, terminations, truncations = target.scalars
        # Not strict, because an array's iterator ends by raising and catching an exception.
        for (index, at, row, env), action in zip(lines, actions):  # noqa: B905
            words[ITEM] = index + 1
            result = self._special_step(index) if index in special else env.step(action)
            try:
                observation, rewards[at], terminated, truncated, info = result
                terminations[at], truncations[at] = terminated, truncated
            except (TypeError, ValueError):
                observation, rewards[at], terminated, truncated, info = _checked(result, index)
                terminations[at], truncations[at] = terminated, truncated
            if terminated or truncated:
                if self._same_step:
                    self._final_observations.add(index, {"obs": observation})
                    self._add_info(self._final_infos, index, info)
                    restarted = info is _RESTARTED
                    observation, info = self._autoreset(index)
                    if restarted:
                        info = {**info, **_RESTARTED}
                else:
                    special[index] = None
            if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                row[...] = observation
            else:
                self._write(index, observation, target)
            if info or type(info) is not dict:
                self._add_info(self._infos, index, info)
        words[STEPS] += len(lines)

    def _special_step(self, index: int) -> tuple[Any, ...]:
        loss = self._special[index]
        if loss is not None and not loss.running:
            raise ResetNeeded("Cannot call step() before reset()")
        if loss is not None and not loss.done:
            del self._special[index]
            return loss.observation, 0.0, False, True, _RESTARTED
        if self._mode is AutoresetMode.DISABLED:
            raise ResetNeeded(
                f"env {index} has ended its episode, and autoreset is disabled: "
                "reset it with options={'reset_mask': mask} before the next step"
            )
        observation, info = self._autoreset(index)
        del self._special[index]
        return observation, 0.0, False, False, info if loss is None else {**info, **_RESTARTED}

    def _autoreset(self, index: int) -> tuple[Any, Any]:
        self._status.stage = "reset"
        result = self._reset_env(index, {})
        self._status.stage = self.stage
        return result

    def _reset_env(self, index: int, arguments: dict[str, Any]) -> tuple[Any, Any]:
        derived = self._seeds.pop(index, None)
        if derived is not None and arguments.get("seed") is None:
            arguments = {**arguments, "seed": derived}
        if arguments.get("seed") is not None:
            seed_globals(arguments["seed"])
        result = self._envs[index].reset(**arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"env {index}'s reset must return (observation, info), got {repr(result)[:200]}")
        return result[0], result[1]

    def _reset(self, indices: list[int], arguments: list[dict[str, Any]], target: _Target) -> None:
        for index, each in zip(indices, arguments, strict=True):
            self._words[ITEM] = index + 1
            observation, info = self._reset_env(index, each)
            if self._special.pop(index, None) is not None:
                info = {**info, **_RESTARTED}
            for scalars in target.scalars:
                scalars[index - target.first_row] = 0
            self._write(index, observation, target)
            self._add_info(self._infos, index, info)

    def prepare_for_call(self, index: int) -> None:
        """An env that was running when it was lost must be so again, or `render` and its like would fail."""
        self.stage = ""
        loss = self._special.get(index)
        if loss is not None and loss.running and index in self._seeds:
            self._reset_env(index, {})

    def _write(self, index: int, observation: Any, target: _Target) -> None:
        for leaf, row in zip(self._array_leaves, target.rows[index], strict=True):
            value = leaf.pick(observation, index)
            exact = type(value) is np.ndarray and value.dtype == row.dtype and value.shape == row.shape
            row[...] = value if exact else leaf.fit(value, index)
        if self._other_leaves:
            values = [leaf.pick(observation, index) for leaf in self._other_leaves]
            self._pickles[index] = pickling.dumps(values, f"the observation of env {index}")

    @staticmethod
    def _add_info(packer: Packer, index: int, info: Any) -> None:
        if not isinstance(info, dict):
            raise TypeError(f"env {index}'s info must be a dict, got {repr(info)[:200]}")
        if info:
            packer.add(index, info)


def _checked(result: Any, index: int) -> tuple[Any, ...]:
    """A step's result with plain scalars, or the error that says what is wrong with it."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        came = f"{len(result)} values" if isinstance(result, tuple | list) else repr(result)[:200]
        raise TypeError(
            f"env {index}'s step must return (observation, reward, terminated, truncated, info), got {came}"
        ) from None
    scalars = []
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise TypeError(f"env {index}'s {name} must be one number, got {repr(value)[:200]}") from None
        scalars.append(array.item())
    return result[0], *scalars, result[4]
